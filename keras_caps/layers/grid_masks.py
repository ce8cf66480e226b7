"""Follows the padding of a grid of capsules from layer to layer.

A grid's mask is `[batch, *grid]`, and travels with the activations. Keras also calls
these functions on symbolic tensors, so they use only slices and logical ops.
"""

import dataclasses
import functools
import math
from typing import Any

import keras
from keras import ops

from keras_caps.backend import Tensor
from keras_caps.layers import capsules
from keras_caps.ops.geometry import Grid, Window


def positions(inputs: Any, mask: Any) -> Tensor | None:
    """Where capsules have a position that is not padding. None if there is no such."""
    rank = len(keras.tree.flatten(inputs)[0].shape) - 2
    mask = capsules.joint_mask(mask)
    if mask is None or rank < 2 or len(mask.shape) < rank:
        return None
    return ops.any(mask, axis=-1) if len(mask.shape) > rank else mask


def of_capsules(present: Tensor | None) -> tuple[None, Tensor] | None:
    """What `compute_mask` returns for `(pose, activation)`."""
    return None if present is None else (None, present)


def of_windows(present: Tensor, window: Window) -> Tensor:
    """The windows that there would be without the padding."""
    for axis, stride in enumerate(window.strides):
        # A window that may overhang the grid belongs to the position it is anchored on.
        reach = window.reach(axis) if window.padding == "valid" else 0
        before = (slice(None),) * (axis + 1)
        parts = [
            present[(*before, slice(start, start - reach or None, stride))]
            for start in range(0, reach + 1, window.dilation_rate[axis])
        ]
        present = functools.reduce(ops.logical_and, parts)
    return present


@dataclasses.dataclass(frozen=True, eq=False)
class PaddedGrid(Grid):
    """A grid whose coordinates run from 0 to 1 over each example's own extent."""

    present: Tensor

    def coordinates(self, grid: list, types: int, dim: int, dtype: str) -> Tensor:
        """What is added to the votes, `[batch, 1, children, dim]`."""
        axes, total = range(1, len(grid) + 1), 0
        for axis, entry in zip(axes, self.entries, strict=True):
            line = ops.cast(self.present, dtype)
            for other in set(axes) - {axis}:
                line = ops.max(line, axis=other, keepdims=True)
            length = ops.maximum(ops.sum(line, axis=axis, keepdims=True), 1)
            centre = (ops.cumsum(line, axis=axis) - 0.5) / length
            total = (
                total + ops.expand_dims(centre, -1) * ops.eye(dim, dtype=dtype)[entry]
            )
        batch = ops.shape(self.present)[0]
        total = ops.broadcast_to(ops.expand_dims(total, -2), (batch, *grid, types, dim))
        return ops.reshape(total, (batch, 1, math.prod(grid) * types, dim))
