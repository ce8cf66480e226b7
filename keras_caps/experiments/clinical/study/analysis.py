"""Turns a study's runs into its tables. No table has a row for a single stay."""

import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from keras_caps.experiments.clinical.data.cohort import Cohort
from keras_caps.experiments.clinical.data.splitting import SMALLEST_GROUP, patients_in
from keras_caps.experiments.clinical.data.windows import last_windows
from keras_caps.experiments.clinical.phenotyping_fit import label_weights
from keras_caps.experiments.clinical.report import bootstrap, scores
from keras_caps.experiments.clinical.report.assessment import Assessment
from keras_caps.experiments.clinical.report.risks import predicted_over_observed
from keras_caps.experiments.clinical.report.sample import Sample, are_many, equal_bins
from keras_caps.experiments.clinical.study import pose_analysis
from keras_caps.experiments.clinical.study.runs import Run
from keras_caps.experiments.runs.errors import InputError
from keras_caps.models.summaries import SUMMARIES

# The methods of `Analysis` that give a table, and the names of their files.
TABLES = (
    "scores", "differences", "runs", "curves", "sweep", "reliability", "subgroups",
    "calibration", "pose_shares", "pose_correlations",
)  # fmt: skip
_INTERVAL = ["value", "low", "high"]
UNTESTED = "not tested"
_TOO_FEW = f"The test split has fewer than {SMALLEST_GROUP} patients."


def check_labels(cohort: Cohort) -> None:
    if numbers := [cohort.label_names[i] for i in cohort.kinds.numbers]:
        raise InputError(
            f"The paper's claims are about risks, and {numbers[0]!r} is a number. "
            f"Leave it out (--kinds {numbers[0]}=ignore), or use the job phenotyping."
        )
    if taken := [name for name in cohort.label_names if name in scores.AVERAGES]:
        raise InputError(
            f"The report has a row {taken[0]!r} of its own. Rename that label."
        )


def headline_targets(cohort: Cohort) -> dict[str, Any]:
    """The primary label, if there is one, and all labels pooled, with their columns."""
    pooled = {scores.MICRO: slice(None)}
    if cohort.primary_label is None:
        return pooled
    return {
        cohort.primary_label: cohort.label_names.index(cohort.primary_label)
    } | pooled


class Analysis:
    """Every statistic is a mean over seeds, on resamples that all models share."""

    def __init__(
        self,
        cohort: Cohort,
        trained: dict[str, list[Run]],
        swept: dict[tuple[str, float], list[Run]],
        settings: dict[str, Any],
        resamples: int,
    ) -> None:
        self.cohort, self.trained = cohort, trained
        self._swept, self._steps = swept, settings["steps"]
        self.targets = [*scores.AVERAGES, *cohort.label_names]
        self._labels = labels = cohort.test.labels
        self._weights = label_weights(cohort, settings["primary_weight"])
        self._patients = patients_in(cohort.stays, "test")
        self._counts = counts = bootstrap.draw_patients(self._patients, resamples)

        # By model: [seeds, targets, metrics, resamples], then without the seeds.
        self._by_seed = {
            arm: np.stack([scores.all_metrics(labels, r.final, counts) for r in runs])
            for arm, runs in trained.items()
        }
        self.final = {
            arm: over_seeds(arm, found) for arm, found in self._by_seed.items()
        }
        self._curve_arms = [
            arm
            for arm, runs in trained.items()
            if arm not in ("logistic", "spread") and all(run.history for run in runs)
        ]
        # By model and rate: the validation loss, [resamples].
        held = cohort.validation.labels
        held_counts = bootstrap.draw_patients(
            patients_in(cohort.stays, "validation"), resamples
        )
        self.swept_loss = {
            (arm, rate): over_seeds(
                arm, [self._loss(held, run.final, held_counts) for run in runs]
            )
            for (arm, rate), runs in swept.items()
        }
        self._poses = self._correlate_poses()

    def without_small_groups(
        self, tables: Mapping[str, pd.DataFrame]
    ) -> dict[str, pd.DataFrame]:
        """The tables, without the scores of a label that few test patients have."""
        rows = np.flatnonzero(self.cohort.stays["split"] == "test")
        test = Assessment(Sample.of(self.cohort), rows, {"": self._labels}, resamples=0)
        hidden, shown = test.too_few(), {}
        for name, table in tables.items():
            shown[name] = table = table.copy()
            if "target" in table:
                floats = table.select_dtypes("floating").columns
                table.loc[table["target"].isin(hidden), floats] = np.nan
        for target in hidden & {*headline_targets(self.cohort)}:
            shown["runs"][f"AUROC, {target}"] = np.nan
        shown["reliability"] = shown["reliability"].dropna()
        if scores.MICRO in hidden:
            shown["curves"] = shown["curves"][:0]
            shown["verdicts"][["verdict", "evidence"]] = UNTESTED, _TOO_FEW
        return shown

    def _loss(
        self, labels: np.ndarray, predicted: np.ndarray, counts: np.ndarray
    ) -> np.ndarray:
        costs = (scores.cross_entropy(labels, predicted) * self._weights).mean(axis=1)
        return costs @ counts / len(labels)

    def early_loss(self, arm: str, epochs: int) -> np.ndarray:
        """The test loss, averaged over the first `epochs` epochs, as `[resamples]`."""
        losses = [
            [
                self._loss(self._labels, _at(run.scores, epoch), self._counts)
                for epoch in range(epochs)
            ]
            for run in self.trained[arm]
        ]
        return over_seeds(arm, np.mean(losses, axis=1))

    def _cells(self) -> Iterator[tuple[tuple[int, int], dict[str, str]]]:
        for i, j in np.ndindex(len(self.targets), len(scores.METRICS)):
            yield (i, j), {"target": self.targets[i], "metric": scores.METRICS[j]}

    def scores(self) -> pd.DataFrame:
        rows = []
        for arm, (cell, names) in itertools.product(self.trained, self._cells()):
            seeds = self._by_seed[arm][(slice(None), *cell, 0)]
            spread = {"worst_seed": seeds.min(), "best_seed": seeds.max()}
            if names["metric"] == "brier":
                spread = {"worst_seed": seeds.max(), "best_seed": seeds.min()}
            estimate = bootstrap.interval(self.final[arm][cell])
            rows.append({"model": arm} | names | estimate | spread)
        return pd.DataFrame(rows)

    def differences(self) -> pd.DataFrame:
        """The first model's score less the second's, for every pair."""
        rows = [
            {"first": first, "second": second}
            | names
            | bootstrap.interval(self.final[first][cell] - self.final[second][cell])
            for first, second in itertools.combinations(self.trained, 2)
            for cell, names in self._cells()
        ]
        columns = ["first", "second", "target", "metric", *_INTERVAL]
        return pd.DataFrame(rows, columns=columns)

    def runs(self) -> pd.DataFrame:
        rows = []
        for arm, runs in self.trained.items():
            for run, found in zip(runs, self._by_seed[arm], strict=True):
                row = {
                    "model": arm,
                    "seed": run.seed,
                    "parameters": run.parameters,
                    "diverged": _diverged(run),
                    "epochs": len(run.history),
                    "best_epoch": run.history[-1]["best_epoch"] if run.history else 0,
                }
                for clock in ("seconds", "cpu_seconds"):
                    row[clock] = sum(epoch[clock] for epoch in run.history)
                for target in headline_targets(self.cohort):
                    row[f"AUROC, {target}"] = found[self.targets.index(target), 0, 0]
                rows.append(row)
        return pd.DataFrame(rows)

    def curves(self) -> pd.DataFrame:
        """Figure 1. A run that has stopped keeps its last values."""
        labels, counts = self._labels, self._counts
        measures: dict[str, Callable[[np.ndarray], np.ndarray]] = {
            "test_loss": lambda found: self._loss(labels, found, counts),
            "micro_auroc": lambda found: bootstrap.ranking_scores(
                labels, found, counts
            )[0],
        }
        rows = []
        for arm in self._curve_arms:
            runs = self.trained[arm]
            longest = max((run.history for run in runs), key=len)
            elapsed = {"seconds": 0.0, "cpu_seconds": 0.0}
            for epoch, step in enumerate(longest):
                going = [run.history[epoch] for run in runs if epoch < len(run.history)]
                for clock in elapsed:
                    elapsed[clock] += float(np.mean([row[clock] for row in going]))
                losses = [_at(run.history, epoch)["loss"] for run in runs]
                row = {"model": arm, "epoch": epoch + 1, "batches": step["batches"]}
                row |= elapsed
                row["training_loss"] = np.mean(losses)
                row["training_loss_sd"] = np.std(losses)
                for name, measure in measures.items():
                    mean = np.mean(
                        [measure(_at(r.scores, epoch)) for r in runs], axis=0
                    )
                    row |= {name: mean[0], f"{name}_sd": pd.Series(mean[1:]).std()}
                rows.append(row)
        return pd.DataFrame(rows, columns=None if rows else ["model"])

    def sweep(self) -> pd.DataFrame:
        """The validation loss at each learning rate."""
        rows = [
            {"model": arm, "learning_rate": rate, "seeds": len(runs)}
            | {"diverged": sum(map(_diverged, runs))}
            | bootstrap.interval(self.swept_loss[arm, rate])
            for (arm, rate), runs in sorted(self._swept.items())
        ]
        columns = ["model", "learning_rate", "seeds", "diverged", *_INTERVAL]
        return pd.DataFrame(rows, columns=columns)

    def calibration(self) -> pd.DataFrame:
        """Predicted over observed cases, and the same `before` recalibration."""
        labels, counts, rows = self._labels, self._counts, []
        for arm, runs in self.trained.items():
            after = [predicted_over_observed(labels, r.final, counts) for r in runs]
            before = [
                predicted_over_observed(labels, r.scores[-1], counts[:, :1])
                for r in runs
            ]
            rows += [
                {"model": arm, "target": name}
                | bootstrap.interval(ratio)
                | {"before": raw}
                for name, ratio, (raw,) in zip(
                    self.cohort.label_names,
                    over_seeds(arm, after),
                    np.mean(before, axis=0),
                    strict=True,
                )
            ]
        return pd.DataFrame(rows)

    def reliability(self) -> pd.DataFrame:
        """Predicted against observed risk, in up to ten bins of equal size."""
        rows = []
        targets = headline_targets(self.cohort).items()
        for (arm, runs), (target, column) in itertools.product(
            self.trained.items(), targets
        ):
            labels = self._labels[:, column]
            known = labels >= 0
            patients = self._patients[np.nonzero(known)[0]]
            stays = known.reshape(len(known), -1).any(axis=1).sum()
            found = [run.final[:, column][known] for run in runs]
            orders = [risks.argsort(kind="stable") for risks in found]
            bins = min(10, stays // SMALLEST_GROUP)
            if not (bins := min(equal_bins(patients[order], bins) for order in orders)):
                continue
            by_seed = []
            for risks, order in zip(found, orders, strict=True):
                parts = np.array_split(np.stack([risks, labels[known]], 1)[order], bins)
                by_seed.append([(*part.mean(axis=0), len(part)) for part in parts])
            rows += [(arm, target, *row) for row in np.mean(by_seed, axis=0)]
        columns = ["model", "target", "predicted", "observed", "cases"]
        return pd.DataFrame(rows, columns=columns)

    def subgroups(self) -> pd.DataFrame:
        """Those in which enough patients have the target, and enough do not."""
        rows, is_test = [], (self.cohort.stays["split"] == "test").to_numpy()
        groups = {k: g[is_test] for k, g in Sample.of(self.cohort).groups().items()}
        for (group, members), (target, column), (arm, runs) in itertools.product(
            groups.items(),
            headline_targets(self.cohort).items(),
            self.trained.items(),
        ):
            labels, counts = self._labels[members][:, column], self._counts[members]
            sides = (
                self._patients[members][np.nonzero(labels == y)[0]] for y in (0, 1)
            )
            if min(len(set(side)) for side in sides) < SMALLEST_GROUP:
                continue
            found = [
                scores.metrics_of(labels, run.final[members][:, column], counts)
                for run in runs
            ]
            means = zip(scores.METRICS, over_seeds(arm, found), strict=True)
            for metric, mean in means:
                estimate = bootstrap.interval(mean).values()
                rows.append((group, members.sum(), arm, target, metric, *estimate))
        columns = ["group", "stays", "model", "target", "metric", *_INTERVAL]
        return pd.DataFrame(rows, columns=columns)

    def _correlate_poses(self) -> dict[tuple[str, int], tuple[np.ndarray, np.ndarray]]:
        measured = list(self.cohort.continuous.values())
        if not measured or not are_many(self._patients):
            return {}
        windows = last_windows(self.cohort.test.series, self._steps)
        features = pose_analysis.observed_features(windows, measured)
        is_common = [are_many(self._patients[np.isfinite(x)]) for x in features.T]
        features, found = np.where(is_common, features, np.nan), {}
        for run in self.trained["spectral"]:
            if run.poses:
                shuffled = np.random.default_rng(run.seed).permutation(
                    run.poses["trained"]
                )
                for condition, poses in (run.poses | {"shuffled": shuffled}).items():
                    correlated = pose_analysis.correlate_poses(poses, features)
                    found[condition, run.seed] = correlated
        return {key: pair for key, pair in found.items() if np.isfinite(pair[0]).any()}

    def pose_shares(self) -> pd.DataFrame:
        rows = []
        for (condition, seed), (correlation, significant) in self._poses.items():
            sizes = np.abs(correlation[np.isfinite(correlation)])
            share = significant.sum() / len(sizes)
            rows.append((condition, seed, len(sizes), share, sizes.mean(), sizes.max()))
        columns = ["condition", "seed", "tests", "share", "mean_size", "largest_size"]
        return pd.DataFrame(rows, columns=columns)

    def pose_correlations(self) -> pd.DataFrame:
        """Those of the first seed: pose dimensions mean nothing across seeds."""
        names = ["capsule", "dimension", "variable", "summary"]
        trained = [pair for (kind, _), pair in self._poses.items() if kind == "trained"]
        if not trained:
            return pd.DataFrame(columns=[*names, "correlation", "significant"])
        correlation, significant = trained[0]
        cohort, dimensions = self.cohort, range(correlation.shape[1])
        levels = cohort.label_names, dimensions, list(cohort.continuous), SUMMARIES
        table = pd.MultiIndex.from_product(levels, names=names).to_frame(index=False)
        return table.assign(
            correlation=correlation.ravel(), significant=significant.ravel()
        )


def _at(by_epoch: Sequence[Any], epoch: int) -> Any:
    return by_epoch[min(epoch, len(by_epoch) - 1)]


def _diverged(run: Run) -> bool:
    return not run.history or not np.isfinite(run.history[-1].get("loss", 0))


def over_seeds(arm: str, values: Any) -> np.ndarray:
    # Each model draws its seeds on its own, whichever others are in the study.
    return bootstrap.mean_over_seeds(np.asarray(values), zlib.crc32(arm.encode()))
