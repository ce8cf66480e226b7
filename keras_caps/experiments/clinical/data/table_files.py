"""Reads a user's own events and labels from CSV or Parquet files."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from keras_caps.experiments.clinical.data import event_columns
from keras_caps.experiments.clinical.data.event_tables import COLUMNS, EventTable, Part
from keras_caps.experiments.runs.errors import InputError

FrameOrPath: TypeAlias = pd.DataFrame | str | os.PathLike[str]
_PART_ROWS = 1 << 20
# What pandas calls the index that it saves with a table.
_INDEX = re.compile(r"|UNNAMED:\d+|INDEXLEVEL\d+")


def is_path(table: Any) -> bool:
    return isinstance(table, str | os.PathLike)


def name_of(events: Any, labels: Any) -> str:
    """What a report calls the data: the files' names, without their folders."""
    names = [
        Path(table).absolute().name for table in (events, labels) if is_path(table)
    ]
    return " and ".join(names) or "your data"


def event_table(events: Any) -> EventTable:
    if is_path(events):
        return EventTable(lambda: _event_parts(Path(events)), is_file=True)
    return EventTable.of_frame(events, part_rows=_PART_ROWS)


@contextlib.contextmanager
def _as_input_errors() -> Iterator[None]:
    from tfds_builders import DataError

    try:
        yield
    except DataError as error:
        raise InputError(str(error)) from None


def _event_parts(path: Path) -> Iterator[Part]:
    from tfds_builders.reading.files import File, existing
    from tfds_builders.reading.table import Table

    with _as_input_errors():
        table = Table(File(existing(path)), COLUMNS, one_decimal_mark=True)
        yield from table.map(_part_with_categories, lambda _: None)


def _part_with_categories(rows: Any) -> Part:
    from tfds_builders import DataError
    from tfds_builders.reading.events import frame_of

    # Most tables hold only numbers, and need no search for words.
    with contextlib.suppress(DataError):
        return frame_of(rows)
    text = rows.trimmed("value").to_pandas()
    is_word = text.isin(filter(event_columns.is_category, text.unique()))
    if pa.types.is_temporal(rows.stored("value").type) or not is_word.any():
        return frame_of(rows)
    frame, place = frame_of(_with(rows, "VALUE", pa.array(text.mask(is_word, "1"))))
    return frame.assign(value=frame["value"].astype(object).mask(is_word, text)), place


def _with(rows: Any, key: str, cells: pa.Array) -> Any:
    position = rows.cells.column_names.index(key)
    return dataclasses.replace(rows, cells=rows.cells.set_column(position, key, cells))


def label_frame(path: str | os.PathLike[str]) -> pd.DataFrame:
    """Every column of the file, as numbers where it has only those, else as text."""
    from tfds_builders.reading import delimited, events, parquet
    from tfds_builders.reading.files import File, existing
    from tfds_builders.reading.table import Table

    with _as_input_errors():
        file = File(existing(Path(path)))
        Table(file, ["id"])
        if parquet.is_parquet(file):
            with parquet.opened(file) as opened:
                names = {delimited.column_key(n): n for n in opened.schema_arrow.names}
        else:
            layout = delimited.find_header(file, ["ID"])
            names = dict.fromkeys(layout.names)
        keys = [key for key in names if not _INDEX.fullmatch(key)]
        rows = Table(file, keys).read()
        if not parquet.is_parquet(file):
            with file.open() as (stream, _):
                line = stream.read(layout.offset).splitlines()[-1] + b"\n"
            header = delimited.Block(file, layout, line, layout.line - 1, 1).parse(keys)
            header = dataclasses.replace(rows, cells=header)
            names = {key: header.trimmed(key)[0].as_py() for key in keys}

        columns = {}
        for key in keys:
            if key in ("ID", "PATIENT"):
                alone = dataclasses.replace(
                    rows, cells=pa.table({"ID": rows.stored(key)})
                )
                columns[key.lower()] = events.names_of(alone, "id")
            elif key == "PREDICTIONTIME":
                columns["prediction_time"] = _times(rows, "prediction_time")
            else:
                columns[names[key]] = _cells(rows, key)
    return pd.DataFrame(columns)


def _times(rows: Any, column: str) -> Any:
    """Reads `column` as the events' times are read."""
    from tfds_builders import DataError
    from tfds_builders.reading import events

    alone = dataclasses.replace(
        rows,
        cells=pa.table({"TIME": rows.stored(column)}),
        day_comes_first=lambda _: rows.day_comes_first(column),
        decimal_marks=lambda _: rows.decimal_marks(column),
    )
    try:
        return events.times_of(alone, np.ones(len(rows), bool))
    except DataError as error:
        raise InputError(
            str(error).replace("column time", f"column {column}")
        ) from None


def _cells(rows: Any, key: str) -> Any:
    if pa.types.is_temporal(rows.stored(key).type):
        return rows.stored(key).to_pandas()
    text, numbers = rows.trimmed(key).to_pandas(), rows.numbers_or_nan(key)
    others = text[np.isnan(numbers)].unique()
    return numbers if all(map(event_columns.is_empty, others)) else text
