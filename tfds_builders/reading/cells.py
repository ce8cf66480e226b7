"""Parses the ids, values and times in a user's own table, however they are written."""

import contextlib
import dataclasses
import re
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tfds_builders.reading.dates import Dates
from tfds_builders.reading.decimal_marks import grouped, two_readings
from tfds_builders.reading.rows import EMPTY, Rows

DAY_SECONDS = 86_400
LARGEST = float(np.finfo("float32").max)
_ROUNDED_ID = re.compile(r"-?\d[.,](\d+)[eE]\+(\d{1,3})")
_WHOLE_ID = re.compile(r"(-?\d+)[.,]0")
# Text that is surely a number, but cannot be read as one with certainty.
_UNCLEAR_NUMBER = (
    r"(?i)^[+-]?(inf(inity)?|\d{1,3}([,.'’ ]\d{3})+([.,]\d+)?|[\d.]+e\+?\d+)$"
)
_SECONDS = r"(?P<s>[0-5]?\d(?:\.\d+)?)"
_DURATIONS = (
    r"(?i)^(?=.)(?:(?P<d>-?\d+) days?,? ?)?"
    rf"(?:(?P<sign>[+-])?(?P<h>\d+):(?P<m>[0-5]\d)(?::{_SECONDS})?"
    r" ?(?P<half>[AP]M)?)?$",
    rf"^P(?=.*\d)(?:(?P<d>-?\d+)D)?(?:T(?:(?P<h>\d+)H)?(?:(?P<m>\d+)M)?(?:{_SECONDS}S)?)?$",
)
_ZONE = (
    r"^(?P<local>[^:]*:\d\d(?::\d\d)?)(?P<fraction>\.\d+)? ?"
    r"(?P<zone>Z|UTC|GMT|(?P<sign>[+-])(?P<h>\d\d):?(?P<m>\d\d)?)?$"
)
_NO_TIME = (
    "the time is neither hours nor a duration like 26:30:00 nor a timestamp like "
    "2024-01-31 13:00, or is not written as the times before it are"
)


class Times(NamedTuple):
    """Plain numbers as they are and the other forms in seconds; NaN for no time."""

    values: np.ndarray
    form: Literal["numbers", "durations", "timestamps"]
    # Marks the timestamps that are only a date. Their value is its first second.
    is_date: np.ndarray | np.bool_ = np.False_
    # Whether they are written like 23:30, which may also be a time of day.
    like_a_clock: bool = False
    has_zone: bool = False

    def at(self, rows: np.ndarray) -> "Times":
        is_date = np.broadcast_to(self.is_date, self.values.shape)
        return self._replace(values=self.values[rows], is_date=is_date[rows])


def stay_name(cell: Any) -> str:
    """Gives an id as text, which is how the events and the labels are matched."""
    name = str(cell).strip()
    # A column that once held a gap has whole numbers written as 123.0.
    return whole[1] if (whole := _WHOLE_ID.fullmatch(name)) else name


def names(rows: Rows, column: str) -> tuple[np.ndarray, list[str]]:
    """Gives each row's place among the distinct cells, and those as trimmed text."""
    distinct = rows.trimmed(column).dictionary_encode()
    return distinct.indices.to_numpy(), distinct.dictionary.to_pylist()


def ids(rows: Rows, column: str, needed: Any = True) -> tuple[np.ndarray, list[str]]:
    """Like `names`, with "" for no id. The rows that are `needed` must have one."""
    cells = rows.stored(column)
    if pa.types.is_floating(cells.type):
        numbers = _numpy(cells)
        index, distinct = pd.factorize(numbers, use_na_sentinel=False)
        is_rounded = np.abs(np.spacing(distinct)) > 1
        text = [repr(number) for number in distinct.tolist()]
    else:
        index, text = names(rows, column)
        found = map(_ROUNDED_ID.fullmatch, text)
        is_rounded = np.array([bool(m and int(m[2]) > len(m[1])) for m in found], bool)
    rows.refuse(
        is_rounded[index] & needed,
        column,
        "the id has been rounded, so several stays may share it. Read and save the "
        "ids as text",
    )
    text = ["" if cell in EMPTY else stay_name(cell) for cell in text]
    if "" in text:
        is_empty = np.array([not cell for cell in text])[index]
        problem = "the id is empty, or a word for none such as NULL"
        rows.refuse(is_empty & needed, column, problem)
    return index, text


def values(rows: Rows, column: str) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Gives each row's number, its place among the column's words, and those words.

    A row has NaN for no number and -1 for no word. True and false are 1 and 0.
    """
    is_time = pa.types.is_temporal(rows.stored(column).type)
    rows.refuse(np.full(len(rows), is_time), column, "expected a number, not a time")
    problem = "the value is not a finite number, such as 1234.5"
    if (found := _plain_numbers(rows, column)) is not None:
        rows.refuse(np.abs(found) > LARGEST, column, problem)
        return found, np.full(len(rows), -1), []

    index, text, found = _distinct_numbers(rows, column)
    truth = _numpy(pc.index_in(pc.ascii_lower(text), pa.array(["false", "true"])))
    found = np.where(np.isnan(found), truth, found)
    is_word = np.isnan(found) & _numpy(text.is_valid())
    is_unclear = is_word & _matches(text, _UNCLEAR_NUMBER)
    is_wrong = (is_unclear | (np.abs(found) > LARGEST))[index]
    if is_wrong.any():
        cell = text[int(index[is_wrong.argmax()])].as_py()
        is_grouped = re.match(grouped(","), cell)
        rows.refuse(is_wrong, column, two_readings(cell) if is_grouped else problem)
    place = np.where(is_word, is_word.cumsum() - 1, -1)
    return found[index], place[index], text.filter(pa.array(is_word)).to_pylist()


def as_series(rows: Rows, column: str) -> pd.Series:
    """Gives a column of text as numbers if it holds nothing else, or else as text."""
    cells = rows.stored(column)
    if cells.type not in (pa.binary(), pa.string(), pa.large_string()):
        return cells.to_pandas(date_as_object=False)
    index, text, found = _distinct_numbers(rows, column)
    if (np.isnan(found) & _numpy(text.is_valid())).any():
        return rows.trimmed(column).to_pandas()
    return pd.Series(found[index])


def times(rows: Rows, column: str, needed: Any = True) -> tuple[Times, np.ndarray]:
    """Gives the times, and marks the unreadable. Those `needed` must be readable."""
    found, is_unreadable = _typed_times(rows, column), np.zeros(len(rows), bool)
    if found is None:
        index, text, numbers = _distinct_numbers(rows, column)
        is_given = _numpy(text.is_valid())[index]
        # The first time that is needed shows the form of all.
        first = int(index[(is_given & needed).argmax()]) if len(index) else 0
        if not (is_given & needed).any() or np.isfinite(numbers[first]):
            found = Times(numbers[index], "numbers")
        elif re.match(r"\d+[-/. ]\w+[-/. ]\d", text[first].as_py()) and not re.match(
            r"\d+ days? ", text[first].as_py()
        ):
            found = _timestamps(rows, column, index, text)
        else:
            like_a_clock = not _matches(text, "d|^P").any()
            seconds = _duration_seconds(text)[index]
            found = Times(seconds, "durations", like_a_clock=like_a_clock)
        is_unreadable = is_given & np.isnan(found.values)
    is_unreadable |= np.isinf(found.values)
    rows.refuse(is_unreadable & needed, column, _NO_TIME)
    return found, is_unreadable


def _numpy(array: pa.Array) -> np.ndarray:
    return array.to_numpy(zero_copy_only=False)


def _matches(text: pa.Array, pattern: str) -> np.ndarray:
    return _numpy(pc.match_substring_regex(text, pattern).fill_null(False))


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
        return _numpy(cells.cast(pa.float64(), safe=False))
    numbers = _cast(rows, column, pa.float64()) if rows.delimiter == "," else None
    return None if numbers is None else _numpy(numbers)


def _distinct_numbers(
    rows: Rows, column: str
) -> tuple[np.ndarray, pa.Array, np.ndarray]:
    """Gives each row's place among the distinct cells, those, and their numbers."""
    text = pc.replace_substring(rows.present(column, optional=True), "−", "-")
    distinct = text.dictionary_encode(null_encoding="encode")
    if rows.delimiter == "," and _matches(distinct.dictionary, r"^[+-]?\d*,\d+$").any():
        # A quoted 36,6 is as clear as it is between tabs, and 1,250 as unclear.
        rows = dataclasses.replace(rows, delimiter="\t")
    rows.refuse_mixed_marks(column, text)
    numbers = rows.as_numbers(distinct.dictionary)
    return distinct.indices.to_numpy(), distinct.dictionary, numbers


def _typed_times(rows: Rows, column: str) -> Times | None:
    """Gives the times that need no parsing, or that Arrow's quick parser takes."""
    cells = rows.stored(column)
    if pa.types.is_time(cells.type):
        # fastparquet stores durations in this type too.
        clock = cells.cast(pa.time64("us"), safe=False).cast(pa.int64())
        return Times(_numpy(clock) / 1e6, "durations", like_a_clock=True)
    if pa.types.is_duration(cells.type):
        return Times(_seconds(cells, pa.duration("us")), "durations")
    if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
        is_date = np.bool_(pa.types.is_date(cells.type))
        has_zone = not is_date and cells.type.tz is not None
        seconds = _seconds(cells, pa.timestamp("us"))
        return Times(seconds, "timestamps", is_date, has_zone=has_zone)
    if (numbers := _plain_numbers(rows, column)) is not None:
        return Times(numbers, "numbers")
    for zone in (None, "UTC"):
        if (moments := _cast(rows, column, pa.timestamp("us", zone))) is not None:
            is_date = _numpy(pc.binary_length(rows.text(column))) == len("2024-01-31")
            seconds = _seconds(moments, moments.type)
            return Times(seconds, "timestamps", is_date, has_zone=bool(zone))
    return None


def _seconds(cells: pa.Array, microseconds: pa.DataType) -> np.ndarray:
    # Nanoseconds would not fit a float exactly.
    return _numpy(cells.cast(microseconds, safe=False).cast(pa.int64())) / 1e6


def _number_in(parts: pd.DataFrame, name: str) -> np.ndarray:
    return np.nan_to_num(parts[name].astype(float).to_numpy())


def _timestamps(rows: Rows, column: str, index: np.ndarray, text: pa.Array) -> Times:
    cells = pd.Series(text.fill_null("").to_pylist(), dtype=object)
    parts = cells.str.extract(_ZONE)
    dates = Dates.split(pa.array(parts["local"].combine_first(cells), pa.string()))
    offset = 3600 * _number_in(parts, "h") + 60 * _number_in(parts, "m")
    has_zone = parts["zone"].notna().to_numpy()
    rows.refuse(
        (dates.matched & ~has_zone & offset.any())[index],
        column,
        "the time has no zone while others have one, so it may be local or UTC",
    )
    since = rows.moments_of(dates, index, column) - np.datetime64(0, "s")
    rest = (
        _number_in(parts, "fraction") + np.where(parts["sign"] == "-", 1, -1) * offset
    )
    seconds = since / np.timedelta64(1, "s") + rest[index]
    is_date = ~dates.has_clock[index]
    return Times(seconds, "timestamps", is_date, has_zone=bool(has_zone.any()))


def _duration_seconds(text: pa.Array) -> np.ndarray:
    # `pd.to_timedelta` lacks a spreadsheet's 26:30, and takes 5 for nanoseconds.
    cells = pd.Series(text.fill_null("").to_pylist(), dtype=object)
    seconds = np.full(len(cells), np.nan)
    for pattern in _DURATIONS:
        parts = cells.str.extract(pattern)
        d, h, m, s = (_number_in(parts, unit) for unit in "dhms")
        sign = np.where(parts["sign"] == "-", -1, 1) if "sign" in parts else 1
        if "half" in parts:
            is_afternoon = parts["half"].isin(["PM", "pm", "Pm"])
            h = np.where(parts["half"].notna(), h % 12 + 12 * is_afternoon, h)
        found = DAY_SECONDS * d + sign * (3600 * h + 60 * m + s)
        seconds = np.where(parts.notna().any(axis=1), found, seconds)
    return seconds
