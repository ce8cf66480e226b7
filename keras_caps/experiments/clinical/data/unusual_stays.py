"""Finds the stays that are too unlike those of training to be given a score."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_caps.experiments.clinical.data.table_stays import TableStays
from keras_caps.experiments.clinical.data.windows import last_windows, pick
from keras_caps.experiments.runs.errors import InputError, listed
from keras_caps.models.last_steps import LastSteps
from keras_caps.models.pooled_quantiles import pooled_quantile
from keras_caps.models.series_encoding import SeriesEncoding

# Why a stay gets no score. Each follows the words "Stays with".
_GAP = "a gap far longer than others have, as after a mistyped date"
_TOO_LONG = "a span far longer than any in training, as if its times were not hours"
_EMPTY = "no measurement"
_FAR = "values of {!r} far outside the training range, as if in another unit"

_WEEK_HOURS = 168
# Fewer stays than these say little about a table, or a variable, as a whole.
_MANY_STAYS, _SEVERAL_STAYS = 20, 3
# Training's own values lie beyond the knots at a rate of 0.27%.
_USUAL_SHARE = 0.005
_STAYS_AT_ONCE = 128


def usual_times(stays: TableStays, patients: np.ndarray) -> dict[str, Any]:
    """What a model keeps of the lengths and the variables of its training stays."""
    found = {
        "median_steps": pooled_quantile(stays.lengths, patients, 0.5),
        "most_steps": pooled_quantile(stays.lengths, patients, 1),
        "gap_steps": pooled_quantile(stays.longest_gaps(), patients, 0.99),
    }
    is_common = _stays_with_each_variable(stays) >= len(stays) / 2
    common = [stays.variables[i] for i in np.flatnonzero(is_common).tolist()]
    return {k: v for k, v in found.items() if np.isfinite(v)} | {"variables": common}


def in_training(stays: TableStays) -> np.ndarray:
    """Each training stay's reason to be left out, or ""."""
    gaps = stays.longest_gaps()
    common = np.quantile(gaps, 0.9, method="lower") if len(gaps) else 0
    is_odd = gaps > max(10 * common, _WEEK_HOURS / stays.step)
    if is_odd.any():
        ids = list(stays.names[is_odd])
        message = f"Left out {len(ids):,} stay(s) with {_GAP}: {listed(ids, 5)}."
        warnings.warn(message, stacklevel=2)
    return np.where(is_odd, _GAP, "").astype(object)


def refuse_odd_sexes(stays: TableStays) -> None:
    """Reports name the groups by 0 and 1, and another site may code them otherwise."""
    if (channel := stays.demographics.get("sex")) is None:
        return
    values = stays.value[stays.channel == channel]
    # A few mistyped cells are no other coding.
    if (~np.isin(values, (0, 1))).sum() > len(values) / 20:
        found = ", ".join(f"{value:g}" for value in np.unique(values)[:5])
        raise InputError(
            f"{stays.variables[channel]!r} holds {found}. Write 0 for female and 1 for "
            "male, or write words, and leave it empty where it is unknown."
        )


def check_table(stays: TableStays, usual: Mapping[str, Any], may_be_days: bool) -> None:
    """Compares a large table as a whole with what `usual_times` found in training."""
    if len(stays) < _MANY_STAYS:
        return
    longest, median = stays.lengths.max(), usual.get("median_steps", 0)
    if may_be_days and 1 < longest < median / 8:
        raise InputError(
            f"No stay passes {longest * stays.step:,g} hours, and half of the training "
            f"stays reached {median * stays.step:,g}. Are the times hours? Give their "
            "`time_unit` (--time-unit days), or hours if they are."
        )
    counts = dict(zip(stays.variables, _stays_with_each_variable(stays), strict=True))
    if absent := [name for name in usual.get("variables", ()) if not counts[name]]:
        message = f"No stay has {listed(absent)}, which most training stays had."
        warnings.warn(message, stacklevel=2)


def by_their_times(
    stays: TableStays, usual: Mapping[str, Any], steps: int
) -> np.ndarray:
    """Each new stay's reason to get no score, or "". The model reads `steps`."""
    # Such a gap pushes the measurements before it out of what the model reads.
    limit = max(steps, 10 * usual.get("gap_steps", steps), _WEEK_HOURS / stays.step)
    longest = max(10 * usual.get("most_steps", np.inf), steps)
    causes = [stays.longest_gaps(steps) > limit, stays.lengths > longest]
    return np.select(causes, [_GAP, _TOO_LONG], "").astype(object)


def _stays_with_each_variable(stays: TableStays) -> np.ndarray:
    counts = np.zeros(len(stays.variables), int)
    for stay in range(len(stays)):
        counts[stays.measured(stay)[1]] += 1  # A repeated index counts once.
    return counts


def by_their_values(
    series: Sequence[np.ndarray],
    window: LastSteps,
    encoding: SeriesEncoding,
    channel_names: Sequence[str],
) -> np.ndarray:
    """Each stay's reason to get no score, or "".

    One far value is taken for a slip, even if it is copied from hour to hour, and the
    encoding clips it. A variable is in another unit if a stay has several values and
    all are far, or if it is far in most of the stays that have it.
    """
    low, high, floor, ceiling, stay_ceiling = _limits(encoding)
    values, masks = np.array(encoding.measured, int).reshape(-1, 2).T
    seen_count, far_count = np.zeros((2, len(series), encoding.channels), "int32")
    is_wrong = np.zeros(seen_count.shape, bool)
    for start in range(0, len(series), _STAYS_AT_ONCE):
        rows = np.arange(start, min(start + _STAYS_AT_ONCE, len(series)))
        windows = last_windows(pick(series, rows), window.steps, window.carried)
        is_new = np.diff(windows, axis=1, prepend=np.float32(0)) != 0
        # Without a mask, a value counts where it differs from the one before.
        seen = is_new.copy()
        seen[..., values] = windows[..., masks] > 0
        is_low = windows < floor
        seen_count[rows] = seen.sum(axis=1)
        far_count[rows] = (seen & (is_low | (windows > ceiling))).sum(axis=1)
        is_plausible = seen & ~is_low & (windows <= stay_ceiling)
        is_wrong[rows] = ((seen & is_new).sum(axis=1) > 1) & ~is_plausible.any(axis=1)

    is_there = seen_count > 0
    is_far = is_there & (far_count == seen_count)
    far_stays, stays = is_far.sum(axis=0), is_there.sum(axis=0)
    is_wrong |= is_far & (far_stays >= _SEVERAL_STAYS) & (2 * far_stays > stays)
    seen_count, far_count = seen_count.sum(axis=0), far_count.sum(axis=0)
    reasons = np.array([_FAR.format(name) for name in channel_names], object)
    reasons = np.where(is_wrong.any(axis=1), reasons[is_wrong.argmax(axis=1)], "")
    is_often_far = (far_count > _USUAL_SHARE * seen_count) & ~is_wrong.any(axis=0)
    if often := np.flatnonzero(is_often_far).tolist():
        first, others = often[0], listed([channel_names[i] for i in often[1:]], 10)
        warnings.warn(
            f"{far_count[first]:,} of {seen_count[first]:,} values of "
            f"{channel_names[first]!r} are far outside its training range of "
            f"{low[first]:g} to {high[first]:g}, and count as that range's end."
            + f" So do some of {others}."
            * bool(others),
            stacklevel=2,
        )
    return np.where(is_there.any(axis=1), reasons, _EMPTY)


def _limits(encoding: SeriesEncoding) -> tuple[np.ndarray, ...]:
    """Each channel's training range, and the limits beyond which a value is far.

    The last is the upper limit for a single stay.
    """
    knots, scores = map(keras.ops.convert_to_numpy, (encoding.knots, encoding.scores))
    low, high = knots[[0, -1]].astype(float)
    median = knots[np.abs(scores).argmin(axis=0), np.arange(encoding.channels)]
    # With enough patients the knots run from a score of -3 to 3. With fewer, the range
    # is widened to match.
    widening = 6 / np.maximum(scores[-1] - scores[0], 1)
    # A constant has no range, nor has a channel that was yes or no, or never measured.
    has_range = (low < high) & (scores[0] < 0)
    width = np.maximum(widening * (high - low), np.abs(high) / 10)
    margin = np.where(has_range, 2 * width, np.inf)
    # A smaller unit cannot take a positive variable far below 0, only near it.
    is_clear_of_zero = (low > 0) & (5 * low > median) & (widening < 2)
    floor = np.where(is_clear_of_zero, np.maximum(low - margin, low / 4), low - margin)
    # A skewed laboratory test can be many times its usual highest in one sick patient.
    ratio = np.maximum(high / np.maximum(low, np.abs(high) / 100 + 1e-30), 1)
    skewed = high * np.minimum(ratio**widening, 100)
    stay_ceiling = np.maximum(high + margin, skewed)
    ceiling = np.where(widening < 2, high + margin, stay_ceiling)
    return low, high, floor, ceiling, stay_ceiling
