"""Agglomerative routing (Wang and Liu 2018, Algorithm 2)."""

import dataclasses
import numbers
from typing import Any

from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.ops import checks, select
from keras_caps.ops.agglomerative import portable, reference
from keras_caps.ops.algorithm import Algorithm, Children
from keras_caps.ops.vectors import widen
from keras_caps.ops.votes import Routed, Votes

# A schedule may well end at zero, where the couplings are a hard assignment.
_COLDEST = 1e-6


@dataclasses.dataclass(frozen=True)
class Agglomerative(Algorithm):
    """It takes one tensor, from `temperatures`."""

    iterations: int
    pools = has_sound_reference = fails_in_int8 = True

    def __post_init__(self) -> None:
        checks.positive_int("iterations", self.iterations)

    def temperatures(self, final: Tensor, cooling: float) -> Tensor:
        """`[iterations]`, falling geometrically by `cooling` in all."""
        checks.positive_number("cooling", cooling)
        last = self.iterations - 1
        factors = [cooling ** ((last - t) / max(last, 1)) for t in range(last + 1)]
        final = ops.where(final < _COLDEST, ops.full_like(final, _COLDEST), final)
        return final * ops.convert_to_tensor(factors, final.dtype)

    def reference(self, children: Children, *tensors: Tensor) -> Tensors:
        return reference.route(children, ops.unstack(tensors[0], self.iterations))

    def portable(self, votes: Votes, temperatures: Tensor) -> Routed:
        return portable.route(votes, ops.unstack(temperatures, self.iterations))

    def kernels(self) -> Any:
        from keras_caps.ops.agglomerative.kernels import AgglomerativeKernels

        return AgglomerativeKernels(self)


def agglomerative_routing(
    votes: Tensor,
    *,
    iterations: int,
    temperature: float | Tensor,
    cooling: float = 1.0,
    return_couplings: bool = False,
    return_objective: bool = False,
    compute_path: str = "auto",
) -> Tensors:
    """Clusters the votes by fuzzy spherical k-means.

    Args:
        votes: `[..., parents, children, dim]`, weighted by the children's activations.
        iterations: Rounds of routing. The first has uniform couplings.
        temperature: The paper's alpha in the last round: a number or scalar tensor.
        cooling: How many times hotter the first round is than the last. The rounds
            between fall geometrically.
        return_couplings: Also return the last couplings, `[..., parents, children]`.
        return_objective: Also return Equation 2 after each round, `[..., iterations]`.
        compute_path: As for `Routing`.

    Returns:
        Unit poses `[..., parents, dim]`, activations `[..., parents]`, then what else
        was asked for.

    Example:

    >>> pose, activation, objective = keras_caps.ops.agglomerative_routing(
    ...     np.ones((2, 4, 32, 16)), iterations=5, temperature=1, return_objective=True
    ... )
    >>> tuple(objective.shape)
    (2, 5)
    """
    dtype = widen(votes)[0].dtype
    if isinstance(temperature, numbers.Real) or not hasattr(temperature, "shape"):
        temperature = checks.positive_number("temperature", temperature)
        temperature = ops.convert_to_tensor(temperature, dtype)
    if len(temperature.shape):
        raise ValueError(
            "Expected `temperature` to be a scalar. "
            f"Received: temperature.shape={tuple(temperature.shape)}"
        )
    algorithm = Agglomerative(iterations)
    temperatures = algorithm.temperatures(ops.cast(temperature, dtype), cooling)
    options = select.Options(compute_path, return_couplings, return_objective)
    return select.on_votes(algorithm, options, votes, None, temperatures)
