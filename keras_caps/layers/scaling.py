"""Measures an example's children, so that a routing can give them a standard size.

Every sum is over one example and is weighted by the activations. So neither the rest
of the batch nor a child with activation 0, such as padding, changes a result.
"""

import math
from typing import NamedTuple

from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.ops.geometry import Geometry, Grid, Window
from keras_caps.ops.moments import moments
from keras_caps.ops.select import Options
from keras_caps.ops.vectors import inverse_root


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


def _sums(
    vectors: Tensor, activation: Tensor, with_sum: bool, options: Options
) -> Tensors:
    """`moments` for any grid. Each sum has as many axes as `activation`."""
    batch, *children = ops.shape(activation)
    sets = vectors.shape[1] if len(vectors.shape) > len(children) + 2 else 1
    count, dim = math.prod(children), vectors.shape[-1]
    same, *found = moments(
        ops.reshape(vectors, (batch, sets, count, dim)),
        ops.reshape(activation, (batch, count)),
        with_sum,
        options,
    )
    sums = (ops.reshape(x, (batch, *[1] * len(children))) for x in found)
    return ops.reshape(same, ops.shape(vectors)), *sums


def _sums_so_far(pose: Tensor, activation: Tensor) -> Tensors:
    """For a causal convolution, where a step must not learn of later ones."""
    squared = ops.square(activation)
    terms = activation, squared, squared * _mean_square(pose)
    return tuple(ops.cumsum(ops.sum(x, axis=-1, keepdims=True), axis=1) for x in terms)


def _mean_square(x: Tensor) -> Tensor:
    # The gradient of `ops.mean` would divide a tensor as large as `x`.
    return ops.sum(ops.square(x), axis=-1) / x.shape[-1]


def measure(
    pose: Tensor,
    activation: Tensor,
    geometry: Geometry,
    shares_transform: bool,
    options: Options,
) -> tuple[Tensor, Tensor, Tensor, Sizes]:
    """For poses `[batch, *grid, types, dim]`, or `[batch, parents, children, dim]`.

    Returns:
        The poses to go on with, the scaled activations, the factor that gives the
        poses' entries a root mean square of 1, and the sizes.
    """
    holds_votes = len(pose.shape) > len(activation.shape) + 1
    # Poses that share a transform add up before it, so their sum can be measured.
    with_sum = holds_votes or (shares_transform and not isinstance(geometry, Window))
    pose, total, squared, energy, *together = (
        (pose, *_sums_so_far(pose, activation))
        if _is_causal(geometry)
        else _sums(pose, activation, with_sum, options)
    )
    inverse_norm = inverse_root(squared)
    root_count = total * inverse_norm
    activation_factor = root_count * inverse_norm
    pose_factor = inverse_root(energy * ops.square(inverse_norm))
    factor = pose_factor * activation_factor
    log_size = -ops.log(factor + ops.cast(factor <= 0, factor.dtype))
    activation = activation * activation_factor

    squared_reach = count = ops.square(root_count)
    if isinstance(geometry, Window):
        count = ops.full_like(count, geometry.transforms(activation.shape[-1]))
        # The children in a window are neighbours: neither alike nor unrelated.
        squared_reach = count**1.5 if shares_transform else count
    elif with_sum:
        squared_reach = ops.maximum(count, together[0] * factor * factor)
    elif isinstance(geometry, Grid):
        # The positions of each type share its transform.
        weighted = pose * ops.expand_dims(activation * pose_factor, -1)
        sums = ops.sum(weighted, tuple(range(1, len(pose.shape) - 2)), keepdims=True)
        by_type = ops.sum(_mean_square(sums), axis=-1, keepdims=True)
        squared_reach = ops.maximum(count, by_type)
    if isinstance(geometry, Grid) and geometry.entries:
        # A coordinate is 0.5 on average, and adds up over all the children.
        squared_reach = squared_reach + ops.square(count / 2)
    return pose, activation, pose_factor, Sizes(count, _root(squared_reach), log_size)


def for_each_row(sizes: Sizes, geometry: Geometry, leading: tuple) -> Sizes:
    """Each size as `[rows, 1]`. In a convolution, every window is a row."""

    def as_rows(x: Tensor) -> Tensor:
        if isinstance(geometry, Window):
            x = x[:, :: geometry.strides[0]] if _is_causal(geometry) else x
            x = ops.broadcast_to(x, (*leading, 1))
        return ops.reshape(x, (math.prod(leading), 1))

    return Sizes(*map(as_rows, sizes))
