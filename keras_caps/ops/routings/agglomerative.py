"""Agglomerative routing (Wang and Liu 2018, Algorithm 2)."""

import dataclasses
import numbers
from typing import Any

from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.ops import checks, select
from keras_caps.ops.algorithm import Algorithm, Children
from keras_caps.ops.vectors import agreement, direction_and_length, pooled, widen
from keras_caps.ops.votes import Routed, Votes, relative_entropy

# A schedule may end at zero, and the logits are divided by the temperature.
_LOWEST_TEMPERATURE = 1e-6


@dataclasses.dataclass(frozen=True)
class Agglomerative(Algorithm):
    """Its one tensor holds each iteration's temperature, as `temperatures` gives it."""

    iterations: int
    needs = "sums"

    def __post_init__(self) -> None:
        checks.positive_int("iterations", self.iterations)

    def temperatures(self, final: Tensor, cooling: float) -> Tensor:
        """`[iterations]`, falling geometrically by `cooling` in all."""
        checks.positive_number("cooling", cooling)
        last = self.iterations - 1
        factors = [cooling ** ((last - t) / max(last, 1)) for t in range(last + 1)]
        lowest = ops.full_like(final, _LOWEST_TEMPERATURE)
        final = ops.where(final < _LOWEST_TEMPERATURE, lowest, final)
        return final * ops.convert_to_tensor(factors, final.dtype)

    def reference(self, children: Children, *tensors: Tensor) -> Tensors:
        temperatures = ops.unstack(tensors[0], self.iterations)
        votes = children.weighted_votes
        # The poses start at zero, so the first couplings are uniform.
        logits = None  # [batch, parents, children]
        for next_temperature in [*temperatures[1:], None]:
            couplings = children.softmax(logits)
            pose, length = direction_and_length(pooled(couplings, votes), axis=-1)
            if next_temperature is not None:
                logits = agreement(votes, pose / next_temperature)
        activation = length / (1 + ops.max(length, axis=1, keepdims=True))
        return pose, ops.squeeze(activation, -1), couplings

    def portable(self, votes: Votes, temperatures: Tensor) -> Routed:
        alphas = ops.unstack(temperatures, self.iterations)
        pose, length = direction_and_length(votes.pool(None), axis=1)
        queries, lengths = [ops.zeros_like(pose)], [length]
        for alpha in alphas[1:]:
            queries.append(pose / alpha)
            pose, length = direction_and_length(votes.pool(queries[-1]), axis=1)
            lengths.append(length)
        activation = length / (1 + ops.max(length, axis=0, keepdims=True))

        def objective() -> Tensor:
            values = []
            for query, length, alpha in zip(queries, lengths, alphas, strict=True):
                couplings = votes.couplings(query)
                order = relative_entropy(couplings, ops.ones_like(couplings))
                values.append(alpha * order - ops.sum(length, axis=(0, 1)))
            return ops.stack(values)

        return Routed(
            pose, activation[:, 0], lambda: votes.couplings(queries[-1]), objective
        )

    def kernels(self) -> Any:
        from keras_caps.ops.routings.agglomerative_kernel import AgglomerativeKernels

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
