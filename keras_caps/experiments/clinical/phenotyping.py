"""One phenotyping run: from a cohort to a trained, saved and scored network."""

import dataclasses
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

from keras_caps.experiments.clinical import held_out
from keras_caps.experiments.clinical.data.cohort import Cohort
from keras_caps.experiments.clinical.encoded_cohort import EncodedCohort
from keras_caps.experiments.clinical.phenotyping_fit import (
    fit_network,
    recalibrate,
    risks_of,
)
from keras_caps.experiments.clinical.phenotyping_settings import set_up
from keras_caps.experiments.clinical.report import page, score_lines, scores
from keras_caps.experiments.clinical.report.assessment import check_threshold
from keras_caps.experiments.clinical.report.risks import (
    summary_with_ratios,
)
from keras_caps.experiments.runs.network_digest import network_digest
from keras_caps.experiments.runs.run_folder import METRICS, MODEL, RunFolder, plain
from keras_caps.experiments.runs.training import History, routing_path
from keras_caps.settings import PHENOTYPING

METRICS_FORMAT = 1


@dataclasses.dataclass(frozen=True)
class PhenotypingResult:
    """A finished run, which prints as a table. `metrics` is `metrics.json`."""

    model: keras.Model
    metrics: dict[str, Any]
    folder: Path

    def __str__(self) -> str:
        metrics = self.metrics
        data, folds = metrics["data"], len(metrics.get("folds", ()))
        stays = f"{data['stays']['test']:,}"
        stays += f" stays in {folds} folds" if folds else " test stays"
        title = (
            f"{metrics['model']} on {data['name']}: {stays}, "
            f"epoch {metrics['best_epoch']} of {len(metrics['history'])}"
        )
        saved = [f"Saved {self.folder / MODEL} and {METRICS}."]
        if "intervals" not in metrics:
            return "\n".join([title, "", *score_lines.of_run(metrics), *saved])
        saved.append(f"The report is {self.folder / page.REPORT}.")
        return "\n".join([title, "", *score_lines.of_intervals(metrics), "", *saved])


def train_phenotyping(
    cohort: Cohort,
    out: str | os.PathLike[str],
    *,
    report: bool = False,
    folds: int | None = None,
    threshold: float | None = None,
    overwrite: bool = False,
    verbose: bool = True,
    head: Callable[..., Any] | None = None,
    **settings: Any,
) -> PhenotypingResult:
    """Trains a network, scores it, and writes `model.keras` and `metrics.json`.

    The model's risks are recalibrated on the validation split.

    Args:
        cohort: The data.
        out: The run's folder. An unfinished run there with the same data and
            settings resumes.
        report: Also write `report.html`, on the cohort and on the scores beside those
            of logistic regression and gradient-boosted trees. Either of the next two
            asks for it as well.
        folds: Cross-validate over this many folds of patients, in place of the test
            split. The model that is saved is then trained on all of them.
        threshold: The risk from which the report counts a stay as flagged.
        overwrite: Replace the run that is in `out`.
        verbose: Show progress on standard error.
        head: Your own capsules, as `phenotyping_network` takes them. A run resumes
            only with the same layers.
        **settings: Any other keyword of `keras_caps.models.phenotyping_network`, and
            `loss` (`"bce"` or `"spread"`), `epochs`, `batch_size`,
            `learning_rate`, `weight_decay`, `average_epochs`, `primary_weight`,
            `schedule_epochs` and `seed`. `preset="physionet2012"` gives the
            defaults that the command has for that dataset.

    Raises:
        InputError: If a setting or the folder cannot be used, or training diverges.
    """
    cohort, chosen, recorded, resumed = set_up(cohort, settings, out, overwrite)
    check_threshold(threshold, bool(cohort.kinds.risks))
    folds, crossed = resumed.get("folds") if folds is None else folds, None
    if folds is not None:
        crossed = held_out.CrossValidation(cohort, folds, chosen["seed"])
        cohort = crossed.whole
    report = bool(report or crossed or threshold)
    data = EncodedCohort(cohort, chosen["steps"])
    own_network = network_digest(data.network(chosen, head)) if head else None
    with RunFolder(
        out,
        recorded | {"folds": folds, "own_network": own_network},
        outputs=(MODEL, METRICS, *page.OUTPUTS * report),
        overwrite=overwrite,
        defaults=PHENOTYPING.defaults(),
    ) as run:
        predictions = crossed.predictions(run, chosen, head, verbose) if crossed else {}
        model = data.network(chosen, head)
        history = fit_network(model, data, chosen, folder=run, verbose=verbose)
        if run.settings["recalibrated"]:
            model = recalibrate(model, data)
        if report and verbose:
            print("Writing the report.", file=sys.stderr)
        further = {}
        if crossed:
            further = crossed.report(run, data, predictions, threshold)
        elif report:
            found = risks_of(model, data, "test")
            further = held_out.report_test_split(
                run, data, model.name, found, threshold
            )
        metrics = save_results(model, data, history, run, further)
    return PhenotypingResult(model, metrics, run.path)


def count_parameters(model: keras.Model) -> int:
    return sum(math.prod(weight.shape) for weight in model.trainable_weights)


def save_results(
    model: keras.Model,
    data: EncodedCohort,
    history: History,
    run: RunFolder,
    further: dict[str, Any] | None = None,
) -> dict[str, Any]:
    cohort = data.cohort
    test, names = cohort.test.labels, (cohort.label_names, cohort.kinds.kinds)
    constant = data.constant(len(test))
    held = cohort.validation.labels, risks_of(model, data, "validation")
    risks = risks_of(model, data, "test")
    metrics: dict[str, Any] = {
        "format": METRICS_FORMAT,
        "data": cohort.describe(),
        "model": model.name,
        "parameters": count_parameters(model),
        "routing_path": routing_path(history),
        "best_epoch": history[-1]["best_epoch"],
        "test": summary_with_ratios(test, risks, cohort.kinds),
        "validation": scores.summary(*held, *names),
        "label_frequency_baseline": scores.summary(test, constant, *names),
        "history": history,
        **(further or {}),
    }
    with run.writing(MODEL) as path:
        model.save(path)
    run.write_json(METRICS, metrics)
    return plain(metrics)
