"""Reads rows of `id, time, variable, value` as data frames.

It settles only what depends on how the file was saved: the text's encoding, decimal
commas, and the order of day and month. The cells' meaning is left to the caller.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tfds_builders.reading.dates import Dates
from tfds_builders.reading.rows import Rows

_TRUTH = pa.array(["false", "true"])
_DAY_MICROSECONDS = 86_400_000_000


def frame_of(rows: Rows) -> tuple[pd.DataFrame, Callable[[int], str]]:
    """With what says where in the file one of the rows is."""
    value = _values(rows)
    columns = {
        "id": names_of(rows, "id"),
        "time": times_of(rows, ~np.isnan(value)),
        "variable": names_of(rows, "variable"),
        "value": value,
    }
    frame = pd.DataFrame(columns, copy=False)
    return frame, lambda row: f"{rows.file}, {rows.place_of(row)}"


def names_of(rows: Rows, column: str) -> Any:
    if column == "id" and pa.types.is_floating(rows.stored(column).type):
        return rows.stored(column).to_pandas()  # As text, a long id looks rounded.
    names = rows.trimmed(column)
    if column == "id" and rows.delimiter != ",":
        names = pc.replace_substring_regex(names, r"^(-?\d+),0$", r"\1")
    distinct = names.dictionary_encode()
    categories = pd.Index(distinct.dictionary.to_pylist(), dtype=object)
    return pd.Categorical.from_codes(distinct.indices.to_numpy(), categories)


def _cast(rows: Rows, column: str, target: pa.DataType) -> pa.Array | None:
    """Gives the cells as `target`, if Arrow's own quick parser takes them all."""
    text = rows.text(column)
    text = pc.if_else(pc.equal(text, ""), None, text)
    # A failed cast is slow, as it words an error for every cell: try a few first.
    with contextlib.suppress(pa.ArrowException):
        text[:64].cast(target)
        return text.cast(target)
    return None


def _plain_numbers(rows: Rows, column: str) -> np.ndarray | None:
    cells = rows.stored(column)
    if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
        numbers = cells.cast(pa.float64(), safe=False)
    elif (
        rows.delimiter != "," or (numbers := _cast(rows, column, pa.float64())) is None
    ):
        return None
    return numbers.to_numpy(zero_copy_only=False)


def _values(rows: Rows) -> np.ndarray:
    if (values := _plain_numbers(rows, "value")) is not None:
        return values
    rows.refuse(
        np.full(len(rows), pa.types.is_temporal(rows.stored("value").type)),
        "value",
        "expected a number, not a time",
    )
    values = rows.numbers_or_nan("value")
    others = rows.where(np.isnan(values))
    truth = pc.index_in(pc.ascii_lower(others.trimmed("value")), _TRUTH)
    truth = truth.cast(pa.float64()).to_numpy(zero_copy_only=False)
    others.where(np.isnan(truth)).numbers("value", optional=True)
    values[np.isnan(values)] = truth
    return values


def times_of(rows: Rows, has_value: np.ndarray) -> Any:
    cells = rows.stored("time")
    if not has_value.all():
        # The time of a row without a value need not be readable.
        cells = pc.if_else(has_value, cells, pa.scalar(None, cells.type))
        position = rows.cells.column_names.index("TIME")
        rows = dataclasses.replace(
            rows, cells=rows.cells.set_column(position, "TIME", cells)
        )
    if pa.types.is_time(cells.type):
        # fastparquet stores durations in this type too.
        clock = cells.cast(pa.time64("us"), safe=False).cast(pa.int64())
        if pc.any(pc.greater_equal(pc.abs(clock), _DAY_MICROSECONDS)).as_py():
            cells = clock.cast(pa.duration("us"))
    if pa.types.is_timestamp(cells.type) or pa.types.is_duration(cells.type):
        return cells.to_pandas()
    if (hours := _plain_numbers(rows, "time")) is not None:
        return hours
    for zone in (None, "UTC"):
        if (moments := _cast(rows, "time", pa.timestamp("us", zone))) is not None:
            return moments.to_pandas()

    text = rows.present("time", optional=True)
    first = text.drop_null()[:1]
    if not len(first) or np.isfinite(rows.as_numbers(first)).all():
        return rows.numbers("time", optional=True)
    has_offset = pc.match_substring_regex(text, r":\d\d(\.\d+)? ?[+-]\d\d(:?\d\d)?$")
    is_iso = pc.match_substring_regex(first, r"^\d{4}-\d\d-\d\d[T ]")[0].as_py()
    if Dates.split(first).matched.all() and not (is_iso and pc.any(has_offset).as_py()):
        return rows.times("time", optional=True)
    return text.dictionary_encode().to_pandas()
