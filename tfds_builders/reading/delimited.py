"""Finds the header of a CSV file, and cuts the rest into blocks of whole records."""

import codecs
import csv
import dataclasses
import functools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.csv

from tfds_builders.errors import DataError
from tfds_builders.reading.files import File, refuse_web_page

MAX_LINE_BYTES = 1 << 20
BLOCK_BYTES = 8 << 20
_HEAD_BYTES = 1 << 16
_MAX_TITLE_LINES = 30
_DELIMITERS = ",;\t|"
_QUOTED = rb'"(?:[^"]++|"")*+"'


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a file is written. `offset` and `line` point at its first record."""

    header: tuple[str, ...]
    delimiter: str = ","
    newline: bytes = b"\n"
    offset: int = 0
    line: int = 1

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        """The `column_key` of each column."""
        return tuple(map(column_key, self.header))


def column_key(name: str) -> str:
    """Gives what is left of a column's name without case, separators and quotes."""
    return re.sub(r"[-\s_\"'\ufeff]", "", name).upper()


def _head_lines(file: File) -> list[bytes]:
    with file.open() as (stream, _):
        head = stream.read(_HEAD_BYTES)
    refuse_web_page(file, head[:200])
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise DataError(f"{file} is a workbook or a zip archive. Save it as CSV.")
    if b"\0" in head[:2]:  # As in UTF-16 without a byte-order mark.
        raise file.undecodable()
    if not head.strip():
        raise DataError(f"{file} is empty: it has no header and no rows.")
    return head.splitlines(keepends=True)[:_MAX_TITLE_LINES]


def _split(file: File, line: bytes, delimiter: str) -> tuple[str, ...]:
    try:
        # The head of the file may end inside a character.
        text, _ = codecs.utf_8_decode(line.rstrip(b"\r\n"), "strict", False)
    except UnicodeError:
        raise file.undecodable() from None
    fields = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
    return tuple(field.strip() for field in fields)


def _layouts(file: File) -> Iterator[tuple[Layout, Layout]]:
    """Reads each early line with each delimiter: as a header, and as a record."""
    offset = 0
    for number, line in enumerate(_head_lines(file), start=1):
        newline = b"\r" if line.endswith(b"\r") else b"\n"
        for delimiter in _DELIMITERS:
            names = _split(file, line, delimiter)
            yield (
                Layout(names, delimiter, newline, offset + len(line), number + 1),
                Layout(names, delimiter, newline, offset, number),
            )
        offset += len(line)


def find_header(file: File, wanted: Collection[str]) -> Layout:
    """Takes the early line that names most of the `wanted` keys as the header.

    If no line names any, it takes the first of those with the most fields.
    """
    best, most = Layout(()), 0
    for layout, _ in _layouts(file):
        count = len(set(wanted).intersection(layout.names))
        if count > most or (not most and len(layout.header) > len(best.header)):
            best, most = layout, count
        if most == len(wanted):
            break
    return best


def find_first_record(file: File, keys: Sequence[str]) -> Layout:
    """Lays out a file of numbers that needs no header."""
    for _, layout in _layouts(file):
        if len(layout.names) >= len(keys) and layout.names[0][:1].isdigit():
            extra = len(layout.names) - len(keys)
            if not any(layout.names[len(keys) :]):
                return dataclasses.replace(layout, header=(*keys, *[""] * extra))
            break
    raise DataError(f"{file} does not have lines of {len(keys)} numbers.")


@functools.cache
def _record_pattern(delimiter: str, repeat: bytes = b"") -> re.Pattern[bytes]:
    mark = re.escape(delimiter).encode()
    field = rb'(?:%b *+|[^"%b\r\n][^%b\r\n]*+|)' % (_QUOTED, mark, mark)
    return re.compile(rb"(?:%b(?:%b%b)*+(?:\r*\n|\r))%b" % (field, mark, field, repeat))


def _count(data: bytes, byte: bytes) -> int:
    # Several times faster than `bytes.count`, and it lets other threads run.
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord(byte)))


@dataclasses.dataclass(frozen=True)
class Block:
    """Whole records of a file, and the line on which they start."""

    file: File
    layout: Layout
    data: bytes
    line: int
    line_count: int

    def parse(self, keys: Sequence[str]) -> pa.Table:
        """Gives the columns `keys` as bytes."""
        try:
            table = self._parse(self.data, keys)
        except pa.ArrowInvalid:
            table = None  # Arrow's message would quote the record.
        # Arrow lets an unclosed quote swallow the lines after it.
        suspect = table is None or (len(table) != self.line_count and b'"' in self.data)
        if suspect and (end := self.well_formed_bytes()) < len(self.data):
            raise self.quoting_error(end)
        if table is None:
            table = self._parse(b"".join(self._checked_records()) + b"\n", keys)
        return table

    def _parse(self, data: bytes, keys: Sequence[str]) -> pa.Table:
        names = [
            name if name in keys else str(position)
            for position, name in enumerate(self.layout.names)
        ]
        return pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(
                column_names=names, use_threads=False, block_size=len(data) + 1
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.layout.delimiter, newlines_in_values=True
            ),
            pyarrow.csv.ConvertOptions(
                include_columns=keys, column_types=dict.fromkeys(keys, pa.binary())
            ),
        )

    def well_formed_bytes(self) -> int:
        match = _record_pattern(self.layout.delimiter, b"*+").match(self.data)
        return match.end() if match else 0

    def line_at(self, offset: int) -> int:
        return self.line + self.data.count(b"\n", 0, offset)

    def line_of(self, row: int) -> int:
        for index, record in enumerate(self._records()):
            if index == row:
                return self.line_at(record.start())
        return self.line + row

    def quoting_error(self, offset: int) -> DataError:
        return DataError(
            f"{self.file}, line {self.line_at(offset)}: a quote is not closed, or text "
            "follows its end. The file is truncated or damaged."
        )

    def _records(self) -> Iterator[re.Match[bytes]]:
        records = _record_pattern(self.layout.delimiter).finditer(self.data)
        blank = b" \r\n\x1a" if self.layout.delimiter == "\t" else b" \t\r\n\x1a"
        return (record for record in records if record[0].strip(blank))

    def _checked_records(self) -> Iterator[bytes]:
        mark = self.layout.delimiter.encode()
        quoted = re.compile(rb"(?<![^%b])%b" % (re.escape(mark), _QUOTED))
        for record in self._records():
            fields = quoted.sub(b"", record[0]).count(mark) + 1
            if fields != len(self.layout.names):
                raise DataError(
                    f"{self.file}, line {self.line_at(record.start())}: expected "
                    f"{len(self.layout.names)} fields and found {fields}. The file is "
                    "truncated or damaged, or a field lacks its quotes."
                )
            yield record[0]


def blocks(file: File, layout: Layout, stream: IO[bytes]) -> Iterator[Block]:
    stream.read(layout.offset)
    line, unfinished = layout.line, b""
    while fresh := stream.read(BLOCK_BYTES):
        data = unfinished + fresh + stream.readline(MAX_LINE_BYTES + 1)
        is_last = len(fresh) < BLOCK_BYTES
        if layout.newline == b"\r":
            data = data.replace(b"\r", b"\n")
        block = Block(file, layout, data, line, 0)
        _refuse_long_lines(block)
        if is_last and not data.endswith(b"\n"):
            block = dataclasses.replace(block, data=data + b"\n")
        end = block.data.rfind(b"\n") + 1
        if _count(data, b'"') % 2:
            end = block.well_formed_bytes()
        data, unfinished = block.data[:end], block.data[end:]
        if len(unfinished) > MAX_LINE_BYTES:
            raise block.quoting_error(end)
        if data:
            block = Block(file, layout, data, line, _count(data, b"\n"))
            line += block.line_count
            yield block
    if unfinished:
        yield Block(file, layout, unfinished + b"\n", line, -1)


def _refuse_long_lines(block: Block) -> None:
    start = 0
    while start + MAX_LINE_BYTES < len(block.data):
        end = block.data.rfind(b"\n", start, start + MAX_LINE_BYTES + 1)
        if end < 0:
            raise DataError(
                f"{block.file}, line {block.line_at(start)}: the line is beyond the "
                f"limit of {MAX_LINE_BYTES >> 20} MiB."
            )
        start = end + 1
