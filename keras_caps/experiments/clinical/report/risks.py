"""From a trained network's scores to risks that match the cases that occur."""

from typing import Any

import numpy as np
from scipy import special, stats

from keras_caps.experiments.clinical.data.label_kinds import LabelKinds
from keras_caps.experiments.clinical.report import bootstrap
from keras_caps.experiments.clinical.report.sample import are_many
from keras_caps.experiments.clinical.report.scores import summary
from keras_caps.models.recalibration import fit_lines, logits_of

RATIO = "predicted_over_observed"
# A count of 100 has a standard error of 10%. Fewer cases give too rough a frequency.
_ENOUGH_CASES = 100
_SAME_FREQUENCY_LEVEL = 0.01


def calibration_lines(
    scores: np.ndarray, train: np.ndarray, held: np.ndarray, kinds: LabelKinds
) -> np.ndarray:
    """The lines that recalibrate a model's `scores` of the validation stays.

    `train` and `held` are the labels of the training and the validation stays.
    """
    train, held = kinds.without_numbers(train), kinds.without_numbers(held)
    return fit_lines(scores, held, rare_frequencies(train, held))


def default_thresholds(
    train: np.ndarray, held: np.ndarray, kinds: LabelKinds, patients: np.ndarray
) -> dict[str, float]:
    """Each risk's frequency, as `calibration_lines` takes it, to two digits.

    `patients` are those of `train` and then of `held`. A label that few of them have,
    or few lack, gets no threshold.
    """
    both, rare = np.concatenate([train, held]), rare_frequencies(train, held)
    thresholds = {}
    for i in kinds.risks:
        if all(are_many(patients[both[:, i] == answer]) for answer in (0, 1)):
            has_both = {0, 1} <= {*held[:, i]} and np.isnan(rare[i])
            answers = (held if has_both else both)[:, i]
            frequency = float(f"{answers[answers >= 0].mean():.2g}")
            thresholds[kinds.names[i]] = min(frequency, 0.99)
    return thresholds


def along(lines: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """What recalibration by `fit_lines` makes of `scores`."""
    return special.expit(lines[0] * logits_of(scores) + lines[1])


def summary_with_ratios(
    labels: np.ndarray, risks: np.ndarray, kinds: LabelKinds
) -> dict[str, Any]:
    """What `metrics.json` holds under `test`."""
    found = summary(labels, risks, kinds.names, kinds.kinds)
    ratios = predicted_over_observed(labels, risks, np.ones((len(labels), 1)))
    for i in kinds.risks:
        found["labels"][kinds.names[i]][RATIO] = ratios[i, 0]
    return found


def rare_frequencies(train: np.ndarray, held: np.ndarray) -> np.ndarray:
    """The frequency in both splits of each label with few cases in `held`, else NaN.

    It is NaN too where the splits disagree, as they do if training was oversampled.
    """
    found = np.full(train.shape[1], np.nan)
    for label, columns in enumerate(zip(train.T, held.T, strict=True)):
        table = np.array([[(y == 1).sum(), (y == 0).sum()] for y in columns])
        is_rare = 0 < table[1].min() < _ENOUGH_CASES
        if is_rare and stats.fisher_exact(table).pvalue > _SAME_FREQUENCY_LEVEL:
            found[label] = table[:, 0].sum() / table.sum()
    return found


def predicted_over_observed(
    labels: np.ndarray, risks: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """The sum of the risks over the number of cases, as `[labels, resamples]`."""
    predicted, observed = (
        np.array(
            [
                bootstrap.mean_score(*pair, counts)
                for pair in zip(labels.T, x.T, strict=True)
            ]
        )
        for x in (risks, labels)
    )
    return predicted / np.where(observed > 0, observed, np.nan)
