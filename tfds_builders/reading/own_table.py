"""A user's own table, from a file or from memory, as the same rows of cells."""

import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa

from tfds_builders.errors import DataError
from tfds_builders.reading import files
from tfds_builders.reading.dates import Dates
from tfds_builders.reading.decimal_marks import DecimalMarks
from tfds_builders.reading.delimited import column_key
from tfds_builders.reading.files import File
from tfds_builders.reading.rows import Rows
from tfds_builders.reading.table import Table, layout_of

PART_ROWS = 1 << 20
# What pandas calls the index that it saves with a table, as a `column_key`.
_SAVED_INDEX = re.compile(r"|UNNAMED:\d+|INDEXLEVEL\d+")

Result = TypeVar("Result")


class OwnTable:
    """A CSV or Parquet file, a data frame, or an Arrow table.

    Args:
        source: The table, or its path.
        title: What errors call a table that is no file, such as "The events".
        expected: Names of columns, by which a file's header line is found.
        encoding: That of a file's text, if it is not UTF-8.

    Attributes:
        names: The columns as the table spells them, without a saved index.
    """

    def __init__(
        self, source: Any, title: str, expected: Sequence[str], encoding: str | None
    ) -> None:
        self._frame: pd.DataFrame | None = None
        if isinstance(source, str | os.PathLike):
            with files.encoded_as(encoding):
                self.file = File(files.existing(Path(source)))
            header = layout_of(self.file, list({*map(column_key, expected)})).header
        else:
            self.file, self._frame = File(Path(title)), _as_frame(source, title)
            header = tuple(str(name).strip() for name in self._frame.columns)
        self._keys = list(map(column_key, header))
        self.names = [n for n in header if not _SAVED_INDEX.fullmatch(column_key(n))]

    def __str__(self) -> str:
        return str(self.file)

    def find(self, *names: str | None) -> str | None:
        """Gives the first of `names` that is a column, as the table spells it."""
        spelled = {column_key(name): name for name in self.names}
        found = (spelled.get(column_key(name)) for name in names if name)
        return next(filter(None, found), None)

    def distinct(self, *names: str) -> np.ndarray:
        """Gives the distinct cells of a data frame's column, in their own type."""
        assert self._frame is not None
        place = self._keys.index(column_key(self.find(*names) or ""))
        return np.asarray(self._frame.iloc[:, place].unique())

    def map(
        self, columns: Sequence[str], work: Callable[[Rows], Result]
    ) -> Iterator[Result]:
        """Streams the table through `work`, in parts and in order."""
        if self._frame is None:
            table = Table(self.file, columns, one_decimal_mark=True)
            return table.map(work, lambda _: None)
        return map(work, self._frame_parts(self._frame, columns, PART_ROWS))

    def read(self, columns: Sequence[str]) -> Rows:
        if self._frame is None:
            return Table(self.file, columns).read()
        return next(self._frame_parts(self._frame, columns, len(self._frame)))

    def _frame_parts(
        self, frame: pd.DataFrame, columns: Sequence[str], size: int
    ) -> Iterator[Rows]:
        if not len(frame):
            raise DataError(f"{self} have no rows.")
        for name in columns:
            if self._keys.count(column_key(name)) > 1:
                raise DataError(f"{self} have the column {name} twice.")
        series = {
            key: frame.iloc[:, self._keys.index(key)]
            for key in map(column_key, columns)
        }
        marks = {key: DecimalMarks() for key in series}

        @functools.cache
        def day_comes_first(column: str) -> bool | None:
            cells = pa.array(
                [str(cell).strip() for cell in series[column_key(column)].unique()]
            )
            return Dates.split(cells).day_comes_first()

        def place(start: int, row: int) -> str:
            return f"{frame.index.name or 'row'} {frame.index[start + row]}"

        for start in range(0, len(frame), size):
            cells = {k: _cells(c.iloc[start : start + size]) for k, c in series.items()}
            yield Rows(
                self.file,
                pa.table(cells),
                functools.partial(place, start),
                day_comes_first,
                lambda column: marks[column_key(column)],
                spellings=columns,
            ).without_blanks()


def _as_frame(source: Any, title: str) -> pd.DataFrame:
    if isinstance(source, pd.Series):
        source = source.to_frame()
    elif isinstance(source, pa.Table | pa.RecordBatch):
        source = source.to_pandas()
    if not isinstance(source, pd.DataFrame):
        raise DataError(
            f"{title} must be a data frame, an Arrow table, or the path of a CSV or "
            f"Parquet file. Received: {type(source).__name__}"
        )
    # A named index is a column like any other, as it is once the frame is saved.
    levels = [n for n in source.index.names if n is not None and n not in source]
    return source.assign(**{str(n): source.index.get_level_values(n) for n in levels})


def _cells(column: pd.Series) -> pa.Array:
    """Gives a column in its own type, or as text where its cells differ in type."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        codes, distinct = column.cat.codes.to_numpy(), column.cat.categories
        return _cells(distinct.to_series()).take(pa.array(codes, mask=codes < 0))
    if column.dtype == object:
        column = column.infer_objects()
    if column.dtype != object and column.dtype.kind != "c":
        cells = pa.array(column, from_pandas=True)
        return cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
    codes, distinct = pd.factorize(column)
    text = pa.array(list(map(str, distinct)), pa.string())
    return text.take(pa.array(codes, mask=codes < 0))
