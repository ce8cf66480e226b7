"""The geometry of a capsule convolution."""

import dataclasses
import functools
import math
from collections.abc import Sequence

from keras import ops

from keras_caps.ops.backend import Tensor


def _slice(x: Tensor, axis: int, start: int, cut: int, step: int = 1) -> Tensor:
    """Leaves out `start` entries in front and `cut` behind, whatever the length."""
    return x[(*[slice(None)] * axis, slice(start, -cut or None, step))]


def _pad(x: Tensor, axis: int, amounts: tuple[int, int], value: float = 0) -> Tensor:
    widths = [amounts if index == axis else (0, 0) for index in range(len(x.shape))]
    return ops.pad(x, widths, constant_values=value) if any(amounts) else x


@dataclasses.dataclass(frozen=True)
class Window:
    """A window's children are ordered by offset (row-major), and then by type."""

    kernel_size: tuple[int, ...]
    strides: tuple[int, ...]
    dilation_rate: tuple[int, ...]
    padding: str

    @property
    def rank(self) -> int:
        return len(self.kernel_size)

    def reach(self, axis: int) -> int:
        return (self.kernel_size[axis] - 1) * self.dilation_rate[axis]

    def margins(self, axis: int) -> tuple[int, int]:
        """These ignore the length, so that padding a batch moves no window."""
        reach = self.reach(axis)
        return {
            "valid": (0, 0),
            "same": (reach // 2, reach - reach // 2),
            "causal": (reach, 0),
        }[self.padding]

    def output_grid(self, grid: Sequence[int | None]) -> tuple:
        return tuple(
            None
            if size is None
            else (size + sum(self.margins(axis)) - self.reach(axis) - 1) // stride + 1
            for axis, (size, stride) in enumerate(zip(grid, self.strides, strict=True))
        )

    def patches(self, x: Tensor) -> Tensor:
        """`[batch, *grid, types, dim]` to `[children, dim, batch * positions]`."""
        batch, *grid, types, dim = ops.shape(x)
        x = ops.reshape(x, (batch, *grid, types * dim))
        x = ops.moveaxis(x, -1, 0)
        for axis in reversed(range(self.rank)):
            x = _pad(x, axis + 2, self.margins(axis))
            reach, stride = self.reach(axis), self.strides[axis]
            offsets = range(0, reach + 1, self.dilation_rate[axis])
            x = ops.concatenate(
                [_slice(x, axis + 2, at, reach - at, stride) for at in offsets]
            )
        children = math.prod(self.kernel_size) * types
        return ops.reshape(x, (children, dim, math.prod(ops.shape(x)[1:])))

    def over_peers(self, grid: Sequence[int], x: Tensor, reduction: str) -> Tensor:
        """Gives each slot the "max" or "sum" of all slots that hold the same child.

        `x` is `[children, batch * positions]`, and `grid` is the output grid.
        """
        shape = ops.shape(x)
        for axis, size in enumerate(self.kernel_size):
            before = math.prod(self.kernel_size[:axis])
            after = math.prod(grid[axis + 1 :])
            x = ops.reshape(x, (before, size, -1, grid[axis], after))
            x = self._along(axis, ops.unstack(x, size, axis=1), reduction)
        return ops.reshape(x, shape)

    def _along(self, axis: int, slots: Sequence[Tensor], reduction: str) -> Tensor:
        # Offset k of window o holds child o * stride + k * dilation. Offsets that are
        # equal modulo the stride see the same children, some windows apart.
        stride, dilation = self.strides[axis], self.dilation_rate[axis]
        places = [divmod(k * dilation, stride) for k in range(len(slots))]
        widest = places[-1][0]
        neutral = -1e38 if reduction == "max" else 0.0

        @functools.cache
        def line(phase: int) -> Tensor:
            aligned = [
                _pad(slot, 2, (shift, widest - shift), neutral)
                for slot, (shift, own) in zip(slots, places, strict=True)
                if own == phase
            ]
            return getattr(ops, reduction)(ops.stack(aligned), axis=0)

        return ops.stack(
            [_slice(line(phase), 2, shift, widest - shift) for shift, phase in places],
            axis=1,
        )
