"""Measures an example's children, so that a routing can give them a standard size.

Every sum is over one example and is weighted by the activations. So neither the rest
of the batch nor a child with activation 0, such as padding, changes a result. The
formulas are written with `ops.terms`, so that they can run in a kernel.
"""

import math
from typing import NamedTuple

from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.ops import terms
from keras_caps.ops.axes import with_rank
from keras_caps.ops.geometry import Geometry, Grid, Window
from keras_caps.ops.moments import Sums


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
    return terms.inverse_root(x * x)


def _root(x: Tensor) -> Tensor:
    """The square root, with a finite gradient at 0."""
    return x * terms.inverse_root(x)


def _is_causal(geometry: Geometry) -> bool:
    return isinstance(geometry, Window) and geometry.padding == "causal"


def sums_needed(geometry: Geometry, shares_transform: bool, holds_votes: bool) -> Sums:
    if isinstance(geometry, Window):
        # In a causal convolution, a step must not learn of later ones.
        return "so_far" if _is_causal(geometry) else "three"
    # Poses that share a transform add up before it, so their sum can be measured. On
    # a grid, the positions of each type share one.
    if holds_votes or shares_transform:
        return "together"
    return "by_type" if isinstance(geometry, Grid) else "three"


def measure(
    sums: Tensors, geometry: Geometry, types: int, shares_transform: bool
) -> tuple[Tensor, Tensor, Sizes]:
    """From the sums that `sums_needed` names, for children of so many `types`.

    Returns:
        The factor that makes a typical active child's activation 1, the factor that
        gives the poses' entries a root mean square of 1, and the sizes.
    """
    total, squared, energy, *together = sums
    inverse_norm = terms.inverse_root(squared)
    root_count = total * inverse_norm
    activation_factor = root_count * inverse_norm
    pose_factor = terms.inverse_root(energy * (inverse_norm * inverse_norm))
    factor = pose_factor * activation_factor
    log_size = -terms.log(factor + terms.is_not_positive(factor))

    squared_reach = count = root_count * root_count
    if isinstance(geometry, Window):
        children = geometry.transforms(types)
        count = terms.full_like(count, children)
        # The children in a window are neighbours: neither alike nor unrelated.
        squared_reach = count * (math.sqrt(children) if shares_transform else 1)
    elif together:
        squared_reach = terms.maximum(count, together[0] * factor * factor)
    if isinstance(geometry, Grid) and geometry.entries:
        # A coordinate is 0.5 on average, and adds up over all the children.
        squared_reach = squared_reach + count * count / 4
    return activation_factor, pose_factor, Sizes(count, _root(squared_reach), log_size)


def for_each_row(sizes: Sizes, geometry: Geometry, leading: tuple) -> Sizes:
    """Each size as `[rows, 1]`. In a convolution, every window is a row."""
    if not isinstance(geometry, Window):
        return sizes

    def as_rows(x: Tensor) -> Tensor:
        x = x[:, :: geometry.strides[0]] if _is_causal(geometry) else x
        x = ops.broadcast_to(with_rank(x, len(leading) + 1), (*leading, 1))
        return ops.reshape(x, (math.prod(leading), 1))

    return Sizes(*map(as_rows, sizes))
