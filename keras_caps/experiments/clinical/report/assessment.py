"""The tables of how well predictions do. None has a row for a single stay."""

import copy
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
import pandas as pd

from keras_caps.experiments.clinical.data import splitting
from keras_caps.experiments.clinical.data.label_tables import EXISTING_SCORE
from keras_caps.experiments.clinical.data.splitting import SMALLEST_GROUP
from keras_caps.experiments.clinical.report import bootstrap, scores
from keras_caps.experiments.clinical.report.risks import RATIO, predicted_over_observed
from keras_caps.experiments.clinical.report.sample import Sample, are_many, equal_bins
from keras_caps.experiments.clinical.report.slope import calibration_slope
from keras_caps.experiments.runs.errors import InputError
from keras_caps.models.pooled_quantiles import pooled_quantile

RESAMPLES = 1000
EVERYONE = "treat everyone"
_INTERVAL = ["value", "low", "high"]
_LEAD = ["lead", "lead_low", "lead_high"]
_OF_RANKING = ("auroc", "auprc")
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
        predictions: Those stays' predictions, by model. The report is on the first.
        thresholds: By label, the risk from which a stay counts as flagged.
        resamples: The number of bootstrap samples.
    """

    def __init__(
        self,
        sample: Sample,
        rows: np.ndarray,
        predictions: Mapping[str, np.ndarray],
        thresholds: Mapping[str, float] | None = None,
        resamples: int = RESAMPLES,
    ) -> None:
        self.sample, self.rows, self.predictions = sample, rows, predictions
        self.model, self.thresholds = next(iter(predictions)), thresholds or {}
        self._rankings: Mapping[str, np.ndarray] = {}
        self.labels, self.kinds = sample.labels[rows], sample.kinds
        self.known = self.kinds.is_known(self.labels)
        self.patients = splitting.patient_numbers(sample.stays.iloc[rows])
        self.resamples = resamples
        self._counts = bootstrap.draw_patients(self.patients, resamples)

    def with_predictions(
        self, predictions: Mapping[str, np.ndarray], rankings: Mapping[str, np.ndarray]
    ) -> Self:
        """The same stays with other predictions.

        For a model among `rankings`, AUROC and AUPRC are taken from there instead.
        """
        other = copy.copy(self)
        other.predictions, other._rankings = predictions, rankings
        return other

    def has_enough(self, column: int, among: Any = True) -> bool:
        """Whether enough patients have the label, and enough do not."""
        known, values = self.known[:, column] & among, self.labels[:, column]
        sides = [known & (values > 0), known & (values == 0)]
        sides = [known] if self.kinds.is_number[column] else sides
        return all(are_many(self.patients[side]) for side in sides)

    def too_few(self) -> set[str]:
        """The labels and averages whose scores would describe too few patients."""
        kinds = self.kinds
        names = {name for i, name in enumerate(kinds.names) if not self.has_enough(i)}
        pooled = kinds.classes | dict.fromkeys(scores.AVERAGES, kinds.risks)
        for name, columns in pooled.items():
            if not are_many(self.patients[self.known[:, columns].any(axis=1)]):
                names.add(name)
        return names

    def _risks(self, columns: list[int]) -> list[int]:
        return [i for i in columns if i in self.kinds.risks and self.has_enough(i)]

    def _metrics(self, found: np.ndarray) -> Iterator[tuple[str, str, np.ndarray]]:
        labels, counts, kinds = self.labels, self._counts, self.kinds
        for i in self.sample.columns:
            each = self._of_label(i, found, slice(None))
            if self._risks([i]):
                given = labels[:, i], found[:, i], counts
                each[RATIO] = _ratio(*given)
                each["calibration_slope"] = calibration_slope(*given)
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
        """Each model's scores, and as `lead` the first model's score less its own."""
        rows = []
        first: dict[tuple[str, str], np.ndarray] = {}
        for model, found in self.predictions.items():
            each = {(label, metric): x for label, metric, x in self._metrics(found)}
            if model in self._rankings:
                for label, metric, values in self._metrics(self._rankings[model]):
                    if metric in _OF_RANKING:
                        each[label, metric] = values
            for (label, metric), values in each.items():
                lead = first.setdefault((label, metric), values) - values
                intervals = (*_interval(values), *_interval(lead))
                rows.append((model, label, metric, *intervals))
        columns = ["model", "label", "metric", *_INTERVAL, *_LEAD]
        table = pd.DataFrame(rows, columns=columns)
        table.loc[table["model"] == self.model, _LEAD] = np.nan
        return table

    def existing_scores(self) -> pd.DataFrame:
        """Each existing score beside the models, on the stays that have that score.

        It is judged on the first label. `lead` is a model's result less the score's.
        """
        rows: list[tuple[Any, ...]] = []
        i = self.sample.columns[0]
        metric = "spearman" if self.kinds.is_number[i] else "auroc"
        chance = 0 if self.kinds.is_number[i] else 0.5
        for column, cells in self.sample.stays.iloc[self.rows].items():
            if not str(column).startswith(EXISTING_SCORE):
                continue
            name = str(column).removeprefix(EXISTING_SCORE)
            values = np.repeat(cells.to_numpy(float)[:, None], self.labels.shape[1], 1)
            among = self.known[:, i] & cells.notna().to_numpy()
            if not self.has_enough(i, among):
                rows.append((name, self.kinds.names[i], np.nan, name, metric))
                continue
            own, title = self._of_label(i, values, among)[metric], name
            if own[0] < chance:
                # Some scores, such as the Glasgow coma score, fall as the risk rises.
                own, title = 2 * chance - own, f"{name}, reversed"
            key = name, self.kinds.names[i], among.sum()
            rows.append((*key, title, metric, *_interval(own)))
            for model, found in {**self.predictions, **self._rankings}.items():
                result = self._of_label(i, found, among)[metric]
                intervals = *_interval(result), *_interval(result - own)
                rows.append((*key, model, metric, *intervals))
        columns = ["score", "label", "stays", "model", "metric", *_INTERVAL, *_LEAD]
        padded = [(*row, *[np.nan] * (len(columns) - len(row))) for row in rows]
        return pd.DataFrame(padded, columns=columns)

    def calibration_bins(self) -> pd.DataFrame:
        """Up to ten bins of equal size: mean risks, or a number's medians."""
        rows = []
        for i, (model, found) in itertools.product(
            filter(self.has_enough, self.sample.leading), self.predictions.items()
        ):
            # Shuffling keeps tied predictions from being in the order of their labels.
            order = np.random.default_rng(0).permutation(
                np.flatnonzero(self.known[:, i])
            )
            order = order[found[order, i].argsort(kind="stable")]
            most = max(1, min(10, len(order) // (2 * SMALLEST_GROUP)))
            for part in np.array_split(order, equal_bins(self.patients[order], most)):
                middles = (
                    pooled_quantile(x[part, i], self.patients[part], 0.5)
                    if self.kinds.is_number[i]
                    else x[part, i].mean()
                    for x in (found, self.labels)
                )
                rows.append((model, self.kinds.names[i], *middles, len(part)))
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
        columns = self._risks(self.sample.columns)
        columns = [i for i in columns if self.kinds.names[i] in self.thresholds]
        for i, (model, found) in itertools.product(columns, self.predictions.items()):
            known, is_case = self.known[:, i], self.labels[:, i] > 0
            threshold = self.thresholds[self.kinds.names[i]]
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
                if not are_many(self.patients[counted > 0]):
                    share *= np.nan
                name = self.kinds.names[i]
                rows.append((model, name, threshold, metric, *_interval(share)))
        names = ["model", "label", "threshold", "metric", *_INTERVAL]
        return pd.DataFrame(rows, columns=names)

    def subgroup_scores(self) -> pd.DataFrame:
        """The first model's scores. A group with too few cases has an empty row."""
        rows, found = [], self.predictions[self.model]
        groups = self.sample.groups().items()
        for i, (group, members) in itertools.product(self.sample.leading, groups):
            among = members[self.rows] & self.known[:, i]
            if not are_many(self.patients[among]):
                continue
            is_number, has_enough = self.kinds.is_number[i], self.has_enough(i, among)
            each = self._of_label(i, found, among)
            cases = np.nan
            if has_enough and not is_number:
                cases = (self.labels[among, i] > 0).sum()
                given = self.labels[among, i], found[among, i], self._counts[among]
                each[RATIO] = _ratio(*given)
            for metric in ("mae", "spearman") if is_number else ("auroc", RATIO):
                estimate = _interval(each[metric]) if has_enough else (np.nan,) * 3
                name = self.kinds.names[i]
                rows.append((name, group, among.sum(), cases, metric, *estimate))
        columns = ["label", "group", "stays", "cases", "metric", *_INTERVAL]
        return pd.DataFrame(rows, columns=columns)


def _interval(values: np.ndarray) -> tuple[float, ...]:
    return tuple(bootstrap.interval(values).values())


def _ratio(labels: np.ndarray, risks: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return predicted_over_observed(labels[:, None], risks[:, None], counts)[0]
