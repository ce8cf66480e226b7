"""Moves floats between the frameworks' row-major arrays and a tile's lanes.

Both directions are compiled once and called by every kernel, since each has many uses.
"""

from collections.abc import Iterator
from typing import NamedTuple

from keras_caps.backend.native import compiler, ir
from keras_caps.backend.native.compiler import WIDTH
from keras_caps.backend.native.ir import Whole, least, loop, most
from keras_caps.ops.fused import blocks
from keras_caps.ops.fused.lanes import Array


class Lines(NamedTuple):
    """A run of floats for each lane. Lane `s * rows + r` has slice `s` of row `r`.

    Attributes:
        address: Of the first lane's run.
        row_stride: The floats from one row's run to the next.
        slice_stride: The floats from one slice's run to the next.
        rows: The rows that a tile has room for, a power of two.
        real_rows: Those that exist. Lanes past them read the last one.
        size: The floats in a run.
        left_in_row: The floats from `address` to the end of its row. Lanes read zeros
            past that end, and write nothing there.
    """

    address: Whole
    row_stride: Whole
    slice_stride: Whole
    rows: Whole
    real_rows: Whole
    size: Whole
    left_in_row: Whole


def to_lanes(lines: Lines, out: Array) -> None:
    """It writes whole blocks of `WIDTH` vectors, and so may run past `lines.size`."""
    _compile()
    ir.call("keras_caps_to_lanes", out.address, *lines)


def from_lanes(source: Array, lines: Lines) -> None:
    """Where several lanes have the same run, the lowest one is written last."""
    _compile()
    ir.call("keras_caps_from_lanes", source.address, *lines)


def _blocks(lines: Lines) -> Iterator[tuple[Whole, list[tuple[Array, Whole]]]]:
    """Yields where each block starts, and each lane's floats there with their count."""
    runs: list[tuple[Array, Whole]] = []
    row: Whole = 0
    start: Whole = 0
    for _ in range(WIDTH):
        offset = least(row, lines.real_rows - 1) * lines.row_stride + start
        size = least(lines.size, lines.left_in_row - start)
        runs.append((Array.of(lines.address).at(offset), size))
        start = ir.choose(row + 1, lines.rows, start, start + lines.slice_stride)
        row = ir.choose(row + 1, lines.rows, row + 1, 0)
    # The last lane's run is the shortest, so up to its end no mask is needed.
    whole = most(size, 0) // WIDTH * WIDTH
    for at in loop(whole, step=WIDTH):
        yield at, [(run.at(at), WIDTH) for run, _ in runs]
    for at in loop(lines.size, start=whole, step=WIDTH):
        yield at, [(run.at(at), most(size - at, 0)) for run, size in runs]


@compiler.once
def _compile() -> None:
    names, count = ("keras_caps_to_lanes", "keras_caps_from_lanes"), len(Lines._fields)
    with ir.module() as module:
        with ir.function(names[0], 1 + count) as (address, *fields):
            out, lines = Array.of(address, "lanes"), Lines(*fields)
            for at, runs in _blocks(lines):
                # The processor does not foresee so many rows, so each next run is
                # asked for.
                for run, _ in runs:
                    run.at(lines.size).prefetch()
                vectors = blocks.transposed([run.read(size) for run, size in runs])
                for i, vector in enumerate(vectors):
                    out[at + i] = vector
        with ir.function(names[1], 1 + count) as (address, *fields):
            source = Array.of(address, "lanes")
            for at, runs in _blocks(Lines(*fields)):
                vectors = blocks.transposed([source[at + i] for i in range(WIDTH)])
                for (run, size), vector in zip(runs[::-1], vectors[::-1], strict=True):
                    run.write(vector, size)
    compiler.export(module.source, *names)
