"""Moves between the public order of the axes and that of the portable path."""

import math
from collections.abc import Sequence

from keras import ops

from keras_caps.backend import Tensor


def batch_last(x: Tensor) -> Tensor:
    return ops.transpose(x, (*range(1, len(x.shape)), 0))


def batch_first(x: Tensor) -> Tensor:
    last = len(x.shape) - 1
    return ops.transpose(x, (last, *range(last)))


def to_rows(x: Tensor, trailing: int) -> Tensor:
    """Folds all but the `trailing` axes into one."""
    shape, leading = ops.shape(x), len(x.shape) - trailing
    if leading == 1:
        return x
    return ops.reshape(x, (math.prod(shape[:leading]), *shape[leading:]))


def from_rows(x: Tensor, leading: Sequence[int]) -> Tensor:
    return x if len(leading) == 1 else ops.reshape(x, (*leading, *ops.shape(x)[1:]))


def with_rank(x: Tensor, rank: int) -> Tensor:
    """Adds axes of size 1 at the end."""
    # Indexing with None would not convert to LiteRT's built-in ops.
    for _ in range(rank - len(x.shape)):
        x = ops.expand_dims(x, -1)
    return x


def cut_into_blocks(x: Tensor, size: int) -> Tensor:
    """Splits the first axis into `[blocks, size]`, padded with zeros."""
    count, *rest = ops.shape(x)
    blocks = (count + size - 1) // size
    if size > 1 and (not isinstance(count, int) or count % size):
        x = ops.pad(x, [(0, blocks * size - count)] + [(0, 0)] * len(rest))
    return ops.reshape(x, (blocks, size, *rest))
