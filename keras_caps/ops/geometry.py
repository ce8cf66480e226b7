"""How a layer's capsules become the children of its parents.

Capsules are `[batch, *grid, types, dim]`. A row is one set of parents with its
children: an example, or in a convolution one window of an example.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from keras import ops

from keras_caps.backend import Tensor, Tensors

# From `(pose, activation)` with no grid to `(votes, activation)`.
Voter = Callable[[Tensor, Tensor], Tensors]


@dataclasses.dataclass(frozen=True)
class Geometry:
    """A dense layer: there is no grid, and every child has a transform of its own."""

    def output_grid(self, grid: Sequence[int | None]) -> tuple:
        return ()

    def transforms(self, types: int) -> int:
        """How many children a transform is made for."""
        return types

    def rows(self, x: Tensor) -> Tensor:
        """`[batch, *grid, types, dim]` to `[rows, children, dim]`."""
        return x

    def capsules(self, pose: Tensor, activation: Tensor) -> Tensors:
        rows = self.rows(ops.expand_dims(activation, -1))
        return self.rows(pose), ops.squeeze(rows, -1)

    def votes(self, vote: Voter, pose: Tensor, activation: Tensor) -> Tensors:
        """`[rows, parents, children, dim]`, and the activation `[rows, children]`."""
        return vote(*self.capsules(pose, activation))


@dataclasses.dataclass(frozen=True)
class Grid(Geometry):
    """All of a grid's capsules are children, and those of a type share a transform.

    A child's position along each axis is added to one of the `entries` of its votes.
    """

    entries: tuple[int, ...]

    def rows(self, x: Tensor) -> Tensor:
        batch, *children, dim = ops.shape(x)
        return ops.reshape(x, (batch, math.prod(children), dim))

    def coordinates(self, grid: list, types: int, dim: int, dtype: str) -> Tensor:
        """What is added to the votes, `[children, dim]`."""
        position = ops.arange(math.prod(grid) * types) // types
        total = 0
        for axis, (size, entry) in enumerate(zip(grid, self.entries, strict=True)):
            index = position // math.prod(grid[axis + 1 :]) % size
            centre = (ops.cast(index, dtype) + 0.5) / ops.cast(size, dtype)
            total = total + centre[:, None] * ops.eye(dim, dtype=dtype)[entry]
        return total

    def votes(self, vote: Voter, pose: Tensor, activation: Tensor) -> Tensors:
        batch, *grid, types, child_dim = ops.shape(pose)
        places, children = math.prod(grid), math.prod(grid) * types
        votes, activation = vote(
            ops.reshape(pose, (batch * places, types, child_dim)),
            ops.reshape(activation, (batch * places, types)),
        )
        _, parents, _, dim = votes.shape
        votes = ops.reshape(votes, (batch, places, parents, types, dim))
        votes = ops.reshape(ops.swapaxes(votes, 1, 2), (batch, parents, children, dim))
        if self.entries:
            votes = votes + self.coordinates(grid, types, dim, votes.dtype)
        return votes, ops.reshape(activation, (batch, children))


def _slice(x: Tensor, axis: int, start: int, cut: int, step: int = 1) -> Tensor:
    """Leaves out `start` entries in front and `cut` behind, whatever the length."""
    return x[(*[slice(None)] * axis, slice(start, -cut or None, step))]


def _pad(x: Tensor, axis: int, amounts: tuple[int, int], value: float = 0) -> Tensor:
    widths = [amounts if index == axis else (0, 0) for index in range(len(x.shape))]
    return ops.pad(x, widths, constant_values=value) if any(amounts) else x


@dataclasses.dataclass(frozen=True)
class Window(Geometry):
    """A convolution. A window's children go by offset (row-major), then by type.

    If it `shares_children`, the windows that hold a child compete for it.
    """

    kernel_size: tuple[int, ...]
    strides: tuple[int, ...]
    dilation_rate: tuple[int, ...]
    padding: str
    shares_children: bool = True

    @property
    def rank(self) -> int:
        return len(self.kernel_size)

    def reach(self, axis: int) -> int:
        return (self.kernel_size[axis] - 1) * self.dilation_rate[axis]

    def margins(self, axis: int) -> tuple[int, int]:
        """The padding at both ends. It ignores the length, so no window ever moves."""
        reach = self.reach(axis)
        return {
            "valid": (0, 0),
            "same": (reach // 2, reach - reach // 2),
            "causal": (reach, 0),
        }[self.padding]

    def output_grid(self, grid: Sequence[int | None]) -> tuple:
        def windows(axis: int, size: Any) -> Any:
            room = size + sum(self.margins(axis)) - self.reach(axis) - 1
            count = room // self.strides[axis] + 1
            # The layers refuse a known length that is too short. A graph may learn of
            # one only as it runs, and then finds no window.
            return ops.maximum(count, 0) if ops.is_tensor(count) else count

        return tuple(None if n is None else windows(i, n) for i, n in enumerate(grid))

    def transforms(self, types: int) -> int:
        return math.prod(self.kernel_size) * types

    def _slots(self, x: Tensor, first: int, along: int) -> Tensor:
        """Joins each window's positions `along` an axis. The grid starts at `first`."""
        for axis in reversed(range(self.rank)):
            x = _pad(x, first + axis, self.margins(axis))
            reach, stride = self.reach(axis), self.strides[axis]
            offsets = range(0, reach + 1, self.dilation_rate[axis])
            parts = [_slice(x, first + axis, at, reach - at, stride) for at in offsets]
            x = ops.concatenate(parts, along)
        return x

    def rows(self, x: Tensor) -> Tensor:
        batch, *grid, types, dim = ops.shape(x)
        x = self._slots(ops.reshape(x, (batch, *grid, types * dim)), 1, -1)
        return ops.reshape(
            x, (math.prod(ops.shape(x)[:-1]), self.transforms(types), dim)
        )

    def peers(self, grid: Sequence[int]) -> Callable[[Tensor, str], Tensor] | None:
        """`_over_peers`, if the windows that hold a child compete for it."""
        if not self.shares_children:
            return None
        return functools.partial(self._over_peers, grid)

    def patches(self, x: Tensor) -> Tensor:
        """`[batch, *grid, types, dim]` to `[children, dim, batch * positions]`."""
        batch, *grid, types, dim = ops.shape(x)
        x = ops.reshape(x, (batch, *grid, types * dim))
        x = self._slots(ops.moveaxis(x, -1, 0), 2, 0)
        rows = math.prod(ops.shape(x)[1:])
        return ops.reshape(x, (self.transforms(types), dim, rows))

    def _over_peers(self, grid: Sequence[int], x: Tensor, reduction: str) -> Tensor:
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
