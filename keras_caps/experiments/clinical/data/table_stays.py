"""Turns events into regular series with masks, which are laid out only on demand."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from keras_caps.experiments.clinical.data.events import EventLog, Events
from keras_caps.experiments.clinical.data.rules import FIRST_READING
from keras_caps.experiments.clinical.data.spans import HOUR, ROUNDING_SECONDS, Spans
from keras_caps.experiments.runs.errors import InputError

# Over two years of hours. Beyond it, the times are not in the unit expected.
MAX_STEPS = 20_000
_CELLS_BETWEEN_MERGES = 1 << 21
# Stands for a carried 0 in a row that would otherwise be taken for padding.
_NEARLY_ZERO = 1e-30


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TableStays(Sequence[np.ndarray]):
    """Each stay as `[steps, values + masks]`, kept as the cells that were measured.

    A series covers its stay's span. Values in one step are averaged and carried
    forward; before its first one a variable is 0.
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
        if not series[-1].any() and len(row):
            series[row.max() + 1 :, channel[0]] = _NEARLY_ZERO
        return series

    def longest_gaps(self, steps: int = MAX_STEPS) -> np.ndarray:
        """Each stay's most steps between events, of the gaps that end in the window."""
        gaps = np.zeros(len(self), int)
        for stay, length in enumerate(self.lengths):
            rows = np.flatnonzero(np.bincount(self.measured(stay)[0]))
            gaps[stay] = np.diff(rows)[rows[1:] >= length - steps].max(initial=0)
        return gaps


def lay_out(
    log: EventLog,
    parts: Iterable[Events],
    spans: Spans,
    is_kept: np.ndarray,
    variables: Sequence[str],
    step: float,
    steps: int | None = None,
) -> TableStays:
    """All stays of the log, from events whose codes are places among `variables`.

    Of what lies before a stay's last `steps`, each variable's latest cell is kept.
    """

    def row_of(time: np.ndarray, start: np.ndarray) -> np.ndarray:
        time = np.where(np.isnan(time), start, time)  # A static value is in the first.
        if log.rules.reading > FIRST_READING:
            allowance = min(ROUNDING_SECONDS / HOUR / step, 0.002)
            return np.floor((time - start) / HOUR / step + allowance).astype(int)
        if log.form == "timestamps":
            time, start = time - start, np.zeros(1)
        # The allowance keeps 0.3 / 0.1 in step 3.
        row, first = (np.floor(t / HOUR / step + 1e-9) for t in (time, start))
        return (row - first).astype(int)

    names, width = log.ids, len(variables)
    lengths = np.where(is_kept, row_of(spans.end, spans.start), 0) + 1
    if len(long := np.flatnonzero(lengths > MAX_STEPS)):
        ends = (_shown(log, times[long[0]]) for times in (spans.start, spans.end))
        raise InputError(
            f"Stay {names[long[0]]!r} spans {lengths[long[0]]:.0f} steps of {step:g} "
            f"h, from {' to '.join(ends)}, and the limit is {MAX_STEPS}. Is one of "
            "those mistyped? Are the times in hours? A static value needs no time."
        )

    def totals() -> Iterator[list[np.ndarray]]:
        for events in parts:
            rows = row_of(events.time, spans.start[events.stay])
            yield _totals(events, np.minimum(rows, lengths[events.stay] - 1), width)

    key, value = _means(totals(), width, lengths - (steps or MAX_STEPS))
    starts = key.searchsorted(np.arange(len(names) + 1) * width * MAX_STEPS)
    row = (key % MAX_STEPS).astype("int32")
    key //= MAX_STEPS
    key %= width
    cells = np.stack([starts[:-1], starts[1:]], axis=1)
    return TableStays(
        variables, step, names, lengths, cells, key.astype("int32"), row, value
    )


def _shown(log: EventLog, seconds: float) -> str:
    if log.form == "timestamps":
        return str(np.datetime64(int(seconds), "s")).replace("T", " ")
    return f"hour {seconds / HOUR:g}"


def _totals(events: Events, rows: np.ndarray, width: int) -> list[np.ndarray]:
    """Each cell's key, and the sum and number of its values."""
    key = (events.stay.astype(int) * width + events.code) * MAX_STEPS + rows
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
    if len(held[0][0]) and not is_new.all():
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
