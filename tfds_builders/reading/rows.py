"""Turns cells into ids, numbers and times, or says on which line that fails."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfds_builders.errors import DataError
from tfds_builders.reading.dates import Dates
from tfds_builders.reading.decimal_marks import DecimalMarks, grouped, two_readings
from tfds_builders.reading.delimited import column_key
from tfds_builders.reading.files import File

NO_ID = -1
# What pandas read as missing before version 2 added `None`.
MISSING = frozenset(
    ["", "NA", "N/A", "n/a", "NaN", "nan", "-NaN", "-nan", "NULL", "null", "<NA>"]
    + ["#NA", "#N/A", "#N/A N/A", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"]
)
# How pandas, spreadsheets and databases write an empty cell.
EMPTY = MISSING | {"None", "NaT", r"\N"}
_NO_VALUE = pa.array(sorted(EMPTY))
_NULL = pa.scalar(None, pa.string())
_WHOLE = re.compile(r"(-?\d{1,18})(?:[.,]0{1,2})?", re.ASCII)
_EXPONENT = re.compile(r"-?\d\.(\d+)[eE]\+?(\d{1,2})", re.ASCII)
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


@dataclasses.dataclass(frozen=True)
class Rows:
    """Some rows of a table. Errors name the file, line and column, never a record."""

    file: File
    cells: pa.Table
    # Says where a row of the table, as it was before any `where`, is in the file.
    place: Callable[[int], str]
    day_comes_first: Callable[[str], bool | None]
    decimal_marks: Callable[[str], DecimalMarks]
    delimiter: str = ","
    positions: np.ndarray | None = None
    # The columns as the table's reader spells them, which is how errors do.
    spellings: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.cells)

    def __contains__(self, column: str) -> bool:
        return column_key(column) in self.cells.column_names

    def where(self, keep: np.ndarray) -> "Rows":
        kept = np.flatnonzero(keep)
        positions = kept if self.positions is None else self.positions[kept]
        cells = self.cells.take(kept)
        return dataclasses.replace(self, cells=cells, positions=positions)

    def without_blanks(self) -> "Rows":
        """Drops the rows of empty cells that spreadsheets leave."""
        blank = np.ones(len(self), bool)
        for column in self.cells.column_names:
            cells = self.stored(column)
            if cells.type in (pa.binary(), pa.string(), pa.large_string()):
                blank &= pc.binary_length(cells).fill_null(0).to_numpy() == 0
            else:
                blank &= _to_numpy(cells.is_null())
            if not blank.any():
                return self
        return self.where(~blank)

    def refuse(self, bad: np.ndarray, column: str, cause: str) -> None:
        """Stops at the first row that is `bad`."""
        if bad.any():
            place = self.place_of(int(bad.argmax()))
            column = self.spelled(column)
            raise DataError(f"{self.file}, {place}, column {column}: {cause}.")

    def spelled(self, column: str) -> str:
        key = column_key(column)
        return next((c for c in self.spellings if column_key(c) == key), column)

    def place_of(self, row: int) -> str:
        return self.place(row if self.positions is None else int(self.positions[row]))

    def refuse_repeats(self, keys: np.ndarray, column: str) -> None:
        repeated = np.ones(len(keys), bool)
        repeated[np.unique(keys, return_index=True)[1]] = False
        self.refuse(repeated, column, "the same value is on an earlier line")

    def stored(self, column: str) -> pa.Array:
        """Gives the cells in the file's own type, which for CSV is bytes."""
        cells = self.cells[column_key(column)]
        return cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()

    def text(self, column: str) -> pa.Array:
        """Gives the cells as they are written, and "" for nulls."""
        cells = self.stored(column)
        try:
            text = cells.cast(pa.string())
        except pa.ArrowException:
            if not pa.types.is_binary(cells.type):
                raise DataError(
                    f"{self.file}, column {column}: expected text, numbers or times."
                ) from None
            raise self.file.undecodable() from None
        return text.fill_null("") if text.null_count else text

    def trimmed(self, column: str) -> pa.Array:
        # A quote after a space does not open a field, so the parser leaves it in.
        return pc.utf8_trim(self.text(column), ' \t\r\n\xa0"')

    def refuse_mixed_marks(self, column: str, text: pa.Array) -> None:
        """Stops at 1.250 beside 36,6 and at 1,250 beside 36.6. `text` is by row."""
        if self.delimiter != ",":
            self.decimal_marks(column).check(
                self.file, text, lambda row: f"{self.place_of(row)}, column {column}"
            )

    def with_decimal_points(self, text: pa.Array) -> pa.Array:
        """Rewrites 36,6 as 36.6 in files whose delimiter allows a decimal comma."""
        if self.delimiter == ",":
            return text
        # Only semicolons prove a decimal comma; elsewhere 1,234 may be a thousand.
        decimals = r"\d+" if self.delimiter == ";" else r"\d{1,2}|\d{4,}"
        pattern = rf"^([+-]?\d*),((?:{decimals})(?:[eE][+-]?\d+)?)$"
        return pc.replace_substring_regex(text, pattern, r"\1.\2")

    def present(self, column: str, optional: bool) -> pa.Array:
        """Gives the trimmed cells, with nulls for all that stand for no value."""
        text = self.trimmed(column)
        missing = pc.is_in(text, _NO_VALUE)
        if not optional:
            self.refuse(_to_numpy(missing), column, "the cell is empty")
        return pc.if_else(missing, _NULL, text)

    def ids(self, column: str, *, optional: bool = False) -> np.ndarray:
        """Gives whole numbers; with `optional`, `NO_ID` for empty cells."""
        cells = self.stored(column)
        if optional and pa.types.is_binary(cells.type):
            cells = pc.if_else(pc.equal(cells, b""), None, cells)
        # A failed cast is slow, as it words an error for every cell: try a few first.
        with contextlib.suppress(pa.ArrowException):
            cells[:64].cast(pa.int64())
            if optional or not cells.null_count:
                return cells.cast(pa.int64()).fill_null(NO_ID).to_numpy()
        distinct = self.present(column, optional).dictionary_encode()
        whole = list(map(_whole_number, distinct.dictionary.to_pylist()))
        numbers = pa.array(whole, pa.int64()).take(distinct.indices)
        bad = pc.and_(numbers.is_null(), distinct.is_valid())
        self.refuse(_to_numpy(bad), column, "expected a whole number")
        return numbers.fill_null(NO_ID).to_numpy()

    def flags(self, column: str) -> np.ndarray:
        numbers = self.ids(column)
        self.refuse((numbers != 0) & (numbers != 1), column, "expected 0 or 1")
        return numbers == 1

    def numbers_or_nan(self, column: str) -> np.ndarray:
        """Gives floats, and NaN for every cell that is no finite number."""
        text = self.trimmed(column)
        self.refuse_mixed_marks(column, text)
        return self.as_numbers(text)

    def as_numbers(self, text: pa.Array) -> np.ndarray:
        text = self.with_decimal_points(text)
        text = pc.if_else(pc.match_substring_regex(text, _NUMBER), text, _NULL)
        numbers = _to_numpy(text.cast(pa.float64()))
        return np.where(np.isfinite(numbers), numbers, np.nan)

    def numbers(self, column: str, *, optional: bool = False) -> np.ndarray:
        """Gives floats; with `optional`, NaN for empty cells."""
        numbers = self.numbers_or_nan(column)
        if np.isnan(numbers).any():
            text = self.present(column, optional)
            bad = _to_numpy(text.is_valid()) & np.isnan(numbers)
            cause = "expected a plain number, such as 1234.5"
            cell = text[int(bad.argmax())].as_py() or ""
            if re.match(grouped(","), cell):
                cause = f"{two_readings(cell)}; {cause}"
            self.refuse(bad, column, cause)
        return numbers

    def times(self, column: str, *, optional: bool = False) -> np.ndarray:
        """Gives `datetime64[s]`; with `optional`, NaT for empty cells."""
        with contextlib.suppress(pa.ArrowInvalid):
            text = self.text(column)
            text[:64].cast(pa.timestamp("s"))
            return _to_numpy(text.cast(pa.timestamp("s")))
        text = self.present(column, optional)
        distinct = text.fill_null("").dictionary_encode()
        dates, index = Dates.split(distinct.dictionary), distinct.indices.to_numpy()
        moments = self.moments_of(dates, index, column)
        self.refuse(
            np.isnat(moments) & _to_numpy(text.is_valid()),
            column,
            "the date is unreadable. Expected YYYY-MM-DD HH:MM:SS, with no time zone "
            "or in UTC",
        )
        return moments

    def moments_of(self, dates: Dates, index: np.ndarray, column: str) -> np.ndarray:
        """Gives each row's moment, or NaT. `index` says which of `dates` a row has."""
        self.refuse(
            dates.short_year[index],
            column,
            "the year has lost its century. Export again with four-digit years",
        )
        day_first = bool(dates.needs_order.any()) and self.day_comes_first(column)
        self.refuse(
            dates.needs_order[index] & (day_first is None),
            column,
            "the date is ambiguous: it may be day/month or month/day, and no other "
            "shows whether the day or the month comes first. Export them as YYYY-MM-DD",
        )
        return dates.seconds(bool(day_first))[index]

    def clock_parts(self, column: str) -> int:
        """Gives 2 if some cell has seconds, 1 if some has a time of day, or else 0."""
        text = self.text(column)
        for parts, pattern in ((2, r"\d:\d\d:\d\d"), (1, r"\d:\d\d")):
            for some in (text[:1], text):
                if pc.any(pc.match_substring_regex(some, pattern)).as_py():
                    return parts
        return 0


def _to_numpy(array: pa.Array) -> np.ndarray:
    return array.to_numpy(zero_copy_only=False)


def _whole_number(text: str) -> int | None:
    if match := _WHOLE.fullmatch(text):
        return int(match[1])
    # An exponent is safe only if no digit was rounded away: 1.23E+02, not 1.23E+05.
    if (match := _EXPONENT.fullmatch(text)) and int(match[2]) <= len(match[1]):
        number = float(text)
        return int(number) if number.is_integer() and abs(number) < 2**53 else None
    return None
