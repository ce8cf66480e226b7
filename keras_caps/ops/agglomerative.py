"""Agglomerative routing (Wang and Liu 2018, Algorithm 2)."""

import dataclasses
import numbers

from keras import ops

from keras_caps.ops import checks
from keras_caps.ops.backend import Tensor, Tensors
from keras_caps.ops.vectors import direction_and_length, widen
from keras_caps.ops.votes import (
    Routed,
    Votes,
    held_votes,
    public_results,
    relative_entropy,
)

# A schedule may well end at zero, where the couplings are a hard assignment.
_COLDEST = 1e-6


@dataclasses.dataclass(frozen=True)
class Agglomerative:
    iterations: int
    cooling: float

    def __post_init__(self) -> None:
        checks.positive_int("iterations", self.iterations)
        checks.positive_number("cooling", self.cooling)

    def __call__(self, votes: Votes, temperature: Tensor) -> Routed:
        coldest = ops.full_like(temperature, _COLDEST)
        temperature = ops.where(temperature < coldest, coldest, temperature)
        last = self.iterations - 1
        temperatures = [
            temperature * self.cooling ** ((last - index) / max(last, 1))
            for index in range(self.iterations)
        ]

        pose, length = direction_and_length(votes.pool(None), axis=1)
        queries, lengths = [ops.zeros_like(pose)], [length]
        for alpha in temperatures[1:]:
            queries.append(pose / alpha)
            pose, length = direction_and_length(votes.pool(queries[-1]), axis=1)
            lengths.append(length)
        activation = length / (1 + ops.max(length, axis=0, keepdims=True))

        def objective() -> Tensor:
            values = []
            for query, length, alpha in zip(
                queries, lengths, temperatures, strict=True
            ):
                couplings = votes.couplings(query)
                order = relative_entropy(couplings, ops.ones_like(couplings))
                values.append(alpha * order - ops.sum(length, axis=(0, 1)))
            return ops.stack(values)

        return Routed(
            pose, activation[:, 0], lambda: votes.couplings(queries[-1]), objective
        )


def agglomerative_routing(
    votes: Tensor,
    *,
    iterations: int,
    temperature: float | Tensor,
    cooling: float = 1.0,
    return_couplings: bool = False,
    return_objective: bool = False,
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
    votes, dtype = widen(votes)
    checks.check_votes(votes.shape)
    if isinstance(temperature, numbers.Real) or not hasattr(temperature, "shape"):
        temperature = checks.positive_number("temperature", temperature)
        temperature = ops.convert_to_tensor(temperature, votes.dtype)
    if len(temperature.shape):
        raise ValueError(
            "Expected `temperature` to be a scalar. "
            f"Received: temperature.shape={tuple(temperature.shape)}"
        )
    return public_results(
        Agglomerative(iterations, cooling)(
            held_votes(votes), ops.cast(temperature, votes.dtype)
        ),
        ops.shape(votes)[:-3],
        dtype,
        couplings=return_couplings,
        objective=return_objective,
    )
