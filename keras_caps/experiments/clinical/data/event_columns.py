"""What the cells of an event table mean, in whatever type or text they come."""

import collections
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from pandas.api import types

# Stops at the first of the marked rows, if there is one, with the problem given.
Refuse = Callable[[np.ndarray, str], None]
TimeForm = Literal["hours", "durations", "timestamps"]

# How pandas, spreadsheets and databases write an empty cell.
_EMPTY = (
    "", "NA", "N/A", "n/a", "NaN", "nan", "-NaN", "-nan", "NULL", "null", "<NA>", "#NA",
    "#N/A", "None", "NaT", r"\N",
)  # fmt: skip
_ROUNDED_ID = re.compile(r"-?\d[.,](\d+)[eE]\+(\d{1,3})")
_WHOLE_ID = re.compile(r"(-?\d+)\.0")
# A number in some other form, or a bound such as <0.1, which is no category.
_LIKE_A_NUMBER = re.compile(
    r"[<>≤≥=~ ]*[-+−]?(inf(inity)?|nan|[.,]?\d[\d.,'’\s]*(e[-+]?\d+)?%?)|true|false",
    re.IGNORECASE,
)
_SECONDS = r"(?P<s>[0-5]?\d(?:\.\d+)?)"
_DURATIONS = (
    r"^(?=.)(?:(?P<d>-?\d+) days?,? ?)?"
    rf"(?:(?P<sign>[+-])?(?P<h>\d+):(?P<m>[0-5]\d)(?::{_SECONDS})?)?$",
    rf"^P(?=.*\d)(?:(?P<d>-?\d+)D)?(?:T(?:(?P<h>\d+)H)?(?:(?P<m>\d+)M)?(?:{_SECONDS}S)?)?$",
)
_OFFSET = r":\d\d(?:\.\d+)? ?(Z|[+-]\d\d(?::?\d\d)?)$"
_NO_TIME = (
    "the time is neither hours nor a duration like 26:30:00 nor a timestamp like "
    "2024-01-31 13:00, or is not written as the times before it are"
)


class Times(NamedTuple):
    """Hours, or for the other forms seconds, with NaN where there is no time."""

    values: np.ndarray
    form: TimeForm
    # Whether they are written like 23:30, which may also be a time of day.
    like_a_clock: bool = False
    has_zone: bool = False


def is_empty(cell: Any) -> bool:
    return str(cell).strip() in _EMPTY


def is_category(text: str) -> bool:
    return not is_empty(text) and not _LIKE_A_NUMBER.fullmatch(text)


def spelled_alike(names: Iterable[str]) -> list[str]:
    """Those that differ from another only in case, spacing or the like."""
    spellings = collections.defaultdict(list)
    for name in names:
        key = unicodedata.normalize("NFKC", name).casefold().rstrip(".\0")
        spellings[" ".join(key.split())].append(name)
    return [name for same in spellings.values() if same[1:] for name in same]


def stay_name(stay: Any) -> str:
    """An id as text, which is how the events and the labels are matched."""
    name = str(stay).strip()
    # A column that once held a gap has whole numbers written as 123.0.
    return whole[1] if (whole := _WHOLE_ID.fullmatch(name)) else name


def is_rounded(stay: Any) -> bool:
    """Whether an id has lost digits, so that several stays may have become one."""
    if isinstance(stay, float | np.floating):
        return abs(float(np.spacing(stay))) > 1
    match = _ROUNDED_ID.fullmatch(str(stay).strip())
    return match is not None and int(match[2]) > len(match[1])


def read_values(column: pd.Series, refuse: Refuse) -> tuple[np.ndarray, pd.Series]:
    """Floats, with NaN for an empty cell and 1 for a category; and those, by row."""
    column, categories = _plain(column), pd.Series(dtype=object)
    if types.is_numeric_dtype(column) and not types.is_complex_dtype(column):
        values = column.to_numpy(float, na_value=np.nan)
        present = ~np.isnan(values)
    else:
        text, spread = _distinct_text(column)
        present = spread(text.notna(), False)
        numbers = _numbers(text.str.lower().replace({"true": "1", "false": "0"}))
        values = spread(numbers, np.nan)
        if column.dtype.kind not in "mMc":
            words = text.to_numpy(object, na_value="")
            rows = np.flatnonzero(spread(list(map(is_category, words)), False))
            cells = spread(range(len(words)), -1)[rows]
            categories, values[rows] = pd.Series(words[cells], rows, object), 1
        unclear = text.str.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", na=False)
        if unclear.any():
            cell = text[unclear].iloc[0]
            readings = f"{cell.replace(',', '')} or {float(cell.replace(',', '.'))}"
            refuse(spread(unclear, False), f"{cell} may be {readings}")
    refuse(
        present & ~(np.abs(values) <= np.finfo("float32").max),
        "the value is not a finite number, such as 1234.5, and not a category",
    )
    return values, categories


def read_times(column: pd.Series, refuse: Refuse) -> Times:
    column = _plain(column)
    if types.is_datetime64_any_dtype(column):
        has_zone = column.dt.tz is not None
        return Times(_seconds_since_1970(column), "timestamps", has_zone=has_zone)
    if column.dtype.kind == "m":
        microseconds = column.astype("timedelta64[us]").to_numpy()
        return Times(microseconds / np.timedelta64(1, "s"), "durations")
    if column.dtype.kind in "iuf":
        hours = column.to_numpy(float, na_value=np.nan)
        refuse(np.isinf(hours), _NO_TIME)
        return Times(hours, "hours")

    text, spread = _distinct_text(column)
    first = text.dropna().iloc[:1]
    if np.isfinite(_numbers(first)).all():
        times = Times(_numbers(text), "hours")
    # Only year-first timestamps, since 01/02/2024 can be read in two ways.
    elif first.str.match(r"\d{4}-\d\d-").all():
        text = text.str.replace(r" UTC$", "Z", regex=True)
        offset = text.str.extract(_OFFSET)[0]
        if offset.str.contains("[1-9]", na=False).any():
            refuse(
                spread(text.notna() & offset.isna(), False),
                "the time has no zone while others have one, so it may be local or UTC",
            )
        dated = text.where(text.str.match(r"\d{4}-\d\d?-", na=False))
        moments = pd.to_datetime(dated, format="ISO8601", errors="coerce", utc=True)
        has_zone = bool(offset.notna().any())
        times = Times(_seconds_since_1970(moments), "timestamps", has_zone=has_zone)
    else:
        like_a_clock = not text.str.contains("[dP]", na=False).any()
        times = Times(_duration_seconds(text), "durations", like_a_clock)
    refuse(spread(text.notna() & ~np.isfinite(times.values), False), _NO_TIME)
    return times._replace(values=spread(times.values, np.nan))


def _plain(column: pd.Series) -> pd.Series:
    """The column in its cells' own type, where it holds categories or objects."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = pd.Series(np.asarray(column))
    return column.infer_objects() if column.dtype == object else column


def _distinct_text(column: pd.Series) -> tuple[pd.Series, Callable[..., np.ndarray]]:
    """Each distinct cell as text, and what spreads a result for each over the rows."""
    codes, cells = pd.factorize(column)
    text = pd.Series([str(cell).strip() for cell in cells], dtype="string")

    def spread(results: Any, of_missing: Any) -> np.ndarray:
        return np.append(np.asarray(results, type(of_missing)), of_missing)[codes]

    return text.mask(text.isin(_EMPTY)), spread


def _numbers(text: pd.Series) -> np.ndarray:
    return pd.to_numeric(text.to_numpy(object, na_value=""), errors="coerce") * 1.0


def _seconds_since_1970(moments: pd.Series) -> np.ndarray:
    if moments.dt.tz is not None:
        moments = moments.dt.tz_convert("UTC").dt.tz_localize(None)
    # Nanoseconds would not fit a float exactly.
    since = moments.astype("datetime64[us]").to_numpy() - np.datetime64(0, "us")
    return since / np.timedelta64(1, "s")


def _duration_seconds(text: pd.Series) -> np.ndarray:
    # `pd.to_timedelta` lacks a spreadsheet's 26:30, and takes 5 for nanoseconds.
    seconds = np.full(len(text), np.nan)
    for pattern in _DURATIONS:
        parts = text.str.extract(pattern)
        d, h, m, s = (np.nan_to_num(_numbers(parts[unit])) for unit in "dhms")
        sign = np.where(parts["sign"].isin(["-"]), -1, 1) if "sign" in parts else 1
        found = 86400 * d + sign * (3600 * h + 60 * m + s)
        seconds = np.where(parts.notna().any(axis=1), found, seconds)
    return seconds
