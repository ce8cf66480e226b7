"""Measures an example's children, so that a routing can give them a standard size.

Every sum is over one example and is weighted by the activations. So neither the rest
of the batch nor a child with activation 0, such as padding, changes a result.
"""

import math
from typing import NamedTuple

from keras import ops

from keras_caps.backend import Tensor
from keras_caps.ops.geometry import Geometry, Grid, Window
from keras_caps.ops.vectors import inverse_root, pooled


class Sizes(NamedTuple):
    """What is known of an example's children once they are scaled.

    Attributes:
        count: The total activation of the children of one set of parents. A typical
            active child has activation 1, so this is about their number.
        reach: How many times longer than one vote the sum of their votes is, before
            training. It is `count` if the children are alike and share a transform,
            and the square root of that if they are unrelated.
        log_size: The logarithm of the size that was divided out.
    """

    count: Tensor
    reach: Tensor
    log_size: Tensor


def reciprocal(x: Tensor) -> Tensor:
    """One over a number that is not negative, and 0 for 0."""
    return inverse_root(x * x)


def _root(x: Tensor) -> Tensor:
    """The square root, with a finite gradient at 0."""
    return x * inverse_root(x)


def _is_causal(geometry: Geometry) -> bool:
    return isinstance(geometry, Window) and geometry.padding == "causal"


def _total(x: Tensor, geometry: Geometry) -> Tensor:
    """Sums `[batch, *grid, types]` over an example, and keeps the axes."""
    if _is_causal(geometry):
        # A step must not learn of later ones, so each has the sum up to itself.
        return ops.cumsum(ops.sum(x, axis=-1, keepdims=True), axis=1)
    return ops.sum(x, axis=tuple(range(1, len(x.shape))), keepdims=True)


def _standardise(
    activation: Tensor, energy: Tensor, geometry: Geometry
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """From each child's activation and the mean square of its pose's entries.

    Returns:
        The scaled activations, the factor that gives the poses a mean square of 1,
        and `count` and `log_size` of `Sizes`.
    """
    squared = ops.square(activation)
    inverse_norm = inverse_root(_total(squared, geometry))
    root_count = _total(activation, geometry) * inverse_norm
    activation_factor = root_count * inverse_norm
    mean_energy = _total(squared * energy, geometry) * ops.square(inverse_norm)
    pose_factor = inverse_root(mean_energy)
    factor = pose_factor * activation_factor
    log_size = -ops.log(factor + ops.cast(factor <= 0, factor.dtype))
    return activation * activation_factor, pose_factor, ops.square(root_count), log_size


def _mean_square(x: Tensor) -> Tensor:
    # The gradient of `ops.mean` would divide a tensor as large as `x`.
    return ops.sum(ops.square(x), axis=-1) / x.shape[-1]


def measure_capsules(
    pose: Tensor, activation: Tensor, geometry: Geometry, shares_transform: bool
) -> tuple[Tensor, Tensor, Sizes]:
    """For poses `[batch, *grid, types, dim]`.

    Returns:
        The scaled activations, the factor that gives the poses' entries a root mean
        square of 1, and the sizes.
    """
    energy = _mean_square(pose)
    activation, factor, count, log_size = _standardise(activation, energy, geometry)
    squared_reach = count
    if isinstance(geometry, Window):
        children = geometry.transforms(activation.shape[-1])
        count = ops.full_like(count, children)
        # The children in a window are neighbours: neither alike nor unrelated.
        squared_reach = count**1.5 if shares_transform else count
    elif shares_transform:
        # The poses that share a transform add up before it, so their sum is measured.
        poses, weights = geometry.capsules(pose, activation * factor)
        together = _mean_square(pooled(weights, poses))
        squared_reach = ops.maximum(count, ops.reshape(together, ops.shape(count)))
    elif isinstance(geometry, Grid):
        weighted = pose * ops.expand_dims(activation * factor, -1)
        sums = ops.sum(weighted, tuple(range(1, len(pose.shape) - 2)), keepdims=True)
        squared_reach = ops.maximum(count, _total(_mean_square(sums), geometry))
    if isinstance(geometry, Grid) and geometry.entries:
        # A coordinate is 0.5 on average, and adds up over all the children.
        squared_reach = squared_reach + ops.square(count / 2)
    return activation, factor, Sizes(count, _root(squared_reach), log_size)


def measure_votes(votes: Tensor, activation: Tensor) -> tuple[Tensor, Tensor, Sizes]:
    """As `measure_capsules`, for votes `[batch, parents, children, dim]`."""
    energy = ops.mean(_mean_square(votes), axis=1)
    activation, factor, count, log_size = _standardise(activation, energy, Geometry())
    sums = ops.einsum("bn,bpnd->bpd", activation * factor, votes)
    together = ops.mean(_mean_square(sums), axis=1, keepdims=True)
    return (
        activation,
        factor,
        Sizes(count, _root(ops.maximum(count, together)), log_size),
    )


def for_each_row(sizes: Sizes, geometry: Geometry, leading: tuple) -> Sizes:
    """Each size as `[rows, 1]`. In a convolution, every window is a row."""

    def as_rows(x: Tensor) -> Tensor:
        if isinstance(geometry, Window):
            x = x[:, :: geometry.strides[0]] if _is_causal(geometry) else x
            x = ops.broadcast_to(x, (*leading, 1))
        return ops.reshape(x, (math.prod(leading), 1))

    return Sizes(*map(as_rows, sizes))
