"""The scores of multi-label predictions: micro, macro and label by label."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_caps.experiments.clinical import bootstrap

METRICS = ("auroc", "auprc", "brier")
MICRO, MACRO = AVERAGES = ("Micro average", "Macro average")


def label_frequencies(train_labels: np.ndarray, stays: int) -> np.ndarray:
    """The scores of a model that knows only how common each label is."""
    known = np.maximum((train_labels >= 0).sum(axis=0), 1)
    return np.tile((train_labels > 0).sum(axis=0) / known, (stays, 1))


def metrics_of(
    labels: np.ndarray, scores: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """`[METRICS, resamples]` of one label, or of several labels pooled."""
    brier = bootstrap.mean_score(labels, np.square(scores - labels), counts)
    return np.vstack([bootstrap.ranking_scores(labels, scores, counts), brier])


def all_metrics(
    labels: np.ndarray, scores: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """`[AVERAGES + labels, METRICS, resamples]`; the macro skips undefined labels."""
    columns = zip(labels.T, scores.T, strict=True)
    each = np.stack([metrics_of(y, p, counts) for y, p in columns])
    averages = metrics_of(labels, scores, counts), bootstrap.mean_of_defined(each)
    return np.concatenate([averages, each])


def summary(
    labels: np.ndarray, scores: np.ndarray, label_names: Sequence[str]
) -> dict[str, Any]:
    """The scores as `metrics.json` holds them. An undefined one is NaN."""
    found = all_metrics(labels, scores, bootstrap.draw_counts(len(labels), 0))
    micro, macro, *each = (
        dict(zip(METRICS, row, strict=True)) for row in found[..., 0]
    )
    for row, column in zip(each, labels.T, strict=True):
        row.update(positives=(column > 0).sum(), known=(column >= 0).sum())
    by_name = dict(zip(label_names, each, strict=True))
    return {"micro": micro, "macro": macro, "labels": by_name}
