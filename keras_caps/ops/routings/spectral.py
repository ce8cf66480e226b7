"""Spectral routing (Bahadori 2018): the top singular vector of the votes."""

import dataclasses
import math
from typing import Any

from keras import ops

from keras_caps import backend
from keras_caps.backend import Tensor, Tensors
from keras_caps.ops import checks, select, top_eigenpair
from keras_caps.ops.algorithm import Algorithm, Children
from keras_caps.ops.top_eigenpair import Eigenpair, dot, inverse, normalized, orthogonal
from keras_caps.ops.vectors import (
    agreement,
    direction_and_length,
    gram,
    matmul,
    pooled,
)
from keras_caps.ops.votes import Routed, Votes

SOLVERS = ("auto", "svd")
# The sign of the pose's cosine with the sum of the votes is rounding error if the
# squared cosine is below the first of these, or the squared sum over the votes' energy
# is below the second.
CLEAR_OF_ROUNDING = 1e-8, 1e-10


def fixed_direction(index: Tensor) -> Tensor:
    """It is irrational, so no vector of small whole numbers is orthogonal to it."""
    return 1 / (index + math.pi)


def _oriented(vector: Tensor, total: Tensor, inverse_energy: Tensor) -> Tensor:
    """Points `vector` along `total`, or if that is unclear along `fixed_direction`."""
    along, (relative, absolute) = dot(vector, total), CLEAR_OF_ROUNDING
    margin = (along * along - relative * dot(total, total)) * inverse_energy
    fixed = fixed_direction(ops.cast(ops.arange(ops.shape(total)[-1]), total.dtype))
    backwards = ops.where(margin > absolute, along, dot(vector, fixed)) < 0
    return vector * (1 - 2 * ops.cast(backwards, total.dtype))


def _shares(along_pose: Tensor, children_axis: int) -> Tensor:
    """Each child's part of `s1^2`: the top left singular vector, squared."""
    return ops.square(direction_and_length(along_pose, children_axis)[0])


@dataclasses.dataclass(frozen=True)
class Spectral(Algorithm):
    """In place of an activation it gives `s1^2 / sum(s^2)`."""

    solver: str

    def __post_init__(self) -> None:
        checks.one_of("solver", self.solver, SOLVERS)

    @property
    def compiles_well(self) -> bool:
        # XLA's own SVD is some twenty times slower than TensorFlow's.
        return self.solver != "svd"

    def kernel_is_slower(self, children: int, dim: int) -> bool:
        # Only the portable path uses the children's own Gram matrix, which is smaller.
        return dim >= max(32, 4 * children)

    def reference(self, children: Children, *tensors: Tensor) -> Tensors:
        """By a full SVD, whose gradient is not finite where singular values tie."""
        votes = children.weighted_votes
        _, singular, rows = ops.svd(votes, full_matrices=False)
        energy = dot(singular, singular)  # [batch, parents, 1]
        pose = _oriented(rows[..., 0, :], ops.sum(votes, axis=2), inverse(energy))
        ratio = singular[..., :1] ** 2 * inverse(energy)
        pose = pose * ops.cast(ratio > 0, pose.dtype)
        couplings = _shares(agreement(votes, pose), -1)
        return pose, ops.squeeze(ratio, -1), couplings

    def batch_first(self, children: Children, *tensors: Tensor) -> Tensors:
        """The reference cannot stand in, since converters have no SVD."""
        votes = children.weighted_votes
        pose, ratio = _split(self._from_matrices(votes))
        couplings = _shares(agreement(votes, pose), -1)
        return pose, ops.squeeze(ratio, -1), couplings

    def portable(self, votes: Votes) -> Routed:
        if self.solver == "svd" or _has_few_children(*votes.matrix_shape):
            packed = votes.map_matrices(self._from_matrices)
        else:
            packed = votes.map_grams(_from_gram)
        pose = ops.swapaxes(packed[..., :-1], 1, 2)

        def couplings() -> Tensor:
            along_pose = ops.sum(votes.values() * pose, axis=2)
            shares = _shares(along_pose * votes.activation[:, None], 0)
            return ops.swapaxes(shares, 0, 1)

        return Routed(pose, packed[..., -1], couplings)

    def _from_matrices(self, votes: Tensor) -> Tensor:
        """The pose followed by the ratio, for weighted votes `[..., children, dim]`."""
        if self.solver == "svd":
            return backend.custom_gradient(_by_svd)(votes)
        if _has_few_children(*votes.shape[-2:]):
            return backend.custom_gradient(_among_children)(votes)
        return _from_gram(gram(votes), ops.sum(ops.stop_gradient(votes), axis=-2))

    def kernels(self) -> Any:
        from keras_caps.ops.routings.spectral_kernel import SpectralKernels

        return SpectralKernels(self) if self.solver == "auto" else None


@dataclasses.dataclass(frozen=True)
class MeasuringSpectral(Spectral):
    """Gives three numbers for each parent, in a row of `[batch, 3 * parents]`.

    After the ratio come the weighted votes' sum of squares and the squared length of
    their sum. The kernel has both already, so it measures the votes at no cost.
    """

    def reference(self, children: Children, *tensors: Tensor) -> Tensors:
        return _with_sizes(children, *super().reference(children))

    def batch_first(self, children: Children, *tensors: Tensor) -> Tensors:
        return _with_sizes(children, *super().batch_first(children))

    def portable(self, votes: Votes) -> Routed:
        routed = super().portable(votes)
        sizes = ops.swapaxes(votes.map_matrices(_sizes), 1, 2)
        measures = ops.concatenate([routed.activation[:, None], sizes], axis=1)
        rows = 3 * votes.parents, ops.shape(measures)[-1]
        return routed._replace(activation=ops.reshape(measures, rows))

    def kernels(self) -> Any:
        kernels = super().kernels()
        return kernels and dataclasses.replace(kernels, measures=3)


def _sizes(votes: Tensor) -> Tensor:
    total = ops.sum(votes, axis=-2)
    energy = ops.sum(dot(votes, votes), axis=-2)
    return ops.concatenate([energy, dot(total, total)], axis=-1)


def _with_sizes(
    children: Children, pose: Tensor, ratio: Tensor, couplings: Tensor
) -> Tensors:
    batch, parents = ops.shape(ratio)
    measures = ops.concatenate([ratio[..., None], _sizes(children.weighted_votes)], -1)
    return pose, ops.reshape(measures, (batch, 3 * parents)), couplings


# The solvers below return the pose and the ratio as one tensor, with its gradient.


def _has_few_children(children: object, dim: object) -> bool:
    return isinstance(children, int) and isinstance(dim, int) and children < dim


def _packed(pair: Eigenpair, total: Tensor) -> tuple[Eigenpair, Tensor]:
    """Points the vector along `total`, the sum of the votes, and appends its share."""
    vector = _oriented(pair.vector, total, pair.scale)
    return pair._replace(vector=vector), ops.concatenate([vector, pair.share], axis=-1)


def _split(packed: Tensor) -> Tensors:
    return packed[..., :-1], packed[..., -1:]


def _by_svd(votes: Tensor) -> tuple:
    pair, packed = _packed(top_eigenpair.by_svd(votes), ops.sum(votes, axis=-2))

    def gradient(upstream: Tensor) -> Tensors:
        grad_gram = pair.gram_gradient(*_split(upstream))
        return (matmul(votes, grad_gram + ops.swapaxes(grad_gram, -1, -2)),)

    return packed, gradient


def _among_children(votes: Tensor) -> tuple:
    """Uses the `[children, children]` Gram matrix, which has the same eigenvalues."""
    left = top_eigenpair.by_squaring(matmul(votes, ops.swapaxes(votes, -1, -2)))
    unscaled = pooled(left.vector, votes)
    pair = left._replace(vector=normalized(unscaled))
    pair, packed = _packed(pair, ops.sum(votes, axis=-2))
    vector, share, scale = pair.vector, pair.share, pair.scale

    def gradient(upstream: Tensor) -> Tensors:
        # The gradient is two outer products and a multiple of the votes.
        grad_vector, grad_share = _split(upstream)
        grad_vector = orthogonal(grad_vector, vector)
        along_turn = left.turn(ops.sum(votes * grad_vector[..., None, :], axis=-1))
        turn = (grad_vector + pooled(along_turn, votes) * scale) * inverse(share)
        along_vector = left.vector * dot(unscaled, vector)
        first = scale * (along_turn + 2 * grad_share * along_vector)
        return (
            first[..., None] * vector[..., None, :]
            + along_vector[..., None] * (scale * turn)[..., None, :]
            - votes * (2 * grad_share * share * scale)[..., None],
        )

    return packed, gradient


def _by_squaring(matrix: Tensor, total: Tensor) -> tuple:
    pair, packed = _packed(top_eigenpair.by_squaring(matrix), total)

    def gradient(upstream: Tensor) -> Tensors:
        return pair.gram_gradient(*_split(upstream)), ops.zeros_like(total)

    return packed, gradient


def _from_gram(matrix: Tensor, total: Tensor) -> Tensor:
    return backend.custom_gradient(_by_squaring)(matrix, total)


def spectral_routing(
    votes: Tensor,
    *,
    solver: str = "auto",
    return_couplings: bool = False,
    compute_path: str = "auto",
) -> Tensors:
    """Finds the line that the votes lie closest to.

    The pose points along the sum of the votes. Where the two are orthogonal, it
    points along the fixed vector `1 / (pi + arange(dim))`.

    Args:
        votes: `[..., parents, children, dim]`, weighted by the children's activations.
        solver: `"auto"` finds only the top vector, by squaring the Gram matrix.
            `"svd"` runs the backend's full decomposition.
        return_couplings: Also return each child's share of each parent's `s1^2`,
            `[..., parents, children]`. A parent's shares sum to 1.
        compute_path: As for `Routing`.

    Returns:
        The top right singular vectors `[..., parents, dim]`, and the ratios
        `s1^2 / sum(s^2)`, `[..., parents]`, then the couplings if they were asked for.
        All-zero votes give zero for each.

    Example:

    >>> pose, ratio = keras_caps.ops.spectral_routing(np.ones((2, 25, 32, 15)))
    >>> round(float(ratio[0, 0]), 4)
    1.0
    """
    options = select.Options(compute_path, return_couplings)
    return select.on_votes(Spectral(solver), options, votes)
