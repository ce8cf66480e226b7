"""Keeps out the events that a model must not see, or cannot use."""

import itertools
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from keras_caps.experiments.clinical.data.event_columns import Times
from keras_caps.experiments.clinical.data.event_tables import Events, EventTable
from keras_caps.experiments.runs.errors import InputError

# Lets in an event at the very end of a window, whatever the rounding of their sum.
_ROUNDING_HOURS = 1e-9


class Sieve:
    """Decides which of a table's events are read, and counts the others.

    Args:
        table: The events. From now on it gives only those that pass.
        ids: The stays that are wanted, or None for all.
        until: The prediction time of each of `ids`. Later events are kept out.
        window: So are those more than this many hours after a stay's first.
        known: A model's variables. Others are kept out if they are `droppable`.
        droppable: Variables that may be unknown or have unknown categories, or None
            for all.
    """

    def __init__(
        self,
        table: EventTable,
        *,
        ids: Sequence[str] | None = None,
        until: Times | None = None,
        window: float | None = None,
        known: Collection[str] | None = None,
        droppable: Collection[str] | None = (),
    ) -> None:
        if window is not None and not 0 < window < np.inf:
            raise InputError(
                f"`window` must be above 0 hours. Received: window={window}"
            )
        self._table, self._until, self._window = table, until, window
        self._ids = None if ids is None else pd.Index(ids, dtype=object)
        self._known, self._droppable = known, droppable
        # For each of the table's stays, its place among `ids`, or -1.
        self._places = np.empty(0, int)
        self._first = self._first_times() if window else None
        self.late_events = 0
        # By the table's numbers: stays, stays, and variables.
        self.unwanted: set[int] = set()
        self.emptied: set[int] = set()
        self.unknown: set[int] = set()
        table.sieve = self

    def _first_times(self) -> np.ndarray:
        first = np.empty(0)
        for events in self._table.events():
            new = len(self._table.stays.cells) - len(first)
            first = np.append(first, np.full(new, np.inf))
            np.fmin.at(first, events.stay, events.time)
        return first

    def wants(self, stay: np.ndarray) -> np.ndarray:
        if self._ids is None:
            return np.ones(len(stay), bool)
        new = itertools.islice(self._table.stays.of_name, len(self._places), None)
        self._places = np.append(self._places, self._ids.get_indexer(list(new)))
        return self._places[stay] >= 0

    def passes(self, events: Events, *, count: bool) -> np.ndarray:
        wanted = self.wants(events.stay)
        late = wanted & self._is_late(events)
        unknown = wanted & ~late & self._is_dropped()[events.variable]
        if count:
            self.late_events += int(late.sum())
            self.unwanted.update(pd.unique(events.stay[~wanted]).tolist())
            self.emptied.update(pd.unique(events.stay[late | unknown]).tolist())
            self.unknown.update(pd.unique(events.variable[unknown]).tolist())
        return wanted & ~late & ~unknown

    def _is_late(self, events: Events) -> np.ndarray:
        late = np.zeros(len(events.time), bool)
        if np.isnan(events.time).all():
            return late
        per_hour = 1 if self._table.form == "hours" else 3600
        if self._first is not None and self._window:
            since = (events.time - self._first[events.stay]) / per_hour
            late |= since > self._window + _ROUNDING_HOURS
        if (until := self._until) is not None:
            self._refuse_another_form(until)
            ends = until.values[self._places[events.stay]]
            if until.form != self._table.form:
                ends = ends * 3600 if until.form == "hours" else ends / 3600
            late |= events.time > ends
        return late

    def _refuse_another_form(self, until: Times) -> None:
        table = self._table
        if (until.form == "timestamps") != (table.form == "timestamps"):
            raise InputError(
                f"The events' times are {table.form}, and prediction_time has "
                f"{until.form}. Give both in one form. For a number of hours after "
                "each stay's first event, use a window (--window) in its place."
            )
        if until.has_zone != table.has_zone:
            raise InputError(
                "Of the events' times and prediction_time, one has a time zone and the "
                "other has none, so later events could get in. Write both alike."
            )

    def _is_dropped(self) -> np.ndarray:
        names, parents = list(self._table.variables.of_name), self._table.parents
        if self._known is None:
            return np.zeros(len(names), bool)
        dropped = ~pd.Index(names, dtype=object).isin(self._known)
        for number in np.flatnonzero(dropped).tolist():
            parent = names[parents[number]] if number in parents else None
            # A word in place of a number is an error, which the survey names.
            may_go = self._droppable is None or parent in self._droppable
            dropped[number] = may_go and parent not in self._known
        return dropped
