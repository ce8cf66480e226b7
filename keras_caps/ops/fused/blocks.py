"""Products and transposes of small matrices, in blocks that fill the registers."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from keras_caps.backend.native.compiler import REGISTERS, WIDTH
from keras_caps.backend.native.ir import Whole, loop, when
from keras_caps.ops.fused.lanes import Array, Lanes, Variable, shuffle

# This many registers may hold sums. The others are left for the operands.
SUMS = REGISTERS * 5 // 8
Entry = Callable[[Any, Any], Lanes]
# A function that stores an entry. It takes the entry's indices, and then its value.
Put = Callable[..., None]


def even_size(total: int, most: int) -> int:
    return math.ceil(total / math.ceil(total / most))


def pieces(total: int, most: int) -> list[range]:
    """Cuts `range(total)` into even pieces, to be unrolled."""
    size = even_size(total, most)
    return [range(at, min(at + size, total)) for at in range(0, total, size)]


def runs(total: int, most: int, keep_last: bool = False) -> Iterator[list[Whole]]:
    """Cuts `range(total)` into even runs, each a list of indices to be unrolled.

    The whole runs are one loop, and then come the indices that are left. With
    `keep_last`, the last index is always among those, and so is a plain integer.
    """
    size = even_size(total, most)
    whole = (total - keep_last) // size * size
    for at in [0] if whole == size else loop(whole, step=size) if whole else []:
        yield [at + i for i in range(size)]
    if whole < total:
        yield list(range(whole, total))


def unrolled_if_few(count: int) -> Iterable[Whole]:
    return range(count) if count <= 5 else loop(count)


def _block(
    rows: Sequence[Whole],
    columns: Sequence[Whole],
    depth: Whole,
    left: Entry,
    right: Entry,
    put: Put,
) -> None:
    """Given one list as both rows and columns, it makes the lower triangle."""
    pairs = itertools.product(range(len(columns)), range(len(rows)))
    sums = {(n, m): Variable() for n, m in pairs if rows is not columns or n <= m}
    for k in loop(depth):
        lefts = [left(row, k) for row in rows]
        for n, entries in itertools.groupby(sums, lambda pair: pair[0]):
            value = lefts[n] if rows is columns else right(k, columns[n])
            for _, m in entries:
                sums[n, m] += lefts[m] * value
    for (n, m), value in sums.items():
        put(rows[m], columns[n], value)


def product(
    rows: int, columns: int, depth: Whole, left: Entry, right: Entry, put: Put
) -> None:
    """Calls `put(m, n, sum over k of left(m, k) * right(k, n))` for each entry."""
    if not columns:
        return
    height = even_size(rows, min(REGISTERS // 4, max(4, SUMS // columns)))
    width = even_size(columns, SUMS // height)
    for some_rows in runs(rows, height):
        for some_columns in runs(columns, width):
            _block(some_rows, some_columns, depth, left, right, put)


def multiply(
    rows: int, columns: int, depth: Whole, a: Array, b: Array, put: Put
) -> None:
    product(rows, columns, depth, lambda m, k: a[m, k], lambda k, n: b[k, n], put)


def gram(size: int, depth: Whole, matrix: Array, put: Put) -> None:
    """Puts the lower triangle of `matrix' matrix`, for `matrix` of `[depth, size]`."""
    side = even_size(size, 4 if REGISTERS > 16 else 3)
    entries = (lambda m, k: matrix[k, m]), (lambda k, n: matrix[k, n]), put
    for rows in runs(size, side):
        for at in loop(rows[0], step=side):
            _block(rows, [at + i for i in range(side)], depth, *entries)
        _block(rows, rows, depth, *entries)


def total(terms: Sequence[Lanes]) -> Lanes:
    return functools.reduce(operator.add, terms)


def dot(size: Whole, a: Array, b: Array) -> Lanes:
    result = Variable()
    for i in loop(size):
        result += a[i] * b[i]
    return result


def clear(array: Array, size: Whole) -> None:
    for i in loop(size):
        array.shaped()[i] = 0


def writing_to(array: Array) -> Put:
    return lambda *place: array.__setitem__(place[:-1], place[-1])


def adding_to(array: Array) -> Put:
    return lambda *place: array.__setitem__(place[:-1], array[place[:-1]] + place[-1])


def transposed(rows: Sequence[Lanes]) -> list[Lanes]:
    """Transposes `WIDTH` vectors, first within groups of four lanes, which is cheap."""
    groups = range(0, WIDTH, 4)
    quads = [rows[at : at + 4] for at in groups]
    zips = [
        [at + half + i + side for at in groups for i in (0, 1) for side in (0, WIDTH)]
        for half in (0, 2)
    ]
    for _ in range(2):
        quads = [
            [shuffle(q[i], q[i + 2], z) for i in (0, 1) for z in zips] for q in quads
        ]
    unzips = [[2 * at + odd + i for at in groups for i in range(4)] for odd in (0, 4)]
    columns = [[quad[k] for quad in quads] for k in range(4)]
    for _ in range(len(groups).bit_length() - 1):
        columns = [
            [shuffle(c[i], c[i + 1], z) for z in unzips for i in range(0, len(c), 2)]
            for c in columns
        ]
    return [columns[i % 4][i // 4] for i in range(WIDTH)]


def spans(size: Whole) -> Iterator[tuple[Whole, Whole]]:
    """Where each vector of `size` floats starts, and how many floats it has.

    The last vector is traced apart, so that the others need no mask.
    """
    whole = size // WIDTH * WIDTH
    for at in loop(whole, step=WIDTH):
        yield at, WIDTH
    if not isinstance(size, int):
        with when(whole, size):
            yield whole, size - whole
    elif whole < size:
        yield whole, size - whole


def clear_floats(array: Array, size: Whole) -> None:
    for at, count in spans(size):
        array.shaped().at(at).write(0, count)
