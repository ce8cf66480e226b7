"""One phenotyping run: from a cohort to a trained, saved and scored network."""

import dataclasses
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

from keras_caps.experiments.clinical import (
    baselines,
    comparison,
    held_out,
    patient_rows,
)
from keras_caps.experiments.clinical.data.cohort import Cohort
from keras_caps.experiments.clinical.encoded_cohort import EncodedCohort
from keras_caps.experiments.clinical.phenotyping_fit import (
    fit_network,
    recalibrate,
    risks_of,
)
from keras_caps.experiments.clinical.phenotyping_settings import (
    head_as_begun,
    set_up,
)
from keras_caps.experiments.clinical.report import (
    description,
    page,
    score_lines,
    scores,
)
from keras_caps.experiments.clinical.report.assessment import check_threshold
from keras_caps.experiments.clinical.report.risks import (
    summary_with_ratios,
)
from keras_caps.experiments.runs.network_digest import network_digest
from keras_caps.experiments.runs.run_folder import METRICS, MODEL, RunFolder, plain
from keras_caps.experiments.runs.training import History, routing_path
from keras_caps.models.phenotyping import CORE
from keras_caps.settings import AVERAGE, PHENOTYPING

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
            f"{metrics['network']} on {data['name']}: {stays}, "
            f"epoch {metrics['best_epoch']} of {len(metrics['history'])}"
        )
        has_report = "intervals" in metrics
        lines = (score_lines.of_intervals if has_report else score_lines.of_run)(
            metrics
        )
        handed_over = comparison.model_title(metrics["model"])
        saved = [f"Handed over as {self.folder / MODEL}: the {handed_over}."]
        if compared := metrics.get("models"):
            files = ", ".join(f"{name}.keras" for name in compared)
            saved.append(f"In {self.folder / comparison.MODELS}: {files}.")
        saved.append(
            f"Saved {METRICS}, and the held-out stays' {patient_rows.PREDICTIONS}."
        )
        if has_report:
            saved.append(f"The report is {self.folder / page.REPORT}.")
        return "\n".join([title, "", *lines, *metrics["warnings"], "", *saved])


def train_phenotyping(
    cohort: Cohort,
    out: str | os.PathLike[str],
    *,
    report: bool = False,
    folds: int | None = None,
    threshold: float | None = None,
    hand_over: str | None = None,
    overwrite: bool = False,
    verbose: bool = True,
    head: Callable[..., Any] | None = None,
    **settings: Any,
) -> PhenotypingResult:
    """Trains a network, scores it, and writes `model.keras` and `metrics.json`.

    The model's risks are recalibrated on the validation split. Its predictions of the
    held-out stays go to `private/predictions.csv`, and every model that it is compared
    with to `models/`.

    Args:
        cohort: The data.
        out: The run's folder. An unfinished run there with the same data and
            settings resumes.
        report: Also write `report.html`, on the cohort and on the scores beside those
            of logistic regression and gradient-boosted trees. Either of the next two
            asks for it as well.
        folds: Cross-validate over this many folds of patients, in place of the test
            split. The model that is saved is then trained on all of them.
        threshold: The risk from which the report counts a stay as flagged. The model
            keeps it. By default it is each label's frequency.
        hand_over: What `model.keras` is: the `"network"`, or the `"average"` of it,
            logistic regression and gradient-boosted trees. By default it is the
            average for a cohort of your own tables, unless `model="logistic"`.
        overwrite: Replace the run that is in `out`.
        verbose: Show progress on standard error.
        head: Your own capsules, as `phenotyping_network` takes them. A run resumes
            only with the same layers.
        **settings: Any other keyword of `keras_caps.models.phenotyping_network`, and
            `loss` (`"bce"` or `"spread"`), `epochs`, `batch_size`,
            `learning_rate`, `weight_decay`, `average_epochs`, `primary_weight`,
            `schedule_epochs` and `seed`. `preset="physionet2012"` gives the
            defaults that the command has for that dataset. A network that is averaged
            has `preset="small-cohort"` below 2,000 training stays.

    Raises:
        InputError: If a setting or the folder cannot be used, or training diverges.
    """
    cohort, chosen, recorded, resumed = set_up(
        cohort, settings, out, overwrite, hand_over
    )
    hand_over, head = recorded["hand_over"], head_as_begun(head, resumed)
    threshold = resumed.get("threshold") if threshold is None else threshold
    check_threshold(threshold, bool(cohort.kinds.risks))
    folds, crossed = resumed.get("folds") if folds is None else folds, None
    if folds is not None:
        crossed = held_out.CrossValidation(cohort, folds, chosen["seed"])
        cohort = crossed.whole
    report = bool(report or crossed or threshold)
    data = EncodedCohort(cohort, chosen["steps"], threshold)
    recorded |= {"folds": folds, "threshold": threshold}
    core = data.network(chosen, head).get_layer(CORE) if head else None
    recorded["own_network"] = None if core is None else network_digest(core)
    compares = report or hand_over == AVERAGE
    names = AVERAGE, chosen["model"], *baselines.FITS
    outputs = MODEL, METRICS, patient_rows.PREDICTIONS, patient_rows.LEFT_OUT_VARIABLES
    with RunFolder(
        out,
        recorded,
        outputs=(
            *outputs,
            *page.OUTPUTS * report,
            *map(comparison.model_file, names * compares),
        ),
        overwrite=overwrite,
        defaults=PHENOTYPING.defaults(),
    ) as run:
        of_folds = crossed.predictions(run, chosen, head, verbose) if crossed else {}
        model = data.network(chosen, head)
        history = fit_network(model, data, chosen, folder=run, verbose=verbose)
        patient_rows.write_unless_empty(
            run, patient_rows.LEFT_OUT_VARIABLES, cohort.dropped_variables
        )
        if run.settings["recalibrated"]:
            model = recalibrate(model, data)
        further: dict[str, Any] = {"parameters": count_parameters(model)}
        if compares:
            if verbose:
                print("Fitting the baselines.", file=sys.stderr)
            compared = comparison.Comparison(model, data, hand_over)
            comparison.save_models(run, models := compared.models())
            model, further["models"] = next(iter(models.values())), list(models)
        if report and verbose:
            print("Writing the report.", file=sys.stderr)
        if crossed:
            further |= crossed.report(run, data, of_folds)
        else:
            predictions = comparison.titled(
                compared.test_predictions()
                if compares
                else {model.name: risks_of(model, data, "test")}
            )
            held_out.write_test_predictions(run, cohort, predictions)
            if report:
                further |= held_out.report_test_split(run, data, predictions)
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
        "network": run.settings["model"],
        "parameters": count_parameters(model),
        "routing_path": routing_path(history),
        "best_epoch": history[-1]["best_epoch"],
        "test": summary_with_ratios(test, risks, cohort.kinds),
        "validation": scores.summary(*held, *names),
        "label_frequency_baseline": scores.summary(test, constant, *names),
        "warnings": description.leak_warnings(cohort.source),
        "history": history,
        **(further or {}),
    }
    with run.writing(MODEL) as path:
        model.save(path)
    run.write_json(METRICS, metrics)
    return plain(metrics)
