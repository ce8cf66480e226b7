"""Checks a table of `id, time, variable, value` part by part."""

import collections
import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import pandas as pd

from keras_caps.experiments.clinical.data import event_columns
from keras_caps.experiments.runs.errors import InputError, listed

COLUMNS = ("id", "time", "variable", "value")
# Some rows of the four columns, and what says where one of those rows is.
Part = tuple[pd.DataFrame, Callable[[int], str]]
# Spreadsheets count days from 1900; these are the years 1968 to 2228.
_DAY_NUMBERS = 25_000, 120_000
# Over a thousand years of hours, and less than any date written as 19500101.
_CODED_DATES = 10**7
_MAX_UNKNOWN_VARIABLES = 1000
MAX_CATEGORIES = 100


class Events(NamedTuple):
    """Rows that have a value. Stays and variables are numbered by the table."""

    stay: np.ndarray
    time: np.ndarray  # NaN for a static value
    variable: np.ndarray
    value: np.ndarray


class _Sieve(Protocol):
    def wants(self, stay: np.ndarray) -> np.ndarray: ...

    def passes(self, events: Events, *, count: bool) -> np.ndarray: ...


class _Numbering:
    """Numbers the names in a column as they first appear; -1 stands for no name."""

    def __init__(self, name_of: Callable[[Any], str | None]) -> None:
        self._name_of = name_of
        self._of_cell: dict[Any, int] = {}
        self.of_name: dict[str, int] = {}
        self.cells: list[Any] = []

    def __call__(self, column: pd.Series) -> np.ndarray:
        codes, distinct = pd.factorize(column)
        known, cells = self._of_cell, np.asarray(distinct)
        numbers = [known[c] if c in known else self._add(c) for c in cells]
        return np.array([*numbers, -1])[codes]

    def _add(self, cell: Any) -> int:
        name, number = self._name_of(cell), -1
        if name is not None:
            number = self.of_name.setdefault(name, len(self.cells))
            if number == len(self.cells):
                self.cells.append(cell)
        self._of_cell[cell] = number
        return number


class EventTable:
    """Events that are read again for each pass, so they need not fit in memory.

    `survey` is the first pass. It checks every row, and finds each stay's first and
    last time. `events` is any later one. Both see only what the `sieve` lets pass.

    A category becomes a variable of its own, `variable=category`, with the value 1.
    """

    def __init__(
        self, parts: Callable[[], Iterable[Part]], *, is_file: bool = False
    ) -> None:
        self._parts = parts
        self.is_file = is_file
        self.stays = _Numbering(
            lambda c: None if event_columns.is_empty(c) else event_columns.stay_name(c)
        )
        # "NA" may be sodium.
        self.variables = _Numbering(lambda cell: str(cell).strip() or None)
        self.form: event_columns.TimeForm | None = None
        self.like_a_clock, self.has_zone = True, False
        self.sieve: _Sieve | None = None
        # The variable that each category belongs to.
        self.parents: dict[int, int] = {}
        self.without_value = 0
        self.first, self.last = np.empty(0), np.empty(0)
        self.has_values = np.empty(0, bool)
        self._static: dict[tuple[int, int], float] = {}
        self._timed: collections.Counter[int] = collections.Counter()
        # Stays with a value, whether or not it passes the sieve; variables that do.
        self._valued: set[int] = set()
        self._used: set[int] = set()
        self._category_places: dict[int, str] = {}

    @classmethod
    def of_frame(cls, table: pd.DataFrame, *, part_rows: int | None = None) -> Self:
        """Errors name a row by its index, under the index's name if it has one."""
        names = [str(name).strip().lower() for name in table.columns]
        for column in COLUMNS:
            if names.count(column) != 1:
                raise InputError(
                    f"The events need exactly one column {column!r}, and have "
                    f"{names.count(column)}. The columns needed are "
                    f"{', '.join(COLUMNS)}."
                )
        size = part_rows or max(len(table), 1)

        def place(start: int, row: int) -> str:
            index = table.index
            return f"In {index.name or 'row'} {index[start + row]} of the events"

        def parts() -> Iterator[Part]:
            for start in range(0, len(table), size):
                rows = table.iloc[start : start + size, list(map(names.index, COLUMNS))]
                yield rows.set_axis(COLUMNS, axis=1), functools.partial(place, start)

        return cls(parts)

    def events(self) -> Iterator[Events]:
        return (self._read(*part)[0] for part in self._parts())

    def categories(self) -> dict[str, list[str]]:
        """Each categorical variable, with the variables that its categories became."""
        names, found = list(self.variables.of_name), collections.defaultdict(list)
        for number in self._used & self.parents.keys():
            found[names[self.parents[number]]].append(names[number])
        return {name: sorted(found[name]) for name in sorted(found)}

    def static_variables(self) -> set[str]:
        names = enumerate(self.variables.of_name)
        return {name for number, name in names if not self._timed[number]}

    def survey(self, known: Sequence[str] | None = None) -> None:
        """Refuses variables that are not `known`, and warns of what is left out."""
        places: dict[str, str] = {}
        unknown: dict[int, None] = {}
        for rows, place in self._parts():
            events, kept, skipped = self._read(rows, place, is_survey=True)
            self._check_categories(events, kept, place, known or ())
            self._refuse_two_static_values(events, kept, place)
            self._note_times(events)
            self.without_value += len(skipped)
            is_unknown = np.zeros(len(kept), bool)
            if known is not None:
                names = pd.Index(list(self.variables.of_name))
                is_unknown = ~names.isin(known)[events.variable]
                unknown |= dict.fromkeys(pd.unique(events.variable[is_unknown]))
            for kind, found in {
                "skipped": skipped,
                "unknown": kept[is_unknown],
                "timed": kept[~np.isnan(events.time)],
            }.items():
                if len(found) and kind not in places:
                    places[kind] = place(int(found[0]))
            if len(unknown) > _MAX_UNKNOWN_VARIABLES:
                break

        if unknown:
            strange = [list(self.variables.of_name)[number] for number in unknown]
            raise InputError(
                f"{places['unknown']}, column variable: the model knows nothing of "
                f"{listed(strange)}. Mend or drop the rows whose variable is none of "
                f"those the model knows ({listed(known or (), 50)})."
            )
        if self.form == "hours" and "timed" in places:
            self._object_to_dates_as_numbers(places["timed"])
        self._warn_of_lost_times()
        if not self._valued:
            raise InputError("The events table has no values.")
        if self.without_value:
            self._warn_of_left_out(self.without_value, places["skipped"])

    def _read(
        self, rows: pd.DataFrame, place: Callable[[int], str], is_survey: bool = False
    ) -> tuple[Events, np.ndarray, np.ndarray]:
        """The events, their rows, and the rows that name something but no value."""
        kept = np.arange(len(rows))

        def refuse(column: str, wrong: np.ndarray, problem: str) -> None:
            _refuse(wrong, kept, place, column, problem)

        value, categories = event_columns.read_values(
            rows["value"], functools.partial(refuse, "value")
        )
        checked = len(self.stays.cells)
        stay, variable = self.stays(rows["id"]), self.variables(rows["variable"])
        self._number_categories(variable, categories)
        skipped = np.flatnonzero(np.isnan(value) & ((stay >= 0) | (variable >= 0)))
        if self.sieve:
            named = skipped[stay[skipped] >= 0]
            skipped = np.setdiff1d(skipped, named[~self.sieve.wants(stay[named])])
        kept = np.flatnonzero(~np.isnan(value))
        stay, variable, value = stay[kept], variable[kept], value[kept]
        refuse("id", stay < 0, "the id is empty, or a word for none such as NULL")
        refuse("variable", variable < 0, "the variable is empty")
        times = event_columns.read_times(
            rows["time"].iloc[kept], functools.partial(refuse, "time")
        )
        if (timed := ~np.isnan(times.values)).any():
            self.form = self.form or times.form
            self.like_a_clock &= times.like_a_clock
            self.has_zone |= times.has_zone
            if times.form != self.form:
                refuse(
                    "time", timed, f"the times change from {self.form} to {times.form}"
                )
        events = Events(stay, times.values, variable, value)
        self._refuse_rounded_ids(checked, events, kept, place)
        if is_survey:
            self._valued.update(pd.unique(stay).tolist())
        if self.sieve and not (ok := self.sieve.passes(events, count=is_survey)).all():
            events, kept = Events(*(column[ok] for column in events)), kept[ok]
        return events, kept, skipped

    def _number_categories(self, variable: np.ndarray, categories: pd.Series) -> None:
        categories = categories[variable[categories.index.to_numpy(int)] >= 0]
        if len(categories):
            rows, names = categories.index, np.array([*self.variables.of_name], object)
            parents = variable[rows]
            variable[rows] = self.variables(names[parents] + "=" + categories)
            numbers, first = np.unique(variable[rows], return_index=True)
            self.parents |= zip(numbers.tolist(), parents[first].tolist(), strict=True)

    def _check_categories(
        self,
        events: Events,
        kept: np.ndarray,
        place: Callable[[int], str],
        known: Sequence[str],
    ) -> None:
        self._used.update(pd.unique(events.variable).tolist())
        used = sorted(self._used & self.parents.keys())
        names = list(self.variables.of_name)
        counts = collections.Counter(self.parents[number] for number in used)
        for number in used:
            parent = self.parents[number]
            if parent not in self._category_places:
                row = int(kept[(events.variable == number).argmax()])
                self._category_places[parent] = place(row)
            where = f"{self._category_places[parent]}, column value"
            if parent in self._used or names[parent] in known:
                raise InputError(
                    f"{where}: the value is not a finite number, as others of "
                    f"{names[parent]!r} are. A variable holds either numbers or "
                    "categories: mend or drop such rows, or give them another name."
                )
            if counts[parent] > MAX_CATEGORIES:
                raise InputError(
                    f"{where}: {names[parent]!r} has over {MAX_CATEGORIES} categories, "
                    "which is the limit. Write numbers without their unit, and merge "
                    "rare categories."
                )

    def _refuse_rounded_ids(
        self, checked: int, events: Events, kept: np.ndarray, place: Callable[..., str]
    ) -> None:
        for number, cell in enumerate(self.stays.cells[checked:], start=checked):
            if event_columns.is_rounded(cell):
                problem = (
                    "the id has been rounded, so several stays may share it. Read and "
                    "save the ids as text"
                )
                _refuse(events.stay == number, kept, place, "id", problem)

    def _refuse_two_static_values(
        self, events: Events, kept: np.ndarray, place: Callable[[int], str]
    ) -> None:
        rows = np.flatnonzero(np.isnan(events.time))
        facts = pd.DataFrame(events._asdict(), copy=False).iloc[rows].drop_duplicates()
        for row, stay, _, variable, value in facts.itertuples():
            if (other := self._static.setdefault((stay, variable), value)) != value:
                raise InputError(
                    f"{place(int(kept[row]))}, column time: the time is empty, so the "
                    f"value holds for the whole stay, but "
                    f"{list(self.variables.of_name)[variable]!r} is then both "
                    f"{other:g} and {value:g}. Give each its time."
                )

    def _note_times(self, events: Events) -> None:
        new = len(self.stays.cells) - len(self.first)
        self.first = np.append(self.first, np.full(new, np.inf))
        self.last = np.append(self.last, np.full(new, -np.inf))
        self.has_values = np.append(self.has_values, np.zeros(new, bool))
        self.has_values[events.stay] = True
        timed = ~np.isnan(events.time)
        self._timed.update(dict(enumerate(np.bincount(events.variable[timed]))))
        np.minimum.at(self.first, events.stay[timed], events.time[timed])
        np.maximum.at(self.last, events.stay[timed], events.time[timed])

    def _object_to_dates_as_numbers(self, place: str) -> None:
        if _DAY_NUMBERS[0] < self.first.min() and self.last.max() < _DAY_NUMBERS[1]:
            message = (
                f"{place}, column time: the times look like a spreadsheet's day "
                "numbers, not like hours. Give them as dates, or as hours from the "
                "start of the stay."
            )
            # Only a file is likely to have been through a spreadsheet.
            if self.is_file:
                raise InputError(message)
            warnings.warn(f"{message} They are read as hours.", stacklevel=2)
        elif self.first.min() > _CODED_DATES:
            warnings.warn(
                f"{place}, column time: the times are read as hours, but may be dates "
                "such as 20240131 or seconds since 1970. Give those as timestamps.",
                stacklevel=2,
            )

    def _warn_of_lost_times(self) -> None:
        static = collections.Counter(variable for _, variable in self._static)
        names, stays = list(self.variables.of_name), list(self.stays.of_name)
        odd = [pair for pair in self._static if self._timed[pair[1]] > static[pair[1]]]
        if odd:
            variables = sorted({names[variable] for _, variable in odd})
            warnings.warn(
                f"{len(odd):,} value(s) of {listed(variables)} "
                "lack the time that most have, and are taken to hold from the start of "
                f"their stay: {listed(sorted({stays[stay] for stay, _ in odd}))}.",
                stacklevel=2,
            )

    def _warn_of_left_out(self, rows: int, place: str) -> None:
        message = f"{place}: no value. Left out {rows:,} such row(s)"
        is_lost = ~np.isin(np.arange(len(self.has_values)), list(self._valued))
        if self.sieve:
            is_lost &= self.sieve.wants(np.arange(len(is_lost)))
        if lost := sorted(itertools.compress(self.stays.of_name, is_lost)):
            message += f", and {len(lost):,} stay(s) with no other: {listed(lost)}"
        warnings.warn(f"{message}.", stacklevel=2)


def _refuse(
    wrong: np.ndarray,
    rows: np.ndarray,
    place: Callable[[int], str],
    column: str,
    problem: str,
) -> None:
    if wrong.any():
        row = int(rows[wrong.argmax()])
        raise InputError(f"{place(row)}, column {column}: {problem}.")
