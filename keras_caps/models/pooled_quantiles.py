"""Quantiles that may be shared, since none of them is one patient's value."""

from typing import Any

import numpy as np

# Nothing that is meant to be shared may describe fewer patients than this.
SMALLEST_GROUP = 10


def pooled_quantiles(
    values: np.ndarray, patients: Any, levels: Any, smallest_group: int = SMALLEST_GROUP
) -> np.ndarray:
    """The distinct quantiles at the rising `levels`, each a mean over a group.

    A group is one value each of the `smallest_group` patients around the quantile. No
    value is in two groups, so levels that lie close together give one quantile, and
    too few patients give none. With groups of 1, these are the nearest values.

    Args:
        values: `[count]`, without NaN.
        patients: Whose each value is, or None if each is another patient's.
        levels: From 0 to 1.
        smallest_group: The patients in a group.
    """
    order = np.argsort(values, kind="stable")
    values = values[order]
    patients = order if patients is None else np.asarray(patients)[order]
    from_the_top = _first_of_each(patients[::-1], smallest_group)
    if len(from_the_top) < smallest_group:
        return values[:0]
    last_start, unused, means = len(values) - 1 - from_the_top[-1], 0, []
    for level in levels:
        middle = round(level * (len(values) - 1))
        start = min(max(middle - smallest_group // 2, 0), last_start)
        if start >= unused:
            group = start + _first_of_each(patients[start:], smallest_group)
            means.append(values[group].mean(dtype=float))
            unused = group[-1] + 1
    return np.unique(np.array(means, np.result_type(values, "float32")))


def pooled_quantile(values: np.ndarray, patients: Any, level: float) -> float:
    """One such quantile, or NaN if there are too few patients."""
    return float(next(iter(pooled_quantiles(values, patients, [level])), np.nan))


def _first_of_each(patients: np.ndarray, count: int) -> np.ndarray:
    """Where the first `count` different patients first appear."""
    size = 4 * count
    while True:
        places = np.sort(np.unique(patients[:size], return_index=True)[1])
        if len(places) >= count or size >= len(patients):
            return places[:count]
        size *= 4
