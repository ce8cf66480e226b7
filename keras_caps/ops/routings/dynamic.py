"""Dynamic routing (Sabour et al. 2017; Algorithm 1 in Wang and Liu 2018)."""

import dataclasses
from typing import Any

from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.ops import checks, select
from keras_caps.ops.algorithm import Algorithm, Children
from keras_caps.ops.vectors import (
    agreement,
    direction_and_length,
    pooled,
    squashed_length,
)
from keras_caps.ops.votes import Routed, Votes, relative_entropy


@dataclasses.dataclass(frozen=True)
class Dynamic(Algorithm):
    iterations: int
    kl_weight: float
    needs = "sums"

    def __post_init__(self) -> None:
        checks.positive_int("iterations", self.iterations)
        checks.positive_number("kl_weight", self.kl_weight)

    def reference(self, children: Children, *tensors: Tensor) -> Tensors:
        votes = children.weighted_votes
        logits = None  # [batch, parents, children]
        for remaining in reversed(range(self.iterations)):
            couplings = children.softmax(logits)
            pose, length = direction_and_length(pooled(couplings, votes), axis=-1)
            activation = squashed_length(length)
            if remaining:
                rise = agreement(votes, pose * (activation / self.kl_weight))
                logits = rise if logits is None else logits + rise
        return pose, ops.squeeze(activation, -1), couplings

    def portable(self, votes: Votes) -> Routed:
        # A logit is the sum of a vote's agreements with all earlier outputs, which
        # is its agreement with their sum. So that sum, the query, is the only state.
        query = None
        queries, gains = [], []
        for _ in range(self.iterations):
            pose, length = direction_and_length(votes.pool(query), axis=1)
            activation = squashed_length(length)
            queries.append(ops.zeros_like(pose) if query is None else query)
            gains.append(activation * length)
            query = queries[-1] + activation * pose / self.kl_weight

        def objective() -> Tensor:
            new = [votes.couplings(query) for query in queries]
            moves = map(relative_entropy, new, new[:1] + new[:-1])
            gain = ops.sum(ops.stack(gains), axis=(1, 2))
            return self.kl_weight * ops.stack(list(moves)) - gain

        return Routed(
            pose, activation[:, 0], lambda: votes.couplings(queries[-1]), objective
        )

    def kernels(self) -> Any:
        from keras_caps.ops.routings.dynamic_kernel import DynamicKernels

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
