"""Warns of stays that are unlike those that a model was trained on."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_caps.experiments.clinical.data.event_columns import spelled_alike
from keras_caps.experiments.clinical.data.event_tables import EventTable
from keras_caps.experiments.clinical.data.table_stays import TableStays
from keras_caps.experiments.runs.errors import listed
from keras_caps.models.series_encoding import SeriesEncoding

_WEEK_HOURS = 168
# Fewer stays than this say little about a table as a whole.
_MANY_STAYS = 20
# Training's own values lie beyond the knots at a rate of 0.27%.
_USUAL_SHARE = 0.005


def usual_times(table: EventTable, stays: TableStays) -> dict[str, Any]:
    """What a model keeps of its training table. It warns of odd stays in it, too."""
    gaps = stays.longest_gaps()
    common, rare = np.quantile(gaps, [0.9, 0.99], method="lower")
    _warn_of_gaps(table, stays, gaps, max(10 * common, _WEEK_HOURS / stays.step))
    shares = _stays_with_each_variable(stays) / len(stays)
    return {
        "median_steps": float(np.median(stays.lengths)),
        "most_steps": int(stays.lengths.max()),
        "gap_steps": int(rare),
        "variables": [stays.variables[i] for i in _where(shares >= 0.5)],
    }


def warn_of_like_names(variables: Sequence[str]) -> None:
    if alike := spelled_alike(variables):
        _warn(
            f"{listed(alike)} are read as different variables. If they are the same, "
            "give them one spelling."
        )


def warn_of_unusual_table(
    table: EventTable, stays: TableStays, usual: Mapping[str, Any] | None, steps: int
) -> None:
    """`usual` is from `usual_times`, and None for a model of version 0.1."""
    step, gaps = stays.step, stays.longest_gaps(steps)
    if usual is None:
        _warn_of_gaps(table, stays, gaps, max(4 * steps, _WEEK_HOURS / step))
        return
    _warn_of_gaps(table, stays, gaps, max(steps, 10 * usual["gap_steps"]))
    longest = stays.lengths.max()
    if (long := stays.lengths > max(3 * usual["most_steps"], steps)).any():
        _warn(
            f"{_stays(stays.names[long])} span up to {longest * step:,g} hours, and no "
            f"training stay passed {usual['most_steps'] * step:,g}. The times may not "
            "be hours, or one may be mistyped."
        )
    if len(stays) < _MANY_STAYS:
        return
    if 8 * longest < usual["median_steps"] and (table.last > table.first).any():
        _warn(
            f"No stay passes {longest * step:,g} hours, and half of the training stays "
            f"reached {usual['median_steps'] * step:,g}. The times may not be hours."
        )
    counts = dict(zip(stays.variables, _stays_with_each_variable(stays), strict=True))
    if absent := [name for name in usual["variables"] if not counts[name]]:
        _warn(f"No stay has {listed(absent)}, which most training stays had.")


def _stays_with_each_variable(stays: TableStays) -> np.ndarray:
    counts = np.zeros(len(stays.variables), int)
    for stay in range(len(stays)):
        counts[stays.measured(stay)[1]] += 1  # A repeated index counts once.
    return counts


def _warn_of_gaps(
    table: EventTable, stays: TableStays, gaps: np.ndarray, limit: float
) -> None:
    within_a_day = table.first.min() >= 0 and table.last.max() < 24 * 3600
    overnight = (gaps - 1) * stays.step >= 12
    if table.form and table.like_a_clock and within_a_day and overnight.any():
        _warn(
            "The column time is read as the time since the start. If it is the time of "
            f"day, {_stays(stays.names[overnight])} pass midnight and need dates."
        )
    if len(odd := np.flatnonzero(gaps > limit)):
        row, channel, _ = stays.measured(odd[0])
        rows = np.unique(row)
        end = rows[1:][np.diff(rows) == gaps[odd[0]]][-1]
        earlier = [stays.variables[i] for i in np.unique(channel[row < end])]
        _warn(
            f"{_stays(stays.names[odd])} have a gap of up to "
            f"{gaps.max() * stays.step:,g} hours between events, which can push real "
            f"measurements out of the window (in the first, of {listed(earlier)}). A "
            "date may be mistyped, or the times may not be hours."
        )


class WindowWatch:
    """Counts, batch by batch, empty windows and values far from those of training."""

    def __init__(
        self, encoding: SeriesEncoding, channel_names: Sequence[str], stays: int
    ) -> None:
        knots, scores = map(
            keras.ops.convert_to_numpy, (encoding.knots, encoding.scores)
        )
        self._names = channel_names
        self._low, self._high = low, high = knots[[0, -1]].astype(float)
        median = knots[np.abs(scores).argmin(axis=0), np.arange(encoding.channels)]
        margin = 2 * np.maximum(high - low, np.abs(high) / 10)
        self._ceiling, self._floor = high + margin, low - margin
        # A smaller unit cannot take a positive variable far below 0, only near it.
        clear_of_zero = (low > 0) & (5 * low > median)
        self._floor[clear_of_zero] = np.maximum(self._floor, low / 4)[clear_of_zero]
        self._measured = np.array(encoding.measured, int).reshape(-1, 2).T
        self._seen, self._far = np.zeros((2, encoding.channels), int)
        self._throughout = np.zeros(encoding.channels, bool)
        self._examples: dict[int, tuple[int, float]] = {}
        self._is_empty = np.zeros(stays, bool)

    def add(self, rows: np.ndarray, windows: np.ndarray) -> None:
        """`rows` are the stays' numbers. The last may be repeated to fill the batch."""
        rows, distinct = np.unique(rows, return_index=True)
        windows = windows[distinct]
        real = windows.any(axis=-1, keepdims=True)
        self._is_empty[rows] = ~np.any(real, axis=(1, 2))
        seen = np.repeat(real, windows.shape[-1], axis=-1)
        values, masks = self._measured
        seen[..., values] = windows[..., masks] > 0
        far = seen & ((windows < self._floor) | (windows > self._ceiling))
        seen_in_stay, far_in_stay = seen.sum(axis=1), far.sum(axis=1)
        self._seen += seen_in_stay.sum(axis=0)
        self._far += far_in_stay.sum(axis=0)
        self._throughout |= (far_in_stay >= np.maximum(seen_in_stay, 2)).any(axis=0)
        for channel in set(_where(far_in_stay.any(axis=0))) - {*self._examples}:
            stay, step = np.argwhere(far[..., channel])[0]
            self._examples[channel] = rows[stay], windows[stay, step, channel]

    def warn(self, names: Sequence[Any]) -> None:
        if self._is_empty.any():
            empty = [names[row] for row in _where(self._is_empty)]
            _warn(f"{_stays(empty)} hold nothing, so their scores mean nothing.")
        for channel in _where(
            self._throughout | (self._far > _USUAL_SHARE * self._seen)
        ):
            row, value = self._examples[channel]
            _warn(
                f"{self._far[channel]:,} of {self._seen[channel]:,} values of "
                f"{self._names[channel]!r} are far outside its training range of "
                f"{self._low[channel]:g} to {self._high[channel]:g}, such as {value:g} "
                f"in stay {str(names[row])!r}. Are they in another unit?"
            )


def _where(marked: Any) -> list[int]:
    return np.flatnonzero(marked).tolist()


def _stays(names: Any) -> str:
    return f"{len(names):,} stay(s) ({listed(names)})"


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
