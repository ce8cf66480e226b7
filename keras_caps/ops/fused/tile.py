"""The rows that run side by side in the lanes of a vector."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from keras_caps.backend.native.compiler import WIDTH
from keras_caps.backend.native.ir import Whole, least, loop, when
from keras_caps.ops.fused import blocks, lanes
from keras_caps.ops.fused.call import Call
from keras_caps.ops.fused.lanes import Arena, Array, Lanes, Variable, as_lanes, where
from keras_caps.ops.fused.transposes import Lines, to_lanes


class Tile:
    """Tile number `place` of a wave. All slices of a row have the same parents.

    Attributes:
        saved: The arrays of `Kernels.saved_for_backward`.
        grad: Those of `Kernels.backward_scratch`, in the backward pass.
        settings: The algorithm's small tensors, each flat.
        grad_settings: Their gradient, in lanes, with all of them in one flat array.
    """

    def __init__(self, call: Call, wave: Whole, place: Whole) -> None:
        layout, kernels, sizes = call.layout, call.kernels, call.sizes
        self.call, self.sizes, self.place = call, sizes, place
        self.parents, self.settings = sizes.parents, call.settings
        self.first_row = wave * layout.rows_in_wave + place * WIDTH
        end = least((wave + 1) * layout.rows_in_wave, layout.rows)
        self.real_rows = least(end - self.first_row, WIDTH)
        number = wave * layout.tiles_in_wave + place
        new = Arena(call.saved[number])
        self.saved = kernels.saved_for_backward(new, sizes, layout.steps)
        if sizes.holds:
            own = call.held[place + layout.saves_votes * (number - place)]
            self.held = sizes.held(Arena(own), layout.steps)
        if call.grads:
            new = Arena(call.grads[place])
            self.grad = kernels.backward_scratch(new, sizes, layout.steps)
            self.grad_settings = call.grad_settings[place]

    def lines(self, array: Array, size: int) -> Lines:
        """The tile's part of `[rows, size]`."""
        start, rows = array.shaped(size)[self.first_row], self.call.layout.rows_in_tile
        return Lines(start.address, size, 0, rows, self.real_rows, size, size)

    def read_gradient(self, lines: Lines, out: Array) -> None:
        """Lanes with no row get zero, and so add nothing to a weight's gradient."""
        to_lanes(lines, out)
        with when(self.real_rows, self.call.layout.rows_in_tile):
            flags = self._row_numbers() < as_lanes(self.real_rows)
            for i in loop(lines.size):
                out.shaped()[i] = where(flags, out.shaped()[i], 0)

    def _row_numbers(self) -> Lanes:
        numbers, rows = lanes.lane_numbers(), as_lanes(self.call.layout.rows_in_tile)
        for half in (WIDTH >> shift for shift in range(1, WIDTH.bit_length())):
            kept = where(numbers < half, numbers, numbers - half)
            numbers = where(rows > half, numbers, kept)
        return numbers

    def block_sums(self, block: Whole) -> Any:
        own = self.call.sums[self.place, block]
        return self.call.kernels.block_sums(Arena(own), self.sizes)

    def each_block(self) -> Iterator[Any]:
        """The sums of each block, from the last sweep."""
        for block in loop(self.call.blocks):
            yield self.block_sums(block)

    def _add_slices(self, totals: Sequence[Variable]) -> None:
        """Gives each lane the sum over all slices of its row."""
        for distance in (WIDTH >> shift for shift in range(1, WIDTH.bit_length())):
            with when(self.call.layout.rows_in_tile, distance + 1):
                for total in totals:
                    total += lanes.swapped(total, distance)

    def add_slices(self, array: Array, size: int) -> None:
        """The same for `size` vectors, in place."""
        flat = array.shaped()
        with when(self.call.layout.rows_in_tile, WIDTH):
            for i in loop(size):
                self._add_slices([total := Variable(flat[i])])
                flat[i] = total

    def add_up(self, pick: Callable[[Any], Array], size: int, out: Array) -> None:
        """Totals `pick(sums)`, which has `size` vectors, over the blocks and slices."""
        first, flat = (
            pick(self.block_sums(0)).shaped(self.call.layout.sums_size),
            out.shaped(),
        )
        for run in blocks.runs(size, blocks.SUMS):
            totals = [Variable() for _ in run]
            for block in loop(self.call.blocks):
                for total, i in zip(totals, run, strict=True):
                    total += first[block, i]
            self._add_slices(totals)
            for total, i in zip(totals, run, strict=True):
                flat[i] = total
