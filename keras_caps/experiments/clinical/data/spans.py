"""Finds each stay's span up to its prediction time, and who is at risk then."""

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Self

import numpy as np

from keras_caps.experiments.clinical.data.events import DAY_SECONDS, EventLog, Events
from keras_caps.experiments.clinical.data.splitting import SMALLEST_GROUP
from keras_caps.experiments.runs.errors import InputError

if TYPE_CHECKING:
    from tfds_builders.reading.cells import Times

HOUR = 3600
# Hours that were saved with few digits are up to this many seconds off.
ROUNDING_SECONDS = 0.5
# Lets in an event at the very end of a window, whatever the rounding of their sum.
_FLOAT_SECONDS = 4e-6
# Spreadsheets count days from 1900; these are the years 1968 to 2228.
_DAY_NUMBERS = 25_000, 120_000
# Over a thousand years of hours, and less than any date written as 19500101.
_CODED_DATES = 10**7
# Few wards keep half of their patients for longer.
_LONG_STAY_HOURS = 300
_STAYS_FOR_GAPS = 1000
# The step is the shortest of these hours at which a span takes at most so many steps.
_STEP_HOURS, _MOST_STEPS = (1, 2, 3, 4, 6, 8, 12, 24, 48, 168, 720), 200
_UNIT_ADVICE = "Give their `time_unit` (--time-unit minutes), or hours if they are"


@dataclasses.dataclass(frozen=True)
class Records:
    """Each stay's first and last time in seconds; infinite if it has none."""

    first: np.ndarray
    last: np.ndarray
    has_events: np.ndarray

    @classmethod
    def of(cls, log: EventLog, parts: Iterable[Events]) -> Self:
        count = len(log.ids)
        first, last = np.full(count, np.inf), np.full(count, -np.inf)
        has_events = np.zeros(count, bool)
        for events in parts:
            has_events[events.stay] = True
            timed = events.where(~np.isnan(events.time))
            stay = timed.stay.astype(np.intp)  # NumPy's fast path needs this type.
            np.minimum.at(first, stay, timed.time)
            # A date among timestamps shows only that the stay lasted into that day.
            early = (DAY_SECONDS - 1) * (timed.is_date & log.has_clock)
            np.maximum.at(last, stay, timed.time - early)
        return cls(first, last, has_events)


def refuse_doubtful_times(log: EventLog, records: Records) -> None:
    """Stops at times that are probably not what they would be read as."""
    rules, is_timed = log.rules, np.isfinite(records.first)
    if log.form not in (None, "numbers") and rules.time_unit not in (None, "hours"):
        raise InputError(
            f"`time_unit` is for times that are plain numbers, not for {log.form}."
        )
    if rules.declared_unit or not is_timed.any():
        return
    first, last = records.first[is_timed] / HOUR, records.last[is_timed] / HOUR
    problem = None
    if log.form == "durations" and log.like_a_clock:
        # A night between two events looks like a long gap within one day.
        if (
            first.min() > 0
            and last.max() < 24
            and _gaps(log, is_timed).max() >= 12 * HOUR
        ):
            problem = (
                "the times may be times of day, of stays that pass midnight. Add a "
                "column date. If they count from the start of the stay, give the "
                "`time_unit` hours (--time-unit hours)"
            )
    elif log.form != "numbers":
        return
    elif _DAY_NUMBERS[0] < first.min() and last.max() < _DAY_NUMBERS[1]:
        problem = (
            "the times look like a spreadsheet's day numbers, not like hours. Give "
            "their `time_unit` (--time-unit days), or hours if they are"
        )
    elif first.min() > _CODED_DATES:
        problem = (
            "the times may be dates such as 20240131, or seconds since 1970. Write "
            "them as timestamps, or give their `time_unit` (--time-unit seconds)"
        )
    elif rules.window and (median := np.median(last - first)) > max(
        _LONG_STAY_HOURS, 10 * rules.window
    ):
        problem = (
            f"half of the stays last {median:,.0f} or more, and the window reads only "
            f"{rules.window:g} of that. Are the times hours? {_UNIT_ADVICE}"
        )
    if problem:
        place = log.place_of(lambda events: ~np.isnan(events.time))
        raise InputError(f"{place}: {problem}.")


def label_seconds(log: EventLog, times: "Times", role: str) -> np.ndarray:
    """A column of times in the labels, on the scale of the events' times."""
    if log.form and not np.isnan(times.values).all():
        if (times.form == "timestamps") != (log.form == "timestamps"):
            raise InputError(
                f"The events' times are {log.form}, and {role} has {times.form}. Give "
                "both in one form. For a number of hours after each stay's first "
                "event, use a window (--window) in place of prediction_time."
            )
        if times.has_zone != log.has_zone:
            raise InputError(
                f"Of the events' times and {role}, one has a time zone and the other "
                "has none, so later events could get in. Write both alike."
            )
    # Beside events that are only dated, a date takes in its own day.
    return log.seconds(times, times.is_date & (not log.has_clock))


@dataclasses.dataclass(frozen=True)
class Spans:
    """Where each stay's series starts and ends, in seconds.

    Attributes:
        cutoff: The prediction time, after which no event is read; infinite for none.
    """

    start: np.ndarray
    end: np.ndarray
    cutoff: np.ndarray

    @classmethod
    def of(
        cls, records: Records, window: float | None, until: np.ndarray | None
    ) -> Self:
        cutoff = np.full(len(records.first), np.inf) if until is None else until
        if window:
            cutoff = np.minimum(cutoff, records.first + window * HOUR + _FLOAT_SECONDS)
        # A stay's only events may be dates, whose last second is after its `last`.
        end = np.where(
            np.isfinite(cutoff), cutoff, np.fmax(records.last, records.first)
        )
        end = np.where(np.isfinite(end), end, 0)
        return cls(np.minimum(records.first, end), end, cutoff)

    def is_late(self, events: Events) -> np.ndarray:
        return events.time > self.cutoff[events.stay]


def usual_silence(
    log: EventLog, records: Records, spans: Spans, among: np.ndarray
) -> float:
    """How many hours before its prediction time a stay at risk may last be measured.

    A table that was cut at the prediction time does not show who stayed on. There, a
    stay has ended if its record has been silent for longer than running records are.
    """
    among = among & np.isfinite(records.first)
    gaps = _gaps(log, among, spans)
    if not gaps.any():
        return np.inf
    silence = (spans.end - records.last)[among]
    tolerance = _silence_at(gaps, 0.999)
    if _goes_on(silence, tolerance):
        # New stays may be cut just before the measurement that was due.
        return (tolerance + float(np.median(gaps))) / HOUR
    # The table may have been cut somewhat before the prediction time.
    margin = max(np.quantile(silence, 0.05, method="lower"), 0)
    if (silence > margin + tolerance + ROUNDING_SECONDS).mean() > 0.02:
        # Stays do end early here, and those that ended last would pass for the rest.
        tolerance = _silence_at(gaps, 0.95)
    usual = np.median(silence)
    return float(max(margin + tolerance, usual * (usual <= np.median(gaps))) / HOUR)


def are_at_risk(
    records: Records, spans: Spans, ends: np.ndarray, silence_hours: float
) -> np.ndarray:
    """Marks the stays that lasted until their prediction time.

    `ends` has each stay's end, or NaN where that must be worked out from its record.
    """
    silence, tolerance = spans.end - records.last, silence_hours * HOUR
    if _goes_on(silence, tolerance):
        tolerance = 0
    return np.where(
        np.isnan(ends),
        silence <= tolerance + ROUNDING_SECONDS,
        ends >= spans.cutoff - ROUNDING_SECONDS,
    )


def _goes_on(silence: np.ndarray, tolerance: float) -> bool:
    """Whether most records that near the prediction time pass it, being uncut."""
    return bool(2 * (silence < -ROUNDING_SECONDS).sum() > (silence <= tolerance).sum())


def _silence_at(gaps: np.ndarray, level: float) -> float:
    """The time since the last event that this share of all moments keep within."""
    gaps = np.append(0, np.sort(gaps))
    # The time in all gaps that lies within each length of its gap's start.
    within = gaps.cumsum() + gaps * np.arange(len(gaps))[::-1]
    return float(np.interp(level * within[-1], within, gaps))


def _gaps(log: EventLog, among: np.ndarray, spans: Spans | None = None) -> np.ndarray:
    """The seconds between successive events in a sample of the stays, or one 0.

    With `spans`, only gaps that end in a span's later half count, if there are any.
    """
    candidates = np.flatnonzero(among)
    candidates = candidates[log.ids[candidates].argsort()]
    is_drawn = np.zeros(len(among), bool)
    is_drawn[candidates[:: -(-len(candidates) // _STAYS_FOR_GAPS) or 1]] = True
    has_value = np.array([code.text != "" for code in log.codes])
    found = []
    for events in log:
        events = events.where(is_drawn[events.stay])
        is_used = ~np.isnan(events.time) & has_value[events.code]
        if spans:
            is_used &= ~spans.is_late(events)
        found.append((events.stay[is_used], events.time[is_used]))
    stay, time = map(np.concatenate, zip(*found, strict=True))
    order = np.lexsort((time, stay))
    stay, time = stay[order], time[order]
    is_gap = (stay[1:] == stay[:-1]) & (time[1:] > time[:-1])
    if spans:
        is_recent = is_gap & (time > (spans.start + spans.end)[stay] / 2)[1:]
        is_gap = is_recent if is_recent.any() else is_gap
    return np.diff(time)[is_gap] if is_gap.any() else np.zeros(1)


def covered_hours(hours: np.ndarray) -> float:
    """The longest span, but for a few outliers, which would cost all stays dearly."""
    return float(min(hours.max(), 4 * np.quantile(hours, 0.9, method="lower") + 24))


def default_step(hours: np.ndarray) -> float:
    fitting = (s for s in _STEP_HOURS if covered_hours(hours) < s * _MOST_STEPS)
    return float(next(fitting, _STEP_HOURS[-1]))


def steps_to_read(lengths: np.ndarray, step: float) -> int:
    """How many steps a model reads by default."""
    steps = round(covered_hours((lengths - 1) * step) / step) + 1
    # The length of a few long stays is rounded, since the model holds this number.
    is_shared = (lengths == steps).sum() >= min(SMALLEST_GROUP, len(lengths))
    return steps if is_shared else -(-steps // 10) * 10
