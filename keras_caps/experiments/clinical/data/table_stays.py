"""Turns events into regular series with masks, which are laid out only on demand."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from keras_caps.experiments.clinical.data.event_tables import Events, EventTable
from keras_caps.experiments.runs.errors import InputError

# Over two years of hours. Beyond it, the times are not in the unit expected.
MAX_STEPS = 20_000
# How stays are read, which a model and a run remember. Reading 1, of version 0.1,
# counts hours from 0, and its summaries see nothing from before the window.
FIRST_READING, READING = 1, 2
_CELLS_BETWEEN_MERGES = 1 << 21


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TableStays(Sequence[np.ndarray]):
    """Each stay as `[steps, values + masks]`, kept as the cells that were measured.

    A stay runs from its first event to its last. Values in one step are averaged
    and carried forward; before its first one a variable is 0.
    """

    variables: Sequence[str]
    step: float
    # For each stay:
    names: np.ndarray
    lengths: np.ndarray
    cells: np.ndarray  # [stays, 2]: where its cells start and end
    # For each cell, by stay, then by variable, then in order of row:
    channel: np.ndarray
    row: np.ndarray
    value: np.ndarray

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, stay: Any) -> Any:
        if isinstance(stay, int | np.integer):
            return self.tail(stay, MAX_STEPS)
        each = {k: getattr(self, k)[stay] for k in ("names", "lengths", "cells")}
        return dataclasses.replace(self, **each)

    @property
    def laid_out_bytes(self) -> int:
        return 8 * len(self.variables) * int(self.lengths.sum())

    @property
    def demographics(self) -> dict[str, int]:
        lowered = [variable.lower() for variable in self.variables]
        return {k: lowered.index(k) for k in ("age", "sex") if k in lowered}

    def measured(self, stay: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The row, channel and value of a stay's cells."""
        cells = slice(*self.cells[stay])
        return self.row[cells], self.channel[cells], self.value[cells]

    def digest(self, stay: int) -> np.ndarray:
        """A stay's cells in one array, whatever the order of the table's rows."""
        cells = np.stack(self.measured(stay))
        return cells[:, cells[1].argsort(kind="stable")]

    def tail(self, stay: Any, steps: int) -> np.ndarray:
        """The last `steps` rows, after one that stands for all earlier ones."""
        row, channel, value = self.measured(stay)
        length = min(self.lengths[stay], steps + 1)
        row = np.maximum(row - (self.lengths[stay] - length), 0)
        width = len(self.variables)
        # Cells are numbered in order of time, so the latest is the highest.
        latest = np.zeros((length, width), np.int32)
        np.maximum.at(latest, (row, channel), np.arange(1, len(row) + 1, dtype="int32"))
        series = np.empty((length, 2 * width), "float32")
        series[:, width:] = latest > 0
        series[:, :width] = np.append(0, value)[np.maximum.accumulate(latest)]
        return series

    def longest_gaps(self, steps: int = MAX_STEPS) -> np.ndarray:
        """Each stay's most steps between events, of the gaps that end in the window."""
        gaps = np.zeros(len(self), int)
        for stay, length in enumerate(self.lengths):
            rows = np.unique(self.measured(stay)[0])
            gaps[stay] = np.diff(rows)[rows[1:] >= length - steps].max(initial=0)
        return gaps


def read_stays(
    table: EventTable,
    step: float,
    *,
    variables: Sequence[str] | None = None,
    reading: int = READING,
    steps: int = MAX_STEPS,
) -> TableStays:
    """The stays of a surveyed table, in order of id as text.

    Of what lies before a stay's last `steps`, each variable's latest cell is kept.
    Without `variables`, they are those of the table, in order of name.
    """
    if not 0 < step < np.inf:
        raise InputError(f"`step` must be above 0 hours. Received: step={step}")
    names = np.array(list(table.stays.of_name), object)
    everyone = np.arange(len(names))
    lengths = _rows(table, everyone, table.last, step, reading) + 1
    if len(long := np.flatnonzero(lengths > MAX_STEPS)):
        ends = (_shown(table, times[long[0]]) for times in (table.first, table.last))
        raise InputError(
            f"Stay {names[long[0]]!r} spans {lengths[long[0]]:.0f} steps of {step:g} "
            f"h, from {' to '.join(ends)}, and the limit is {MAX_STEPS}. Is one of "
            "those mistyped? Are the times in hours? A static value needs no time."
        )
    lengths = lengths.astype(int)
    width = len(table.variables.of_name)

    def parts() -> Iterator[list[np.ndarray]]:
        for events in table.events():
            rows = _rows(table, events.stay, events.time, step, reading)
            yield _totals(events, rows.astype(int), width)

    key, value = _means(parts(), width, lengths - steps)
    starts = key.searchsorted(np.arange(len(names) + 1) * width * MAX_STEPS)
    row = (key % MAX_STEPS).astype("int32")
    key //= MAX_STEPS
    key %= width
    found = pd.Index(list(table.variables.of_name))
    if variables is None:
        variables = sorted(found[np.unique(key)])
    channel = pd.Index(variables).get_indexer(found).astype("int32")[key]
    cells = np.stack([starts[:-1], starts[1:]], axis=1)
    stays = TableStays(variables, step, names, lengths, cells, channel, row, value)
    order = names.argsort()
    return stays[order[table.has_values[order]]]


def _rows(
    table: EventTable, stay: np.ndarray, time: np.ndarray, step: float, reading: int
) -> np.ndarray:
    """The step of its stay that each time falls in. A static value is in the first."""
    first, per_hour = table.first[stay], 1 if table.form == "hours" else 3600
    timed = np.isfinite(time)
    time, first = np.where(timed, time, 0), np.where(timed, first, 0)
    if reading > FIRST_READING:
        # Hours saved with few digits fall up to half a second short of their step.
        allowance = min(0.5 / 3600 / step, 0.002)
        return np.floor((time - first) / per_hour / step + allowance)
    if table.form == "timestamps":
        time, first = time - first, np.zeros(1)
    # The allowance keeps 0.3 / 0.1 in step 3.
    row, start = (np.floor(t / per_hour / step + 1e-9) for t in (time, first))
    return row - start


def _shown(table: EventTable, time: float) -> str:
    if table.form == "timestamps":
        return str(np.datetime64(int(time), "s")).replace("T", " ")
    return f"hour {time / (1 if table.form == 'hours' else 3600):g}"


def _totals(events: Events, rows: np.ndarray, width: int) -> list[np.ndarray]:
    """Each cell's key, and the sum and number of its values."""
    key = (events.stay * width + events.variable) * MAX_STEPS + rows
    # pandas compensates its sums, so the order of the rows does not show in them.
    cells = pd.Series(events.value).groupby(key).agg(["sum", "size"])
    return [
        cells.index.to_numpy(),
        cells["sum"].to_numpy(),
        cells["size"].to_numpy("f"),
    ]


def _means(
    parts: Iterator[list[np.ndarray]], width: int, window_starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The sorted keys and the means of the cells that are kept."""
    held: list[list[np.ndarray]] = [[], [], []]
    merged = waiting = 0
    for part in parts:
        needed = _needed(part[0], width, window_starts)
        for column, cells in zip(held, part, strict=True):
            column.append(cells[needed])
        waiting += len(held[0][-1])
        # Merging only once as much again has come keeps the total time linear.
        if waiting > max(merged, _CELLS_BETWEEN_MERGES):
            _merge(held, width, window_starts)
            merged, waiting = len(held[0][0]), 0
    _merge(held, width, window_starts)
    (key,), (total,), (count,) = held
    return key, np.divide(total, count, out=np.empty(len(key), "float32"))


def _merge(held: list[list[np.ndarray]], width: int, window_starts: np.ndarray) -> None:
    """Joins the parts of each column in place, one column at a time to save memory."""
    for column in held:
        column[:] = [np.concatenate(column)]
    order = held[0][0].argsort(kind="stable")
    for column in held:
        column[0] = column[0][order]
    del order
    is_new = np.append(True, held[0][0][1:] != held[0][0][:-1])
    if not is_new.all():
        starts = np.flatnonzero(is_new)
        held[0][0] = held[0][0][starts]
        for column in held[1:]:
            column[0] = np.add.reduceat(column[0], starts)
        del starts
    needed = _needed(held[0][0], width, window_starts)
    for column in held:
        column[0] = column[0][needed]


def _needed(key: np.ndarray, width: int, window_starts: np.ndarray) -> np.ndarray:
    """Marks all sorted cells but those that another replaces before the window."""
    needed = np.ones(len(key), bool)
    for start in range(0, len(key), _CELLS_BETWEEN_MERGES):
        line, row = np.divmod(key[start : start + _CELLS_BETWEEN_MERGES + 1], MAX_STEPS)
        is_early = row[1:] < window_starts[line[1:] // width]
        needed[start : start + len(is_early)] = ~is_early | (line[1:] != line[:-1])
    return needed
