"""Reports on stays that no model was trained on: a test split, or every fold."""

import copy
import dataclasses
import functools
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd

from keras_caps.experiments.clinical import baselines, comparison, patient_rows
from keras_caps.experiments.clinical.data import splitting, variable_profiles
from keras_caps.experiments.clinical.data.cohort import SPLITS, Cohort, Split
from keras_caps.experiments.clinical.data.windows import pick
from keras_caps.experiments.clinical.encoded_cohort import EncodedCohort
from keras_caps.experiments.clinical.phenotyping_fit import (
    fit_network,
    recalibrate,
)
from keras_caps.experiments.clinical.report import description, markup, page, risks
from keras_caps.experiments.clinical.report.assessment import RESAMPLES, Assessment
from keras_caps.experiments.clinical.report.sample import Sample
from keras_caps.experiments.runs.errors import InputError
from keras_caps.experiments.runs.run_folder import RunFolder
from keras_caps.experiments.runs.study import Study
from keras_caps.settings import AVERAGE

_PREDICTIONS = "predictions.npz"


def write_test_predictions(
    folder: RunFolder, cohort: Cohort, predictions: Mapping[str, np.ndarray]
) -> None:
    stays = cohort.stays.query("split == 'test'")
    patient_rows.write_predictions(
        folder, stays, cohort.test.labels, cohort.kinds, predictions
    )


def report_test_split(
    folder: RunFolder,
    data: EncodedCohort,
    predictions: Mapping[str, np.ndarray],
    *,
    resamples: int = RESAMPLES,
    note: str = "",
    further: Iterable[str] = (),
) -> dict[str, Any]:
    sample = Sample.of(data.cohort)
    rows = np.flatnonzero(sample.stays["split"] == "test")
    assessment = Assessment(sample, rows, predictions, data.thresholds, resamples)
    how = "was trained on the training split, and is scored on the test split."
    if "patient" in sample.stays:
        how += " No patient is in two splits."
    return _report(folder, data, assessment, f"{how} {note}", further)


def _report(
    folder: RunFolder,
    data: EncodedCohort,
    assessment: Assessment,
    how: str,
    further: Iterable[str],
) -> dict[str, Any]:
    sample = assessment.sample
    method = f"The model ({assessment.model}) {how} {description.cutoff(sample.source)}"
    is_average = assessment.model == comparison.model_title(AVERAGE)
    return page.write_report(
        folder,
        assessment,
        variable_profiles.stay_means(
            sample.series, data.steps, data.carried, data.encoding
        ),
        method=[method, baselines.METHOD, *[comparison.AVERAGE_METHOD] * is_average],
        further=further,
    )


class CrossValidation:
    """Folds of patients, balanced by the primary label or else the first."""

    def __init__(self, cohort: Cohort, folds: int, seed: int) -> None:
        has_patients = "patient" in cohort.stays
        if not has_patients and (cohort.has_own_splits or "dataset" in cohort.source):
            raise InputError(
                f"The splits of {cohort.name} may be what keeps a patient's stays "
                "together, and folds would undo that. Cross-validation needs a table "
                "of labels with a column patient, or with no column split."
            )
        if cohort.has_own_splits:
            warnings.warn("Cross-validation pools the given splits.", stacklevel=3)
        self._cohort, sample = cohort, Sample.of(cohort)
        self.sample = dataclasses.replace(
            sample, stays=sample.stays.drop(columns="split")
        )
        patients = splitting.patient_numbers(sample.stays)
        strata = splitting.strata(sample.labels, sample.kinds, sample.columns[0])
        self.folds = splitting.fold_rows(patients, strata, folds, seed)
        everyone = np.ones(len(patients), bool)
        train, validation = splitting.for_training(patients, strata, everyone, seed)
        # The saved model trains on this cohort, whose test split is never scored.
        self.whole = self._divided([train, validation, validation])

    def _divided(self, rows: Sequence[np.ndarray]) -> Cohort:
        cohort, sample = copy.copy(self._cohort), self.sample
        for split, part in zip(SPLITS, rows, strict=True):
            setattr(
                cohort, split, Split(pick(sample.series, part), sample.labels[part])
            )
        which = np.repeat(SPLITS, list(map(len, rows)))
        cohort.stays = sample.stays.iloc[np.concatenate(rows)].assign(split=which)
        cohort.read_again = None
        return cohort

    def predictions(
        self, run: RunFolder, settings: Mapping[str, Any], head: Any, verbose: bool
    ) -> dict[str, np.ndarray]:
        """Each stay's predictions, by models that were trained without its fold."""
        study, found = Study(run, verbose=verbose), dict[str, np.ndarray]()
        for number, rows in enumerate(self.folds, start=1):
            job = functools.partial(self._run_fold, rows, run, settings, head, verbose)
            title = f"Fold {number} of {len(self.folds)}"
            for name, part in study.run(f"fold-{number}", job, title).items():
                whole = found.setdefault(name, np.empty_like(self.sample.labels))
                whole[rows[2]] = part
        if verbose:
            print("\nThe model of all stays", file=sys.stderr)
        return found

    def _run_fold(
        self,
        rows: Sequence[np.ndarray],
        run: RunFolder,
        settings: Mapping[str, Any],
        head: Any,
        verbose: bool,
        out: Path,
        **folder_options: Any,
    ) -> dict[str, np.ndarray]:
        with RunFolder(out, run.settings, **folder_options) as folder:
            if not folder.finished:
                self._train(self._divided(rows), folder, settings, head, verbose)
        with folder.reading(_PREDICTIONS) as path, np.load(path) as saved:
            return dict(saved)

    def _train(
        self,
        cohort: Cohort,
        folder: RunFolder,
        settings: Mapping[str, Any],
        head: Any,
        verbose: bool,
    ) -> None:
        data = EncodedCohort(cohort, settings["steps"])
        model: keras.Model = data.network(settings, head)
        fit_network(model, data, settings, folder=folder, verbose=verbose)
        network, hand_over = recalibrate(model, data), folder.settings["hand_over"]
        compared = comparison.Comparison(network, data, hand_over)
        found: Any = comparison.titled(compared.test_predictions())
        with folder.writing(_PREDICTIONS) as path:
            np.savez(path, **found)

    def report(
        self,
        run: RunFolder,
        data: EncodedCohort,
        predictions: Mapping[str, np.ndarray],
    ) -> dict[str, Any]:
        """Writes the report and the predictions, and returns the scores to record."""
        sample, kinds = self.sample, self.sample.kinds
        found, stays = next(iter(predictions.values())), len(sample.labels)

        def summary(labels: np.ndarray, predicted: np.ndarray) -> dict[str, Any]:
            return risks.summary_with_ratios(labels, predicted, kinds)

        each = [summary(sample.labels[test], found[test]) for *_, test in self.folds]
        described = data.cohort.describe()
        described["stays"]["test"] = stays
        fold = np.zeros(stays, int)
        for number, (*_, test) in enumerate(self.folds, start=1):
            fold[test] = number
        patient_rows.write_predictions(
            run, sample.stays.assign(fold=fold), sample.labels, kinds, predictions
        )
        assessment = Assessment(sample, np.arange(stays), predictions, data.thresholds)
        unit = "patients" if "patient" in sample.stays else "stays"
        how = (
            f"is cross-validated over {len(each)} folds of {unit}: each stay is scored "
            "by a model that was trained without its fold, and the scores are of all "
            "stays together. The saved model was then trained on all folds."
        )
        further = self._by_fold(assessment, each)
        return _report(run, data, assessment, how, further) | {
            "data": described,
            "test": summary(sample.labels, found),
            "label_frequency_baseline": summary(sample.labels, data.constant(stays)),
            "folds": each,
        }

    def _by_fold(self, assessment: Assessment, each: list[dict[str, Any]]) -> list[str]:
        kinds, rows = self.sample.kinds, []
        for number, (*_, test) in enumerate(self.folds):
            members = np.isin(np.arange(len(assessment.rows)), test)
            stays = description.count(assessment.patients[test])
            row = {"Fold": str(number + 1), "Stays": stays}
            for i in self.sample.leading:
                name, found = kinds.names[i], each[number]
                if kinds.is_number[i]:
                    title, value = "mean absolute error", found["numbers"][name]["mae"]
                else:
                    title, value = "AUROC", found["labels"][name]["auroc"]
                has_enough = assessment.has_enough(i, members)
                row[f"{name}: {title}"] = (
                    f"{value:.3f}" if has_enough else "too few cases"
                )
            rows.append(row)
        return [markup.text("Fold by fold", "h2"), markup.table(pd.DataFrame(rows), 2)]
