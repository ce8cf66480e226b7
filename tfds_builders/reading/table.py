"""A CSV or Parquet table, read whole or as a stream of rows."""

import collections
import contextlib
import functools
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import pyarrow as pa

from tfds_builders.errors import DataError
from tfds_builders.reading import delimited, parquet
from tfds_builders.reading.dates import Dates
from tfds_builders.reading.decimal_marks import DecimalMarks
from tfds_builders.reading.delimited import Block, Layout, column_key
from tfds_builders.reading.files import File, beyond_limit
from tfds_builders.reading.rows import Rows

# One line of a full sheet is the header.
SPREADSHEET_ROWS = 2**20 - 1
MAX_WHOLE_BYTES = 1 << 30
# Beyond this, the one thread that reads and unpacks the file is the bottleneck.
_MAX_THREADS = 4

Result = TypeVar("Result")
# A function that parses some rows, and the bytes read from disk by then.
_Piece = tuple[Callable[[], Rows], int]


def layout_of(file: File, keys: Sequence[str]) -> Layout:
    if not parquet.is_parquet(file):
        return delimited.find_header(file, keys)
    with parquet.opened(file) as opened:
        return Layout(tuple(opened.schema_arrow.names))


def has_column(file: File, column: str) -> bool:
    """Tells whether `file` is a readable table with that column."""
    try:
        return column_key(column) in layout_of(file, [column_key(column)]).names
    except DataError:
        return False


def _thread_count() -> int:
    if hasattr(os, "sched_getaffinity"):
        return min(len(os.sched_getaffinity(0)), _MAX_THREADS)
    return min(os.cpu_count() or 1, _MAX_THREADS)


class Table:
    """The named columns of a file. Checks the header at once, and the rows as read.

    With `one_decimal_mark`, the marks of one column put those of another in doubt.
    """

    def __init__(
        self,
        file: File,
        columns: Sequence[str],
        *,
        optional: Sequence[str] = (),
        has_header: bool = True,
        one_decimal_mark: bool = False,
    ) -> None:
        self.file, self._columns = file, columns
        keys = list(map(column_key, columns))
        self._is_parquet = parquet.is_parquet(file)
        if has_header or self._is_parquet:
            self._layout = layout_of(file, keys)
        else:
            self._layout = delimited.find_first_record(file, keys)
        names = self._layout.names
        if missing := [name for name in columns if column_key(name) not in names]:
            raise DataError(
                f"{file} has no column {', '.join(missing)}."
                + (" Is its header line missing?" if missing == list(columns) else "")
            )
        for name in (*columns, *optional):
            if names.count(column_key(name)) > 1:
                raise DataError(f"{file} has the column {name} twice.")
        wanted = dict.fromkeys(map(column_key, (*columns, *optional)))
        self._keys = [key for key in wanted if key in names]
        self._day_first: dict[str, bool | None] = {}
        shared = DecimalMarks()
        self._marks = {
            key: shared if one_decimal_mark else DecimalMarks() for key in self._keys
        }

    def read(
        self, *, may_be_empty: bool = False, max_bytes: int = MAX_WHOLE_BYTES
    ) -> Rows:
        """Gives all the rows at once, unless they unpack to more than `max_bytes`."""
        whole = self._whole_parquet if self._is_parquet else self._whole_csv
        rows = whole(max_bytes)
        if len(rows) or not may_be_empty:
            self._check_count(len(rows))
        return rows

    def map(
        self, work: Callable[[Rows], Result], advance: Callable[[int], object]
    ) -> Iterator[Result]:
        """Streams the table through `work`, on several threads and in order.

        `advance` is told of the bytes read from disk.
        """

        def parse_and_work(parse: Callable[[], Rows]) -> tuple[int, Result]:
            rows = parse()
            return len(rows), work(rows)

        threads = _thread_count()
        pending: collections.deque[Future[tuple[int, Result]]] = collections.deque()
        row_count = bytes_read = 0

        def finish(leaving: int) -> Iterator[Result]:
            nonlocal row_count
            while len(pending) > leaving:
                count, result = pending.popleft().result()
                row_count += count
                yield result

        with ThreadPoolExecutor(threads) as pool:
            for parse, position in self._pieces():
                pending.append(pool.submit(parse_and_work, parse))
                advance(position - bytes_read)
                bytes_read = position
                yield from finish(leaving=2 * threads)
            yield from finish(leaving=0)
        self._check_count(row_count)

    def _check_count(self, count: int) -> None:
        if count == 0:
            raise DataError(f"{self.file} has a header and no rows.")
        if count == SPREADSHEET_ROWS:
            raise DataError(
                f"{self.file} has exactly the {count + 1:,} lines that a spreadsheet "
                "holds, so the rest was cut off. Use the original file."
            )

    def _pieces(self) -> Generator[_Piece, None, None]:
        if self._is_parquet:
            yield from self._parquet_pieces()
            return
        with self.file.open() as (stream, position):
            for block in delimited.blocks(self.file, self._layout, stream):
                yield functools.partial(self._csv_rows, block), position()

    def _whole_csv(self, max_bytes: int) -> Rows:
        if self.file.unpacks_beyond(max_bytes):
            raise beyond_limit(self.file, max_bytes)
        with self.file.open() as (stream, _):
            blocks = list(delimited.blocks(self.file, self._layout, stream))
        lines = sum(block.line_count for block in blocks)
        data = b"".join(block.data for block in blocks) or b"\n"
        del blocks
        whole = Block(self.file, self._layout, data, self._layout.line, lines)
        return self._csv_rows(whole)

    def _csv_rows(self, block: Block) -> Rows:
        return Rows(
            self.file,
            block.parse(self._keys),
            lambda row: f"line {block.line_of(row)}",
            self._day_comes_first,
            self._decimal_marks,
            self._layout.delimiter,
            spellings=self._columns,
        ).without_blanks()

    def _parquet_columns(self) -> tuple[pa.Schema, int]:
        """Gives the wanted columns as they are stored, and the number of rows."""
        with parquet.opened(self.file) as opened:
            stored = dict(zip(self._layout.names, opened.schema_arrow, strict=True))
            return pa.schema(stored[k] for k in self._keys), opened.metadata.num_rows

    def _whole_parquet(self, max_bytes: int) -> Rows:
        schema, count = self._parquet_columns()
        # As text, a cell takes at least its delimiter.
        if count * len(schema) > max_bytes:
            raise beyond_limit(self.file, max_bytes)
        batches, size = [], 0
        for batch in parquet.batches(self.file, schema.names):
            batches.append(batch)
            if (size := size + batch.nbytes) > max_bytes:
                raise beyond_limit(self.file, max_bytes)
        return self._parquet_rows(
            pa.concat_tables(batches or [schema.empty_table()]), 0
        )

    def _parquet_pieces(self) -> Iterator[_Piece]:
        schema, count = self._parquet_columns()
        size, done = self.file.size(), 0
        for batch in parquet.batches(self.file, schema.names):
            parse = functools.partial(self._parquet_rows, batch, done)
            done += len(batch)
            yield parse, size * done // max(count, 1)

    def _parquet_rows(self, cells: pa.Table, rows_before: int) -> Rows:
        return Rows(
            self.file,
            cells.rename_columns(list(map(column_key, cells.column_names))),
            lambda row: f"row {rows_before + row + 1}",
            self._day_comes_first,
            self._decimal_marks,
            spellings=self._columns,
        ).without_blanks()

    def _decimal_marks(self, column: str) -> DecimalMarks:
        return self._marks[column_key(column)]

    def _day_comes_first(self, column: str) -> bool | None:
        """Looks through the column for a date that settles the order."""
        if column in self._day_first:
            return self._day_first[column]
        with contextlib.closing(self._pieces()) as pieces:
            for parse, _ in pieces:
                order = Dates.split(parse().trimmed(column).unique()).day_comes_first()
                if order is not None:
                    return self._day_first.setdefault(column, order)
        return self._day_first.setdefault(column, None)
