"""Spectral routing (Bahadori 2018): the top singular vector of the votes."""

import dataclasses
import math

from keras import ops

from keras_caps.ops import checks, top_eigenpair
from keras_caps.ops.backend import Tensor, Tensors
from keras_caps.ops.vectors import widen
from keras_caps.ops.votes import Routed, Votes

SOLVERS = ("auto", "svd")


def _oriented(pair: Tensor, total: Tensor, energy: Tensor) -> Tensors:
    """Points the vector along `total`, the sum of the votes."""
    vector, total = ops.stop_gradient(pair)[..., :-1], ops.stop_gradient(total)
    along = ops.sum(vector * total, axis=-1, keepdims=True)
    # Within rounding error of orthogonal, a fixed direction decides instead. It is
    # irrational, so that no vector of small whole numbers is orthogonal to it too.
    noise = 1e-8 * ops.sum(total * total, axis=-1, keepdims=True) + 1e-10 * energy
    fixed = 1 / (ops.cast(ops.arange(ops.shape(vector)[-1]), vector.dtype) + math.pi)
    fallback = ops.sum(vector * fixed, axis=-1, keepdims=True)
    backwards = ops.where(along * along > noise, along, fallback) < 0
    return pair[..., :-1] * (1 - 2 * ops.cast(backwards, pair.dtype)), pair[..., -1]


def _from_gram(gram: Tensor, total: Tensor) -> Tensors:
    return _oriented(top_eigenpair.by_squaring(gram), total, top_eigenpair.trace(gram))


def _from_svd(votes: Tensor) -> Tensors:
    energy = ops.sum(votes * votes, axis=(-1, -2))[..., None]
    return _oriented(top_eigenpair.by_svd(votes), ops.sum(votes, axis=-2), energy)


def _as_matrices(weighted: Tensor) -> Tensor:
    return ops.transpose(weighted, (1, 3, 0, 2))  # [parents, batch, children, dim]


def _gram_and_total(values: Tensor, activation: Tensor) -> Tensors:
    weighted = values * activation[:, None, None]
    total = ops.swapaxes(ops.sum(ops.stop_gradient(weighted), axis=0), 1, 2)
    return top_eigenpair.gram_matrix(_as_matrices(weighted)), total


@dataclasses.dataclass(frozen=True)
class Spectral:
    solver: str

    def __post_init__(self) -> None:
        checks.one_of("solver", self.solver, SOLVERS)

    def __call__(self, votes: Votes, threshold: Tensor, eta: Tensor) -> Routed:
        if self.solver == "svd":
            weighted = votes.values() * votes.activation[:, None, None]
            pose, ratio = _from_svd(_as_matrices(weighted))
        else:
            grams, totals = votes.summarise(_gram_and_total)
            pose, ratio = _from_gram(ops.sum(grams, axis=0), ops.sum(totals, axis=0))
        activation = ops.sigmoid(eta * (ratio - threshold[:, None]))
        return Routed(ops.swapaxes(pose, 1, 2), activation)


def spectral_routing(votes: Tensor, *, solver: str = "auto") -> Tensors:
    """Finds the line that the votes lie closest to.

    The pose points along the sum of the votes. Where the two are orthogonal, it
    points along the fixed vector `1 / (pi + arange(dim))`.

    Args:
        votes: `[..., parents, children, dim]`, weighted by the children's activations.
        solver: `"auto"` finds only the top vector, by squaring the Gram matrix.
            `"svd"` runs the backend's full decomposition.

    Returns:
        The top right singular vectors `[..., parents, dim]`, and the ratios
        `s1^2 / sum(s^2)`, `[..., parents]`. All-zero votes give zero for both.

    Example:

    >>> pose, ratio = keras_caps.ops.spectral_routing(np.ones((2, 25, 32, 15)))
    >>> round(float(ratio[0, 0]), 4)
    1.0
    """
    checks.one_of("solver", solver, SOLVERS)
    votes, dtype = widen(votes)
    checks.check_votes(votes.shape)
    if solver == "svd":
        results = _from_svd(votes)
    else:
        total = ops.sum(ops.stop_gradient(votes), axis=-2)
        results = _from_gram(top_eigenpair.gram_matrix(votes), total)
    return tuple(ops.cast(x, dtype) for x in results)
