"""Reads long and wide tables of events once, into a log of numbered events."""

import functools
import os
import pickle
import re
import tempfile
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias

import numpy as np
import pandas as pd

from keras_caps.experiments.clinical.data.rules import Rules
from keras_caps.experiments.runs.errors import InputError, listed

# Importing `tfds_builders` takes seconds, so it waits until a table is read.
if TYPE_CHECKING:
    from tfds_builders.reading.cells import Times
    from tfds_builders.reading.own_table import OwnTable
    from tfds_builders.reading.rows import Rows

FrameOrPath: TypeAlias = pd.DataFrame | str | os.PathLike[str]
Tables: TypeAlias = FrameOrPath | Sequence[FrameOrPath]
DAY_SECONDS = 86_400
# Beyond this, the log moves to a temporary file that only its owner can read.
_BYTES_IN_MEMORY = 128 << 20
LIKE_AN_ID = re.compile(r"(.*[\W_]|patient|subject|stay|hadm|record)id|mrn", re.I)
# Names that suggest a long table whose columns have not been named, or more times.
_NOT_LIKE_A_VARIABLE = re.compile(
    r"(item|code|label|name|parameter|test|measurement|result|value|variable)"
    r"[\W_]?(id|name|num|code)?|(.*[\W_]|chart|store|in|out)?(time|date)(stamp)?",
    re.I,
)
_LIKE_A_DATE = re.compile(r"(.*[\W_])?(date|day|datum)([\W_].*)?|.*date", re.I)


class Code(NamedTuple):
    """What a row says, but for its number."""

    variable: str
    unit: str = ""
    # None beside a plain number, and "" in a row without a value.
    text: str | None = None

    def composed(self) -> "Code":
        """With each accent joined to its letter, which a Mac may have kept apart."""
        joined = functools.partial(unicodedata.normalize, "NFC")
        return Code(
            joined(self.variable), joined(self.unit), self.text and joined(self.text)
        )


class Part(NamedTuple):
    """Some parsed rows. `stay` and `code` are places in `ids` and `codes`."""

    stay: np.ndarray
    ids: Sequence[str]
    times: "Times"
    code: np.ndarray
    codes: Sequence[Code]
    value: np.ndarray
    place: Callable[[int], str]


class Events(NamedTuple):
    """Some events, with their stays and codes numbered by the log."""

    stay: np.ndarray
    time: np.ndarray  # In seconds; NaN for a static value.
    is_date: np.ndarray
    code: np.ndarray
    value: np.ndarray

    def where(self, keep: np.ndarray) -> "Events":
        if keep.all():
            return self
        rows = np.flatnonzero(keep)
        return Events(*(column.take(rows) for column in self))


def is_path(table: Any) -> bool:
    return isinstance(table, str | os.PathLike)


def each_table(tables: Any) -> list[Any]:
    return list(tables) if isinstance(tables, list | tuple) else [tables]


def name_of(events: Any, labels: Any) -> str:
    """What a report calls the data: the files' names, without their folders."""
    paths = filter(is_path, [*each_table(events), labels])
    return " and ".join(Path(path).absolute().name for path in paths) or "your data"


class EventLog:
    """The events of some stays, which need not fit in memory. Iterate it in parts.

    Args:
        rules: How the tables are read.
        ids: The stays that are wanted, which are numbered in this order. Without it,
            all stays are, as they first appear.

    Attributes:
        unwanted: The ids of the other stays.
        form: That of the times, if any event has one.
        has_clock: Whether some timestamp has a time of day.
        timed_elsewhere: Variables with timed rows that the reader passed over.
        notes: What was inferred, in sentences.
    """

    def __init__(self, rules: Rules, ids: Iterable[str] | None = None) -> None:
        self.rules, self._is_closed = rules, ids is not None
        self._stays = {name: i for i, name in enumerate([] if ids is None else ids)}
        self._codes: dict[Code, int] = {}
        self._sources: list[Callable[[], Iterable[Part]]] = []
        self._store = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        self._parts = 0
        self.unwanted: set[str] = set()
        self.form: str | None = None
        self.like_a_clock, self.has_zone, self.has_clock = True, False, False
        self.timed_elsewhere: set[str] = set()
        self.notes: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._store.close()

    def __iter__(self) -> Iterator[Events]:
        self._store.seek(0)
        return (pickle.load(self._store) for _ in range(self._parts))

    @property
    def ids(self) -> np.ndarray:
        return np.array(list(self._stays), object)

    @property
    def codes(self) -> list[Code]:
        return list(self._codes)

    def add(self, parts: Callable[[], Iterable[Part]]) -> None:
        self._sources.append(parts)
        self._store.seek(0, os.SEEK_END)
        for part in parts():
            events = self._numbered(part)
            pickle.dump(events.where(events.stay >= 0), self._store, protocol=5)
            self._parts += 1

    def place_of(self, marks: Callable[[Events], np.ndarray]) -> str:
        """Where the first marked event is. It reads the tables again, for an error."""
        for part in (part for parts in self._sources for part in parts()):
            events = self._numbered(part)
            if (marked := (events.stay >= 0) & marks(events)).any():
                return part.place(int(marked.argmax()))
        return "The events"

    def _numbered(self, part: Part) -> Events:
        stays = self._stays
        if self._is_closed:
            numbers = np.array([stays.get(name, -1) for name in part.ids], "int32")
            others = pd.unique(part.stay[numbers[part.stay] < 0])
            self.unwanted.update(part.ids[other] for other in others)
        else:
            numbers = np.full(len(part.ids), -1, "int32")
            for used in pd.unique(part.stay):
                numbers[used] = stays.setdefault(part.ids[used], len(stays))
        named = part.codes if self.rules.is_earlier else map(Code.composed, part.codes)
        codes = [self._codes.setdefault(code, len(self._codes)) for code in named]

        times, is_timed = part.times, ~np.isnan(part.times.values)
        is_date = is_timed & times.is_date & (not self.rules.is_earlier)
        if is_timed.any():
            if times.form != (self.form or times.form):
                raise InputError(
                    f"{part.place(int(is_timed.argmax()))}: the times change from "
                    f"{self.form} to {times.form}. Write them all in one form."
                )
            if self.form and times.has_zone != self.has_zone:
                raise InputError(
                    f"{part.place(int(is_timed.argmax()))}: some times have a zone and "
                    "others have none, so those may be local or UTC. Write all alike."
                )
            self.form, self.has_zone = times.form, times.has_zone
            self.like_a_clock &= times.like_a_clock
            self.has_clock |= bool((is_timed & ~is_date).any())
        return Events(
            numbers[part.stay],
            self.seconds(times, is_date),
            is_date,
            np.array(codes, "int32")[part.code],
            part.value,
        )

    def seconds(self, times: "Times", is_date: Any) -> np.ndarray:
        """What is only dated counts at the day's last second: it may be that late."""
        if times.form == "numbers":
            return times.values * self.rules.unit_seconds
        return times.values + (DAY_SECONDS - 1) * is_date


def read_tables(log: EventLog, tables: Any, outcomes: Sequence[str] = ()) -> None:
    """Adds the events of one table or of several to `log`."""
    from tfds_builders.reading.own_table import OwnTable

    rules, used = log.rules, set()
    roles = "id", "time", "date", "variable", "value", "unit"
    expected = [
        n for r in ("id", "time", "variable", "value") for n in rules.names_for(r)
    ]
    if not (sources := each_table(tables)):
        raise InputError("The list of the events' tables is empty.")
    for source in sources:
        table = OwnTable(source, "The events", expected, rules.encoding)
        found = {role: table.find(*rules.names_for(role)) for role in roles}
        if rules.names_for("unit") == ["unit"]:
            found["unit"] = table.find("unit", "units", "uom", "valueuom")
        if rules.is_earlier and found["time"]:
            found["date"] = found["unit"] = None
        if not found["time"]:
            found["time"], found["date"] = found["date"], None
        used |= {role for role, name in rules.columns.items() if table.find(name)}
        is_long = bool(found["variable"] or found["value"])
        for role in ("id", "time", "variable", "value")[: 4 if is_long else 2]:
            if not found[role]:
                raise no_such_column(table, role, rules)
        columns = {role: name for role, name in found.items() if name}
        if is_long:
            parse = functools.partial(_long_part, columns=columns)
            read = list(columns.values())
            if "unit" in columns:
                log.notes.append(f"The units are in the column {columns['unit']!r}.")
        else:
            columns.pop("unit", None)
            variables = _wide_variables(table, columns, rules, outcomes)
            parse = functools.partial(wide_part, columns=columns, variables=variables)
            read = [*columns.values(), *variables]
            log.notes.append(
                f"{table} is read as a wide table of {listed(list(variables), 50)}."
            )
        log.add(functools.partial(table.map, read, parse))
        dates = [n for n in table.names if n not in read and _LIKE_A_DATE.fullmatch(n)]
        if dates and log.form == "durations" and log.like_a_clock:
            _refuse_times_of_day(log, table, dates[0])
    for role in roles:
        if rules.columns.get(role) and role not in used:
            raise no_such_column(table, role, rules)


def no_such_column(table: "OwnTable", role: str, rules: Rules) -> InputError:
    name = next(iter(rules.names_for(role)), role)
    return InputError(
        f"{table}: there is no column {name!r}, only {listed(table.names)}. Name the "
        f"one that holds the {role} in `columns` (--columns {role}=NAME)."
    )


def _refuse_times_of_day(log: EventLog, table: "OwnTable", date: str) -> None:
    is_settled = log.rules.is_earlier or not log.rules.names_for("date")
    if not is_settled and not any((part.time >= DAY_SECONDS).any() for part in log):
        raise InputError(
            f"{table}: the times may be times of day, whose dates are in the column "
            f"{date!r}. Say so in `columns` (--columns date={date}), or that they "
            "count from the start of the stay (--columns date=)."
        )


def _wide_variables(
    table: "OwnTable",
    columns: dict[str, str],
    rules: Rules,
    outcomes: Sequence[str],
) -> dict[str, str]:
    """Maps the columns that hold variables to the names of those."""
    others = [name for name in table.names if name not in columns.values()]
    named = rules.source.get("inputs", rules.source.get("variables", rules.variables))
    if isinstance(named, Sequence):
        found = {table.find(name): name for name in named}
        variables = {column: found[column] for column in others if column in found}
    else:
        patient = table.find(*rules.names_for("patient"))
        variables = {name: name for name in others if name != patient}
        # An outcome that was joined to the table would give the answer away.
        of_outcomes = {table.find(name) for name in outcomes}
        if doubtful := [
            name
            for name in variables
            if name in of_outcomes
            or LIKE_AN_ID.fullmatch(name)
            or _NOT_LIKE_A_VARIABLE.fullmatch(name)
        ]:
            raise InputError(
                f"{table}: with no columns variable and value, this is a wide table, "
                f"but {listed(doubtful)} may be no measurement. List the columns to "
                "read in `variables` (--variables NAME ...). If it is a long table, "
                "name its `columns` (--columns variable=NAME value=NAME)."
            )
    if not variables:
        raise no_such_column(table, "variable", rules)
    return variables


def _times(rows: "Rows", columns: dict[str, str], needed: Any) -> tuple["Times", Any]:
    """The rows' times, joined to their dates, and which of them are unreadable."""
    from tfds_builders.reading import cells

    if "time" not in columns:
        return cells.Times(np.full(len(rows), np.nan), "numbers"), np.False_
    times, is_unreadable = cells.times(rows, columns["time"], needed)
    if "date" not in columns or times.form == "timestamps":
        return times, is_unreadable
    dates, has_no_date = cells.times(rows, columns["date"], needed)
    is_timed, is_dated = ~np.isnan(times.values), ~np.isnan(dates.values)
    if not is_dated.any():
        return times, is_unreadable
    is_clock = (times.form == "durations") & (times.values >= 0)
    is_clock &= times.values < DAY_SECONDS
    is_day = (dates.form == "timestamps") & (dates.values % DAY_SECONDS == 0)
    is_wrong = (is_timed & ~(is_clock & is_day)) | (is_dated & ~is_day)
    rows.refuse(
        is_wrong & needed,
        columns["time"],
        f"the column {columns['date']!r} and this one are not a date and a time of day "
        "like 13:00. To read the times alone, say so in `columns` (--columns date=)",
    )
    joined = dates.values + np.nan_to_num(times.values)
    is_unreadable = is_unreadable | has_no_date | is_wrong
    return cells.Times(joined, "timestamps", ~is_timed), is_unreadable


def _place(rows: "Rows", kept: np.ndarray) -> Callable[[int], str]:
    return lambda event: f"{rows.file}, {rows.place_of(int(kept[event]))}"


def coded(*columns: tuple[np.ndarray, Sequence[Any]]) -> tuple[np.ndarray, list[Code]]:
    """Numbers the distinct rows of a variable, a unit and a text column.

    Each column is each row's place among the distinct cells, and those cells.
    """
    sizes = [max(len(cells), 1) for _, cells in columns]
    keys = np.ravel_multi_index([index for index, _ in columns], sizes)
    code, distinct = pd.factorize(keys)
    fields = (
        [cells[place] for place in places.tolist()]
        for (_, cells), places in zip(
            columns, np.unravel_index(distinct, sizes), strict=True
        )
    )
    return code, list(map(Code, *fields))


def _long_part(rows: "Rows", columns: dict[str, str]) -> Part:
    from tfds_builders.reading import cells
    from tfds_builders.reading.rows import EMPTY

    value, word, words = cells.values(rows, columns["value"])
    has_value = ~np.isnan(value) | (word >= 0)
    stay, ids = cells.ids(rows, columns["id"], has_value)
    # "NA" may be sodium, so only a blank names no variable.
    variable, variables = cells.names(rows, columns["variable"])
    is_named = np.array([bool(name) for name in variables], bool)[variable]
    rows.refuse(has_value & ~is_named, columns["variable"], "the variable is empty")
    times, is_unreadable = _times(rows, columns, has_value)
    unit, units = np.zeros(len(rows), int), [""]
    if "unit" in columns:
        unit, units = cells.names(rows, columns["unit"])
        units = ["" if name in EMPTY else name for name in units]

    has_id = np.array([bool(name) for name in ids], bool)[stay]
    kept = np.flatnonzero(has_id & is_named & ~is_unreadable)
    text = np.where(word >= 0, word + 2, ~has_value)
    code, codes = coded(
        (variable[kept], variables),
        (unit[kept], units),
        (text[kept], [None, "", *words]),
    )
    times = times.at(kept)
    return Part(stay[kept], ids, times, code, codes, value[kept], _place(rows, kept))


def wide_part(rows: "Rows", columns: dict[str, str], variables: dict[str, str]) -> Part:
    """An event for each cell of `variables` that is not empty."""
    from tfds_builders.reading import cells

    codes: list[Code] = []
    found = []
    for column, variable in variables.items():
        value, word, words = cells.values(rows, column)
        filled = np.flatnonzero(~np.isnan(value) | (word >= 0))
        found.append((filled, len(codes) + word[filled] + 1, value[filled]))
        codes += [Code(variable, "", text) for text in (None, *words)]
    kept, code, value = map(np.concatenate, zip(*found, strict=True))
    is_needed = np.bincount(kept, minlength=len(rows)) > 0
    stay, ids = cells.ids(rows, columns["id"], is_needed)
    times = _times(rows, columns, is_needed)[0].at(kept)
    return Part(stay[kept], ids, times, code, codes, value, _place(rows, kept))
