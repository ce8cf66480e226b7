"""How often each variable is measured and how high it is, to compare two cohorts."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import pandas as pd

from keras_caps.experiments.clinical.data.windows import last_windows
from keras_caps.experiments.runs.run_folder import plain
from keras_caps.models.pooled_quantiles import pooled_quantile
from keras_caps.models.series_encoding import SeriesEncoding

_STAYS_AT_ONCE = 512


def stay_means(
    series: Sequence[np.ndarray],
    steps: int,
    carried: Sequence[Sequence[int]],
    encoding: SeriesEncoding,
) -> np.ndarray:
    """`[stays, variables]`: the mean of what was measured in the window, or NaN."""
    values, masks = np.array(encoding.measured, int).reshape(-1, 2).T
    means = []
    for start in range(0, len(series), _STAYS_AT_ONCE):
        windows = last_windows(series[start : start + _STAYS_AT_ONCE], steps, carried)
        observed = windows[..., masks] > 0
        count = observed.sum(axis=1)
        total = (windows[..., values] * observed).sum(axis=1, dtype=float)
        means.append(total / np.where(count > 0, count, np.nan))
    return np.concatenate(means)


def profile(
    means: np.ndarray, encoding: SeriesEncoding, patients: np.ndarray | None = None
) -> pd.DataFrame:
    """A row for each variable. `score` and `spread` are on the encoding's scale.

    The `median` is a mean over a group of the stays' `patients`, or NaN for too few.
    """
    patients = np.arange(len(means)) if patients is None else patients
    medians = [
        pooled_quantile(column[~np.isnan(column)], patients[~np.isnan(column)], 0.5)
        for column in means.T
    ]
    scaled = pd.DataFrame(means, copy=True)
    for i, (knots, scores) in enumerate(_scales(encoding)):
        scaled[i] = np.interp(means[:, i], knots, scores)
    columns = {
        "measured": scaled.notna().mean(),
        "median": medians,
        "score": scaled.mean(),
        "spread": scaled.std(ddof=0),
    }
    return pd.DataFrame(columns)


def as_stored(
    means: np.ndarray, encoding: SeriesEncoding, patients: np.ndarray | None = None
) -> dict[str, list[Any]]:
    """The profile as JSON values, with nothing on a variable that few patients have."""
    found = profile(means, encoding, patients)
    found.loc[found["median"].isna() & (found["measured"] > 0)] = np.nan
    return plain(found.to_dict("list"))


def of_training(
    stored: Mapping[str, list[float]] | None, encoding: SeriesEncoding
) -> pd.DataFrame:
    """A model of version 0.1 has stored none, and its quantiles stand in for it."""
    if stored:
        return pd.DataFrame({k: list(v) for k, v in stored.items()}, dtype=float)
    rows = [
        (np.nan, np.interp(0, scores, knots), 0, 1)
        if scores[0] < 0
        else (np.nan,) * 4  # It is yes or no, or a constant.
        for knots, scores in _scales(encoding)
    ]
    return pd.DataFrame(rows, columns=["measured", "median", "score", "spread"])


def medians(encoding: SeriesEncoding) -> np.ndarray:
    """Each variable's median in training. That of a yes-or-no one counts as 0."""
    return np.array([np.interp(0, s, k) for k, s in _scales(encoding)], "float32")


def _scales(encoding: SeriesEncoding) -> list[tuple[np.ndarray, np.ndarray]]:
    knots, scores = map(keras.ops.convert_to_numpy, (encoding.knots, encoding.scores))
    return [(knots[:, value], scores[:, value]) for value, _ in encoding.measured]
