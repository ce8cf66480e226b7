"""The scores of predictions: of risks micro, macro and one by one, and of numbers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import stats

from keras_caps.experiments.clinical.data.label_kinds import LabelKinds
from keras_caps.experiments.clinical.report import bootstrap

METRICS = ("auroc", "auprc", "brier")
MICRO, MACRO = AVERAGES = ("Micro average", "Macro average")


def label_frequencies(train_labels: np.ndarray, stays: int) -> np.ndarray:
    """The scores of a model that knows only how common each label is."""
    known = np.maximum((train_labels >= 0).sum(axis=0), 1)
    return np.tile(train_labels.clip(0).sum(axis=0, dtype=float) / known, (stays, 1))


def cross_entropy(labels: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Each label's cross-entropy, clipped as in Keras; 0 where it is unknown."""
    yes, no = (-np.log(np.clip(p.astype(float), 1e-7, 1)) for p in (scores, 1 - scores))
    return (labels * yes + (1 - labels) * no) * (labels >= 0)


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


def accuracy(labels: np.ndarray, scores: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """How often the likeliest of one label's classes is right, as `[resamples]`."""
    is_right = labels.argmax(axis=1) == scores.argmax(axis=1)
    return bootstrap.mean_score(labels[:, 0], is_right, counts)


def number_metrics(
    values: np.ndarray, found: np.ndarray, counts: np.ndarray
) -> dict[str, np.ndarray]:
    """Each as `[resamples]`. The ranks are those of the data as it is."""
    known = ~np.isnan(values)
    values, found, counts = values[known].astype(float), found[known], counts[known]
    x, y = (stats.rankdata(part) - (len(part) + 1) / 2 for part in (values, found))
    terms = np.stack(
        [abs(found - values), (found - values) ** 2, x, y, x * x, y * y, x * y]
    )
    drawn = counts.sum(axis=0)
    mae, mse, x, y, xx, yy, xy = terms @ counts / np.where(drawn > 0, drawn, np.nan)
    spread = (xx - x * x) * (yy - y * y)
    spearman = (xy - x * y) / np.sqrt(np.where(spread > 1e-9, spread, np.nan))
    return {"mae": mae, "rmse": np.sqrt(mse), "spearman": spearman}


def summary(
    labels: np.ndarray,
    scores: np.ndarray,
    label_names: Sequence[str],
    kinds: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """The scores as `metrics.json` holds them. An undefined one is NaN."""
    columns = LabelKinds(label_names, kinds)
    once, risks = bootstrap.draw_counts(len(labels), 0), columns.risks
    found = np.full((len(AVERAGES), len(METRICS), 1), np.nan)
    if risks:
        found = all_metrics(labels.take(risks, 1), scores.take(risks, 1), once)
    micro, macro, *each = (
        dict(zip(METRICS, row, strict=True)) for row in found[..., 0]
    )
    for row, column in zip(each, labels.T[risks], strict=True):
        row.update(positives=(column > 0).sum(), known=(column >= 0).sum())
    by_name = {label_names[i]: row for i, row in zip(risks, each, strict=True)}
    result: dict[str, Any] = {"micro": micro, "macro": macro, "labels": by_name}
    known = columns.is_known(labels).sum(axis=0)
    for name, own in columns.classes.items():
        right = accuracy(labels[:, own], scores[:, own], once)[0]
        row = {"accuracy": right, "known": known[own[0]]}
        result.setdefault("classes", {})[name] = row
    for i in columns.numbers:
        errors = number_metrics(labels[:, i], scores[:, i], once)
        row = {metric: value[0] for metric, value in errors.items()}
        result.setdefault("numbers", {})[label_names[i]] = row | {"known": known[i]}
    return result
