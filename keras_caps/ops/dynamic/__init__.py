"""Dynamic routing (Sabour et al. 2017; Algorithm 1 in Wang and Liu 2018)."""

import dataclasses
from typing import Any

from keras_caps.backend import Tensor, Tensors
from keras_caps.ops import checks, select
from keras_caps.ops.algorithm import Algorithm, Children
from keras_caps.ops.dynamic import portable, reference
from keras_caps.ops.votes import Routed, Votes


@dataclasses.dataclass(frozen=True)
class Dynamic(Algorithm):
    iterations: int
    kl_weight: float
    pools = has_sound_reference = True

    def __post_init__(self) -> None:
        checks.positive_int("iterations", self.iterations)
        checks.positive_number("kl_weight", self.kl_weight)

    def reference(self, children: Children, *tensors: Tensor) -> Tensors:
        return reference.route(children, self.iterations, self.kl_weight)

    def portable(self, votes: Votes) -> Routed:
        return portable.route(votes, self.iterations, self.kl_weight)

    def kernels(self) -> Any:
        from keras_caps.ops.dynamic.kernels import DynamicKernels

        return DynamicKernels(self)


def dynamic_routing(
    votes: Tensor,
    *,
    iterations: int = 3,
    kl_weight: float = 1.0,
    return_couplings: bool = False,
    return_objective: bool = False,
    compute_path: str = "auto",
) -> Tensors:
    """Routes by agreement, with logits that add up over the iterations.

    Args:
        votes: `[..., parents, children, dim]`, weighted by the children's activations.
        iterations: Rounds of routing. The first has uniform couplings.
        kl_weight: Alpha in Equation 1 of Wang and Liu: how strongly the couplings are
            held to those of the round before. 1 is the algorithm of Sabour et al.
        return_couplings: Also return the last couplings, `[..., parents, children]`.
        return_objective: Also return Equation 1 after each round, `[..., iterations]`.
        compute_path: As for `Routing`.

    Returns:
        Unit poses `[..., parents, dim]`, activations `[..., parents]`, then what else
        was asked for. Pose times activation is the paper's squashed vector.

    Example:

    >>> pose, activation = keras_caps.ops.dynamic_routing(np.ones((2, 10, 32, 16)))
    >>> tuple(pose.shape), tuple(activation.shape)
    ((2, 10, 16), (2, 10))
    """
    options = select.Options(compute_path, return_couplings, return_objective)
    return select.on_votes(Dynamic(iterations, kl_weight), options, votes)
