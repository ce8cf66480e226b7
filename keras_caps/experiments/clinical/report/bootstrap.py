"""Scores under the bootstrap, for every resample at once.

A resample is a column of counts: how often each stay was drawn. The scores are
sorted once, and all resamples then share one sparse product and a running sum.
Every function takes `labels` in which a value below 0 means unknown, and gives NaN
for a resample in which its score is undefined.
"""

import numpy as np
from scipy import sparse

# The most array elements that one block of resamples may take.
_BLOCK = 2**21


def draw_counts(stays: int, resamples: int, seed: int = 0) -> np.ndarray:
    """`[stays, 1 + resamples]` counts. Column 0 is all ones: the data as it is."""
    generator = np.random.default_rng(seed)
    counts = np.ones((stays, 1 + resamples), "float32")
    for column in range(1, 1 + resamples):
        drawn = generator.integers(stays, size=stays)
        counts[:, column] = np.bincount(drawn, minlength=stays)
    return counts


def draw_patients(patients: np.ndarray, resamples: int) -> np.ndarray:
    """`draw_counts` of stays, by drawing their `patients`, which count from 0."""
    return draw_counts(patients.max() + 1, resamples)[patients]


def ranking_scores(
    labels: np.ndarray, scores: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """AUROC and AUPRC (average precision) as `[2, resamples]`.

    `labels` and `scores` are `[stays]`, or `[stays, labels]` for the micro average.
    """
    known = labels >= 0
    stay, score, positive = np.nonzero(known)[0], scores[known], labels[known] > 0
    result = np.full((2, counts.shape[1]), np.nan)
    if positive.all() or not positive.any():
        return result

    # Only the positives' scores are thresholds. A case's rung is the first, from
    # the top, that it reaches; the rung after the last holds those that reach none.
    thresholds = np.unique(-score[positive])
    rung = thresholds.searchsorted(-score)
    tied = thresholds.searchsorted(-score, "right") > rung

    def tally(cases: np.ndarray) -> sparse.csr_array:
        ones = np.ones(cases.sum(), counts.dtype)
        shape = (len(thresholds) + 1, len(counts))
        return sparse.csr_array((ones, (rung[cases], stay[cases])), shape)

    positives, negatives, ties = map(tally, (positive, ~positive, ~positive & tied))
    width = max(1, _BLOCK // len(thresholds))
    for start in range(0, counts.shape[1], width):
        block = np.ascontiguousarray(counts[:, start : start + width])
        hits = positives @ block  # [rungs, resamples]
        true = np.cumsum(hits, axis=0)
        false = np.cumsum(negatives @ block, axis=0)
        misordered = _total(hits * (false - (ties @ block) / 2))
        precision = _total(hits * (true / np.maximum(true + false, 1)))
        cases = np.where(true[-1] * false[-1] > 0, true[-1], np.nan).astype(float)
        result[0, start : start + width] = 1 - misordered / (cases * false[-1])
        result[1, start : start + width] = precision / cases
    return result


def mean_score(labels: np.ndarray, costs: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The mean of `costs` over the known labels, as `[resamples]`."""
    known = (labels >= 0).reshape(len(labels), -1)
    costs = np.where(known, costs.reshape(known.shape), 0)
    totals, cases = np.stack([costs.sum(axis=1), known.sum(axis=1)]) @ counts
    return totals / np.where(cases > 0, cases, np.nan)


def mean_of_defined(values: np.ndarray, axis: int = 0) -> np.ndarray:
    """Like `np.nanmean`, without its warning where nothing is defined."""
    defined = np.isfinite(values).sum(axis=axis)
    return np.nansum(values, axis=axis) / np.where(defined > 0, defined, np.nan)


def mean_over_seeds(values: np.ndarray, seed: int) -> np.ndarray:
    """Averages `[seeds, ..., 1 + resamples]` over seeds, which are resampled too.

    An interval then covers the luck of the training as well as of the test set.
    """
    counts = draw_counts(len(values), values.shape[-1] - 1, seed).astype(float)
    return np.einsum("s...r,sr->...r", values, counts) / len(values)


def interval(values: np.ndarray) -> dict[str, float]:
    """The estimate, column 0, and the 95% percentile interval of the rest."""
    resampled = values[1:][np.isfinite(values[1:])]
    defined = len(resampled) > 0 and np.isfinite(values[0])
    low, high = np.percentile(resampled, [2.5, 97.5]) if defined else (np.nan, np.nan)
    return {"value": float(values[0]), "low": float(low), "high": float(high)}


def _total(values: np.ndarray) -> np.ndarray:
    return values.sum(axis=0, dtype="float64")
