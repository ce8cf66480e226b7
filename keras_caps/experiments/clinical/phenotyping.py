"""One phenotyping run: from a cohort to a trained, saved and scored network."""

import dataclasses
import math
import os
import warnings
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_caps.experiments.clinical import scores
from keras_caps.experiments.clinical.cohort import Cohort
from keras_caps.experiments.clinical.earlier_runs import (
    RECALIBRATED,
    as_read_in,
    as_set_in,
    reading_setting,
)
from keras_caps.experiments.clinical.encoded_cohort import EncodedCohort
from keras_caps.experiments.clinical.phenotyping_fit import fit_network
from keras_caps.experiments.clinical.risks import (
    RATIO,
    predicted_over_observed,
    recalibrate,
    risks_of,
)
from keras_caps.experiments.clinical.training_cohort import TrainingCohort
from keras_caps.experiments.runs.run_folder import FORMAT, RunFolder, plain
from keras_caps.experiments.runs.settings import check_used
from keras_caps.experiments.runs.training import History, routing_path
from keras_caps.settings import PHENOTYPING

MODEL, METRICS = "model.keras", "metrics.json"
SIMULATED = "These stays are simulated: the scores say nothing about real patients."


@dataclasses.dataclass(frozen=True)
class PhenotypingResult:
    """A finished run, which prints as a table. `metrics` is `metrics.json`."""

    model: keras.Model
    metrics: dict[str, Any]
    folder: Path

    def __str__(self) -> str:
        metrics = self.metrics
        test, baseline = metrics["test"], metrics["label_frequency_baseline"]
        rows = [
            (scores.MICRO, test["micro"], baseline["micro"]),
            (scores.MACRO, test["macro"], baseline["macro"]),
            *((k, row, baseline["labels"][k]) for k, row in test["labels"].items()),
        ]
        width = max(len(name) for name, *_ in rows)

        def line(name: str, *cells: Any) -> str:
            return name.ljust(width) + "".join(f"{cell:>11}" for cell in cells)

        def shown(value: float | None) -> str:
            return "undefined" if value is None else f"{value:.3f}"

        data = metrics["data"]
        lines = [
            f"{metrics['model']} on {data['name']}: {data['stays']['test']:,} test "
            f"stays, epoch {metrics['best_epoch']} of {len(metrics['history'])}",
            "",
            line(
                "", "AUROC", "baseline", "AUPRC", "baseline", "positives", "predicted"
            ),
        ]
        for name, *pair in rows:
            cells = [shown(row[key]) for key in ("auroc", "auprc") for row in pair]
            if ratio := pair[0].get(RATIO):
                cases = [pair[0]["positives"], round(ratio * pair[0]["positives"])]
            else:
                cases = [pair[0].get("positives", "")]
            lines.append(line(name, *cells, *cases).rstrip())
        lines += ["", "The baseline predicts each label's frequency in training."]
        lines.append("The predicted number of positives is the sum of the risks.")
        if any(row["auroc"] is None for row in test["labels"].values()):
            lines.append(
                "A label with no positive or no negative test case is undefined, "
                "and the macro average leaves it out."
            )
        if data["simulated"]:
            lines.append(SIMULATED)
        return "\n".join([*lines, f"Saved {self.folder / MODEL} and {METRICS}."])


def train_phenotyping(
    cohort: Cohort,
    out: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    verbose: bool = True,
    **settings: Any,
) -> PhenotypingResult:
    """Trains a network, scores it, and writes `model.keras` and `metrics.json`.

    The model's risks are recalibrated on the validation split.

    Args:
        cohort: The data.
        out: The run's folder. An unfinished run there with the same data and
            settings resumes.
        overwrite: Replace the run that is in `out`.
        verbose: Show progress on standard error.
        **settings: Any keyword of `keras_caps.models.phenotyping_network`, and
            `loss` (`"bce"` or `"spread"`), `epochs`, `batch_size`,
            `learning_rate`, `weight_decay`, `average_epochs`, `primary_weight`,
            `schedule_epochs` and `seed`. `preset="physionet2012"` gives the
            defaults that the command has for that dataset.

    Raises:
        InputError: If a setting or the folder cannot be used, or training diverges.
    """
    chosen, noted = as_set_in(settings, out, overwrite)
    check_used(PHENOTYPING, settings, None if overwrite else out)
    check_primary_weight(cohort, settings)
    cohort = as_read_in(cohort, out, overwrite)
    with RunFolder(
        out,
        run_settings(cohort, chosen) | noted,
        outputs=(MODEL, METRICS),
        overwrite=overwrite,
        defaults=PHENOTYPING.defaults(),
    ) as run:
        data = TrainingCohort(cohort, chosen["steps"])
        model = data.network(chosen)
        history = fit_network(model, data, chosen, folder=run, verbose=verbose)
        if RECALIBRATED in run.settings:
            model = recalibrate(model, data)
        metrics = save_results(model, data, history, run)
    return PhenotypingResult(model, metrics, run.path)


def check_primary_weight(cohort: Cohort, given: dict[str, Any]) -> None:
    usual = [
        PHENOTYPING.defaults(p)["primary_weight"] for p in (None, given.get("preset"))
    ]
    if (
        given.get("primary_weight", usual[0]) not in usual
        and cohort.primary_label is None
    ):
        warnings.warn(
            f"There is no use for primary_weight: {cohort.name} has no primary label.",
            stacklevel=3,
        )


def run_settings(cohort: Cohort, settings: dict[str, Any]) -> dict[str, Any]:
    """All that must be the same for a run to resume."""
    data = {"data": f"{cohort.name} ({cohort.fingerprint()})"}
    return data | reading_setting(cohort) | settings


def count_parameters(model: keras.Model) -> int:
    return sum(math.prod(weight.shape) for weight in model.trainable_weights)


def save_results(
    model: keras.Model, data: EncodedCohort, history: History, run: RunFolder
) -> dict[str, Any]:
    cohort = data.cohort
    names, test = cohort.label_names, cohort.test.labels
    frequencies = scores.label_frequencies(cohort.train.labels, len(test))
    held_out = cohort.validation.labels, risks_of(model, data, "validation")
    risks = risks_of(model, data, "test")
    metrics: dict[str, Any] = {
        "format": FORMAT,
        "data": cohort.describe(),
        "model": model.name,
        "parameters": count_parameters(model),
        "routing_path": routing_path(history),
        "best_epoch": history[-1]["best_epoch"],
        "test": scores.summary(test, risks, names),
        "validation": scores.summary(*held_out, names),
        "label_frequency_baseline": scores.summary(test, frequencies, names),
        "history": history,
    }
    ratios = predicted_over_observed(test, risks, np.ones((len(test), 1)))
    for name, (ratio,) in zip(names, ratios, strict=True):
        metrics["test"]["labels"][name][RATIO] = ratio
    with run.writing(MODEL) as path:
        model.save(path)
    run.write_json(METRICS, metrics)
    return plain(metrics)
