"""The tables of how well predictions do. None has a row for a single stay."""

import copy
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import special

from keras_caps.experiments.clinical.data import splitting
from keras_caps.experiments.clinical.data.splitting import SMALLEST_GROUP
from keras_caps.experiments.clinical.report import bootstrap, scores
from keras_caps.experiments.clinical.report.risks import RATIO, predicted_over_observed
from keras_caps.experiments.clinical.report.sample import Sample
from keras_caps.experiments.runs.errors import InputError

RESAMPLES = 1000
EVERYONE = "treat everyone"
_INTERVAL = ["value", "low", "high"]
_CURVE = np.arange(1, 96) / 100


def check_threshold(threshold: float | None, has_risks: bool) -> None:
    if threshold is not None and not 0 < threshold < 1:
        raise InputError(
            f"`threshold` must be a risk between 0 and 1. Received: {threshold!r}"
        )
    if threshold is not None and not has_risks:
        raise InputError("There is no use for a threshold: every label is a number.")


class Assessment:
    """Every interval comes from the same resamples, which draw whole patients.

    Args:
        sample: The cohort.
        rows: The stays that were held out.
        predictions: Theirs, by model. The first is the model that the report is on.
        threshold: The risk from which a stay counts as flagged; by default, each
            label's frequency.
        resamples: The number of bootstrap samples.
    """

    def __init__(
        self,
        sample: Sample,
        rows: np.ndarray,
        predictions: Mapping[str, np.ndarray],
        threshold: float | None = None,
        resamples: int = RESAMPLES,
    ) -> None:
        self.sample, self.rows, self.predictions = sample, rows, predictions
        self.model, self.threshold = next(iter(predictions)), threshold
        self.labels, self.kinds = sample.labels[rows], sample.kinds
        self.known = self.kinds.is_known(self.labels)
        self.patients = splitting.patient_numbers(sample.stays.iloc[rows])
        self.resamples = resamples
        self._counts = bootstrap.draw_patients(self.patients, resamples)

    def with_predictions(self, predictions: Mapping[str, np.ndarray]) -> Self:
        other = copy.copy(self)
        other.predictions = predictions
        return other

    def has_enough(self, column: int, among: Any = True) -> bool:
        """Whether enough patients have the label, and enough do not."""
        known, values = self.known[:, column] & among, self.labels[:, column]
        sides = [known & (values > 0), known & (values == 0)]
        sides = [known] if self.kinds.is_number[column] else sides
        return all(len(set(self.patients[side])) >= SMALLEST_GROUP for side in sides)

    def _risks(self, columns: list[int]) -> list[int]:
        return [i for i in columns if i in self.kinds.risks and self.has_enough(i)]

    def _metrics(self, found: np.ndarray) -> Iterator[tuple[str, str, np.ndarray]]:
        labels, counts, kinds = self.labels, self._counts, self.kinds
        for i in self.sample.columns:
            each = self._of_label(i, found, slice(None))
            if self._risks([i]):
                each |= _calibration(labels[:, i], found[:, i], counts)
            yield from ((kinds.names[i], *pair) for pair in each.items())
        for name, columns in kinds.classes.items():
            if columns[0] in self.sample.columns:
                pair = labels[:, columns], found[:, columns]
                yield name, "accuracy", scores.accuracy(*pair, counts)
        if len(risks := [i for i in self.sample.columns if i in kinds.risks]) > 1:
            pooled = scores.all_metrics(labels[:, risks], found[:, risks], counts)
            for average, values in zip(scores.AVERAGES, pooled, strict=False):
                for metric, value in zip(scores.METRICS, values, strict=True):
                    yield average, metric, value

    def _of_label(self, i: int, found: np.ndarray, rows: Any) -> dict[str, np.ndarray]:
        given = self.labels[rows, i], found[rows, i], self._counts[rows]
        if self.kinds.is_number[i]:
            return scores.number_metrics(*given)
        return dict(zip(scores.METRICS, scores.metrics_of(*given), strict=True))

    def performance(self) -> pd.DataFrame:
        """Each score, and as `lead` the first model's less this one's."""
        rows = []
        first: dict[tuple[str, str], np.ndarray] = {}
        for model, found in self.predictions.items():
            for label, metric, values in self._metrics(found):
                lead = first.setdefault((label, metric), values) - values
                intervals = (*_interval(values), *_interval(lead))
                rows.append((model, label, metric, *intervals))
        leads = ["lead", "lead_low", "lead_high"]
        table = pd.DataFrame(
            rows, None, ["model", "label", "metric", *_INTERVAL, *leads]
        )
        table.loc[table["model"] == self.model, leads] = np.nan
        return table

    def calibration_bins(self) -> pd.DataFrame:
        """Up to ten bins of equal size: mean risks, or a number's medians."""
        rows = []
        for i, (model, found) in itertools.product(
            filter(self.has_enough, self.sample.leading), self.predictions.items()
        ):
            pairs = np.stack([found[:, i], self.labels[:, i]], 1)[self.known[:, i]]
            # Not by label where predictions tie, as the stays' own order might be.
            pairs = np.random.default_rng(0).permutation(pairs)
            bins = max(1, min(10, len(pairs) // (2 * SMALLEST_GROUP)))
            middle: Any = np.median if self.kinds.is_number[i] else np.mean
            for part in np.array_split(pairs[pairs[:, 0].argsort(kind="stable")], bins):
                rows.append((model, self.kinds.names[i], *middle(part, 0), len(part)))
        columns = ["model", "label", "predicted", "observed", "stays"]
        return pd.DataFrame(rows, columns=columns)

    def decision_curve(self) -> pd.DataFrame:
        """The net benefit of Vickers and Elkin (2006), at each threshold."""
        rows = []
        for i in self._risks(self.sample.leading):
            known = self.known[:, i]
            is_case = self.labels[known, i] > 0
            risks = {
                model: found[known, i] for model, found in self.predictions.items()
            }
            risks[EVERYONE] = np.ones(len(is_case))
            for (model, risk), threshold in itertools.product(risks.items(), _CURVE):
                worth = np.where(is_case, 1, -threshold / (1 - threshold))
                benefit = (worth * (risk >= threshold)).mean()
                rows.append((model, self.kinds.names[i], threshold, benefit))
        return pd.DataFrame(rows, None, ["model", "label", "threshold", "net_benefit"])

    def at_threshold(self) -> pd.DataFrame:
        rows = []
        for i, (model, found) in itertools.product(
            self._risks(self.sample.columns), self.predictions.items()
        ):
            known, is_case = self.known[:, i], self.labels[:, i] > 0
            threshold = self.threshold or float(f"{is_case[known].mean():.2g}")
            flagged = found[:, i] >= threshold
            for metric, (hits, among) in {
                "flagged": (flagged, known),
                "sensitivity": (flagged, is_case),
                "specificity": (~flagged, ~is_case),
                "ppv": (is_case, flagged),
                "npv": (~is_case, ~flagged),
            }.items():
                counted = np.where(known & among, 1, -1)
                share = bootstrap.mean_score(counted, hits, self._counts)
                if (counted > 0).sum() < SMALLEST_GROUP:
                    share *= np.nan
                name = self.kinds.names[i]
                rows.append((model, name, threshold, metric, *_interval(share)))
        columns = ["model", "label", "threshold", "metric", *_INTERVAL]
        return pd.DataFrame(rows, columns=columns)

    def subgroup_scores(self) -> pd.DataFrame:
        """The first model's. A group with too few cases has a row, and no score."""
        rows, found = [], self.predictions[self.model]
        groups = self.sample.groups().items()
        for i, (group, members) in itertools.product(self.sample.leading, groups):
            among = members[self.rows] & self.known[:, i]
            if among.sum() < SMALLEST_GROUP:
                continue
            is_number, has_enough = self.kinds.is_number[i], self.has_enough(i, among)
            each = self._of_label(i, found, among)
            cases = np.nan
            if has_enough and not is_number:
                cases = (self.labels[among, i] > 0).sum()
                given = self.labels[among, i], found[among, i], self._counts[among]
                each |= _calibration(*given)
            for metric in ("mae", "spearman") if is_number else ("auroc", RATIO):
                estimate = _interval(each[metric]) if has_enough else (np.nan,) * 3
                name = self.kinds.names[i]
                rows.append((name, group, among.sum(), cases, metric, *estimate))
        columns = ["label", "group", "stays", "cases", "metric", *_INTERVAL]
        return pd.DataFrame(rows, columns=columns)


def _interval(values: np.ndarray) -> tuple[float, ...]:
    return tuple(bootstrap.interval(values).values())


def _calibration(
    labels: np.ndarray, risks: np.ndarray, counts: np.ndarray
) -> dict[str, np.ndarray]:
    known = labels >= 0
    return {
        RATIO: predicted_over_observed(labels[:, None], risks[:, None], counts)[0],
        "calibration_slope": _slope(labels[known], risks[known], counts[known]),
    }


def _slope(labels: np.ndarray, risks: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """That of a logistic regression on the risks' logits, as `[resamples]`."""
    logits = special.logit(np.clip(risks.astype(float), 1e-7, 1 - 1e-7))
    cases, others = logits[labels > 0], logits[labels == 0]
    if cases.min() >= others.max() or cases.max() <= others.min():
        return np.full(counts.shape[1], np.nan)  # No finite line fits best.
    x, line = np.stack([np.ones(len(logits)), logits - logits.mean()], 1), np.zeros(2)
    for _ in range(30):
        fitted = special.expit(x @ line)
        curvature = (x.T * (fitted * (1 - fitted))) @ x
        pull = np.linalg.pinv(curvature) @ (x.T * (labels - fitted))  # [2, stays]
        line += pull.sum(axis=1)
    # One step of Newton's from this line stands in for each resample's own fit.
    return line[1] + pull[1] @ counts
