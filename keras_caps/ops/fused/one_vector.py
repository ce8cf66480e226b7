"""Products of a matrix of floats with a vector that is the same in every lane.

Every lane would repeat the same sums, so here the lanes run along the matrix's rows.
Each entry of the result is then put in every lane.
"""

from keras_caps.backend.native.compiler import WIDTH
from keras_caps.backend.native.ir import least, loop
from keras_caps.ops.fused import blocks
from keras_caps.ops.fused.lanes import Array, Lanes, Variable, scratch

# So many sums are kept apart, since each addition waits for the last.
_CHAINS = 4


def _floats(size: int) -> Array:
    return scratch(size // WIDTH + 1).shaped(kind="float")


def _put_each(floats: Array, size: int, put: blocks.Put) -> None:
    for i in loop(size):
        put(i, floats[i])


def one_times_matrix(
    x: Array, matrix: Array, rows: int, columns: int, put: blocks.Put
) -> None:
    """Puts each entry of `x @ matrix`."""
    result = _floats(columns)
    for at, count in blocks.spans(columns):
        sums = [Variable() for _ in range(_CHAINS)]
        for run in blocks.runs(rows, _CHAINS):
            for total, row in zip(sums, run, strict=False):
                total += x[row] * matrix.at(row, at).read(count)
        result.at(at).write(blocks.total(sums))
    _put_each(result, columns, put)


def matrix_times_one(
    matrix: Array, x: Array, rows: int, columns: int, put: blocks.Put
) -> None:
    """Puts each entry of `matrix @ x`."""
    vector, result = _floats(columns), _floats(rows)
    for i in loop(columns):
        vector.at(i).write(x[i], 1)
    parts = [(at, vector.at(at).read(columns - at)) for at in range(0, columns, WIDTH)]

    def products(row: Array) -> Lanes:
        return blocks.total(
            [part * row.at(at).read(columns - at) for at, part in parts]
        )

    for first in loop(rows, step=WIDTH):
        own = (matrix[least(first + i, rows - 1)] for i in range(WIDTH))
        result.at(first).write(blocks.total(blocks.transposed([*map(products, own)])))
    _put_each(result, rows, put)
