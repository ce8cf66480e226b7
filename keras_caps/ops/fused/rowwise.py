"""The kernel of `ops.rowwise`. A lane is a row, and a task is a block of tiles."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from keras_caps.backend.native import ir
from keras_caps.backend.native.compiler import WIDTH
from keras_caps.backend.native.ir import Index, Whole, divide_up, least, loop
from keras_caps.backend.native.program import Buffer, Program, Shape, mismatch
from keras_caps.ops.fused import blocks
from keras_caps.ops.fused.lanes import (
    Arena,
    Array,
    Variable,
    as_lanes,
    lane_numbers,
    scratch,
    sum_of_lanes,
    where,
)
from keras_caps.ops.fused.tape import Tape
from keras_caps.ops.fused.team import Team
from keras_caps.ops.fused.transposes import Lines, from_lanes, to_lanes
from keras_caps.ops.terms import Formula

# Each block has its own sums for the shared inputs' gradients.
_MOST_BLOCKS = 16


def _lines(buffer: Buffer, first_row: Whole, size: int) -> Lines:
    start = Array.of(buffer.address).at(first_row * size).address
    real_rows = least(buffer.shape[0] - first_row, WIDTH)
    return Lines(start, size, 0, WIDTH, real_rows, size, size)


@dataclasses.dataclass(frozen=True)
class _Pass(Program):
    formula: Formula

    def _is_shared(self, number: int) -> bool:
        return self.formula.steps[number].name == "shared"

    def _shapes(self, numbers: Sequence[int], rows: Whole) -> list[Shape]:
        steps = self.formula.steps
        return [(rows,) * (not self._is_shared(i)) + steps[i].shape for i in numbers]

    def _input_shapes(self, rows: Whole) -> list[Shape]:
        return self._shapes(self.formula.inputs, rows)

    def errors(self, shapes: Sequence[Shape]) -> Iterator[tuple[Whole, str]]:
        wrong = mismatch(shapes, self._input_shapes(shapes[0][0]))
        yield wrong, "Expected tensors of the shapes that the layer was traced for."

    def _team(self, rows: Whole) -> Team:
        entries = sum(math.prod(step.shape) for step in self.formula.steps)
        return Team(divide_up(rows, WIDTH) * 10 * entries)

    @staticmethod
    def _blocks(rows: Whole) -> Whole:
        return least(divide_up(rows, WIDTH), _MOST_BLOCKS)

    def _tiles(
        self, inputs: Sequence[Buffer], block: Index
    ) -> Iterator[tuple[Index, Tape]]:
        """The first row of each tile of a block, and the formula's values there."""
        rows, tape = inputs[0].shape[0], Tape(self.formula)
        tiles, count = divide_up(rows, WIDTH), self._blocks(rows)
        for tile in loop(tiles * (block + 1) // count, start=tiles * block // count):
            for number, buffer in zip(self.formula.inputs, inputs, strict=False):
                values, size = tape.values[number], tape.sizes[number]
                if self._is_shared(number):
                    for i in loop(size):
                        values[i] = Array.of(buffer.address)[i]
                else:
                    to_lanes(_lines(buffer, tile * WIDTH, size), values)
            tape.forward()
            yield tile * WIDTH, tape


class Forward(_Pass):
    @property
    def inputs(self) -> list[tuple[int, str]]:
        return [(len(shape), "float32") for shape in self._input_shapes(None)]

    @property
    def output_dtypes(self) -> list[str]:
        return ["float32"] * len(self.formula.results) + ["int32"]

    def output_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return [*self._shapes(self.formula.results, shapes[0][0]), (1,)]

    def trace(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        ir.store(outputs[-1].address, 0, "i32")  # The backward pass needs nothing.
        rows = inputs[0].shape[0]
        with (team := self._team(rows)).memory():
            for block in team.tasks(self._blocks(rows)):
                for first, tape in self._tiles(inputs, block):
                    for i, out in zip(self.formula.results, outputs, strict=False):
                        from_lanes(tape.values[i], _lines(out, first, tape.sizes[i]))


class Backward(_Pass):
    def _input_shapes(self, rows: Whole) -> list[Shape]:
        upstream = self._shapes(self.formula.results, rows)
        return [*super()._input_shapes(rows), (None,), *upstream]

    @property
    def inputs(self) -> list[tuple[int, str]]:
        kinds = [(len(shape), "float32") for shape in self._input_shapes(None)]
        kinds[len(self.formula.inputs)] = 1, "int32"
        return kinds

    @property
    def output_dtypes(self) -> list[str]:
        return ["float32"] * len(self.formula.inputs)

    def output_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return list(shapes[: len(self.formula.inputs)])

    def trace(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        rows, steps = inputs[0].shape[0], self.formula.steps
        count = self._blocks(rows)
        out = dict(zip(self.formula.inputs, outputs, strict=True))
        shared = {i: math.prod(steps[i].shape) for i in out if self._is_shared(i)}
        sums: dict[int, Array] = {}

        def lay_out(new: Arena) -> None:
            sums.update({i: new(count, size) for i, size in shared.items()})

        with (team := self._team(rows)).memory(lay_out):
            for block in team.tasks(count):
                for number, size in shared.items():
                    blocks.clear(sums[number][block], size)
                for first, tape in self._tiles(inputs, block):
                    self._pull_back(tape, inputs[len(out) + 1 :], first)
                    for number, buffer in out.items():
                        grads, size = tape.grads[number], tape.sizes[number]
                        if number in shared:
                            for i in loop(size):
                                sums[number][block, i] += grads[i]
                        else:
                            from_lanes(grads, _lines(buffer, first, size))
            for number, size in shared.items():
                for i in loop(size):
                    total = Variable()
                    for block in loop(count):
                        total += sums[number][block, i]
                    Array.of(out[number].address).at(i).write(sum_of_lanes(total), 1)

    def _pull_back(self, tape: Tape, upstream: Sequence[Buffer], first: Index) -> None:
        tape.clear_gradients()
        for number, buffer in zip(self.formula.results, upstream, strict=True):
            lines = _lines(buffer, first, tape.sizes[number])
            to_lanes(lines, given := scratch(lines.size))
            # Lanes with no row get zero, and so add nothing to a shared gradient.
            is_real = lane_numbers() < as_lanes(lines.real_rows)
            for i in loop(lines.size):
                tape.grads[number][i] += where(is_real, given[i], 0)
        tape.backward()
