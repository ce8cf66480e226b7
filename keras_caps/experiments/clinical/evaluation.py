"""Scores a saved model on another cohort, and recalibrates a copy for that one."""

import dataclasses
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_caps.experiments.clinical import baselines, prediction
from keras_caps.experiments.clinical.data import (
    splitting,
    variable_profiles,
)
from keras_caps.experiments.clinical.data.events import FrameOrPath, Tables, name_of
from keras_caps.experiments.clinical.data.splitting import SMALLEST_GROUP
from keras_caps.experiments.clinical.phenotyping import METRICS_FORMAT
from keras_caps.experiments.clinical.prediction import ModelOrPath
from keras_caps.experiments.clinical.report import description, page, risks, score_lines
from keras_caps.experiments.clinical.report.assessment import (
    Assessment,
    check_threshold,
)
from keras_caps.experiments.clinical.report.sample import Sample
from keras_caps.experiments.runs.errors import InputError, listed
from keras_caps.experiments.runs.run_folder import METRICS, MODEL, RunFolder, plain
from keras_caps.models import recalibration
from keras_caps.models.phenotyping import NAMES, WINDOW
from keras_caps.models.score_names import decoded

_FOLDS = 5
_RECALIBRATED = "the same, recalibrated"


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Prints as a table. `model` is the recalibrated copy, if one was asked for."""

    model: keras.Model
    metrics: dict[str, Any]
    folder: Path

    def __str__(self) -> str:
        metrics, data = self.metrics, self.metrics["data"]
        title = f"{metrics['model']} on {data['name']}: {data['stays']['test']:,} stays"
        lines = [title, "", *score_lines.of_intervals(metrics), ""]
        if shifted := metrics["shifted"]:
            lines.append(f"Shifted since training: {listed(shifted, 8)}.")
        lines += metrics["warnings"]
        if "recalibrated" in metrics:
            lines.append(f"The recalibrated copy is {self.folder / MODEL}.")
        return "\n".join([*lines, f"The report is {self.folder / page.REPORT}."])


def evaluate_model(
    model: ModelOrPath,
    events: Tables,
    labels: FrameOrPath | None,
    out: str | os.PathLike[str],
    *,
    recalibrate: bool = False,
    threshold: float | None = None,
    subgroups: Sequence[str] = (),
    existing_scores: Sequence[str] = (),
    overwrite: bool = False,
    verbose: bool = True,
    **table_options: Any,
) -> Evaluation:
    """Scores a model on every stay of two tables, into `metrics.json` and a report.

    Args:
        model: A model trained from tables, its `.keras` file or its run folder.
        events: As for `Cohort.from_table`. They are read with the model's own step
            and window. What the model does not know is left out, with a warning.
            Or a folder, as for `Cohort.from_meds`.
        labels: Likewise; None for a folder's only labels. No split is read.
        out: The folder for the results.
        recalibrate: Also write `model.keras`, a copy whose risks fit these stays.
            Its scores are cross-validated.
        threshold: The risk from which the report counts a stay as flagged.
        subgroups: Columns of the labels that the report gives scores by.
        existing_scores: Those with a score, such as SAPS, for the report to compare.
        overwrite: Replace the results that are in `out`.
        verbose: Show progress on standard error.
        **table_options: As for `predict_labels`.
    """
    prediction.refuse_to_erase(out, model, events, labels)
    model = prediction.load(model)
    about = model.get_layer(NAMES).about
    kinds = prediction.kinds_of(model)
    check_threshold(threshold, bool(kinds.risks))
    roles = {"subgroups": subgroups, "existing_scores": existing_scores}
    sample = _sample(model, events, labels, **roles, **table_options)
    settings = {
        "model": model.name,
        "trained on": about.get("data"),
        "data": sample.name,
    }
    outputs = (METRICS, "shifts.csv", *page.OUTPUTS, *[MODEL] * recalibrate)
    # Nothing here resumes, so what a stopped evaluation has left is simply replaced.
    with RunFolder(out, settings, outputs=outputs, overwrite=overwrite) as folder:
        found, raw, summaries = _apply(model, sample)
        title = baselines.model_title(model.name)
        predicted = {title: found}
        everyone = np.arange(len(found))
        alone = Assessment(sample, everyone, predicted, threshold)
        metrics: dict[str, Any] = {
            "format": METRICS_FORMAT,
            "data": {
                "name": sample.name,
                "simulated": sample.simulated,
                "stays": {"test": len(found)},
                "channels": model.input_shape[-1],
                "primary_label": sample.primary_label,
                "left_out": sample.account,
            },
            "model": model.name,
            "test": risks.summary_with_ratios(sample.labels, found, kinds),
        }
        method = [
            f"The model ({title}) was trained on {about.get('data')}, and is scored "
            f"here as it is. {description.cutoff(sample.source)}"
        ]
        folds = _folds(alone)
        result = model
        if recalibrate:
            result, held_out = _recalibrated(model, raw, alone, folds)
            predicted[_RECALIBRATED] = held_out
            metrics["recalibrated"] = risks.summary_with_ratios(
                sample.labels, held_out, kinds
            )
            method.append(
                "Recalibration fits a line to the logit of each risk that has enough "
                f"cases, and leaves numbers as they are. Its scores are from {_FOLDS} "
                "folds of patients, each recalibrated on the others. The saved copy is "
                "recalibrated on all."
            )
            with folder.writing(MODEL) as path:
                result.save(path)
        if folds:
            if verbose:
                print("Fitting the baselines on these stays.", file=sys.stderr)
            predicted |= _local_baselines(summaries, sample, folds)
            method.append(
                "The baselines show what a model of this cohort's own would reach: "
                f"they are trained here, and cross-validated over {_FOLDS} folds of "
                f"patients. {baselines.METHOD}"
            )

        encoding, window = prediction.encoding_of(model), model.get_layer(WINDOW)
        means = variable_profiles.stay_means(
            sample.series, window.steps, window.carried, encoding
        )
        shifts = description.shifts(
            sample,
            variable_profiles.profile(means, encoding),
            variable_profiles.of_training(about.get("profile"), encoding),
        )
        metrics["shifted"] = list(shifts["variable"][shifts["has_shifted"]])
        metrics["warnings"] = cautions = (
            [prediction.OF_SIMULATED] if about.get("simulated") else []
        )
        metrics |= page.write_report(
            folder,
            alone.with_predictions(predicted),
            means,
            method=method,
            warnings=cautions,
            shifts=shifts,
        )
        folder.write_json(METRICS, metrics)
    return Evaluation(result, plain(metrics), folder.path)


def _sample(model: keras.Model, events: Any, given: Any, **options: Any) -> Sample:
    about, kinds = prediction.about_of(model), prediction.kinds_of(model)
    name = name_of(events, given)
    own = prediction.read_for_model(model, events, given, drop_unknown=True, **options)
    if (labels := own.labels) is None:
        raise InputError("A table of events needs a table of labels.")
    labels.check_against(kinds)
    variables = own.series.variables
    return Sample(
        name=name,
        simulated=False,
        series=own.series,
        labels=labels.labels_as(own.ids, kinds),
        kinds=kinds,
        stays=own.facts.drop(columns="split", errors="ignore"),
        continuous={v: (i, len(variables) + i) for i, v in enumerate(variables)},
        demographics=own.series.demographics,
        source=dict(about["source"])
        | {"prediction_time": labels.until is not None or "already_cut" in options},
        account=own.account,
        primary_label=about.get("primary_label"),
    )


def _apply(model: keras.Model, sample: Sample) -> list[np.ndarray]:
    """The predictions, the scores that they were decoded from, and the summaries."""
    raw = keras.tree.flatten(model.get_layer(NAMES).input)[0]
    summaries = prediction.encoding_of(model)(model.get_layer(WINDOW).output)[1]
    head = keras.Model(model.input, [model.output, raw, summaries])
    return prediction.outputs_of(model, head, sample.series)


def _folds(assessment: Assessment) -> list[Sequence[np.ndarray]]:
    sample = assessment.sample
    if not any(map(assessment.has_enough, sample.columns)):
        return []
    strata = splitting.strata(sample.labels, sample.kinds, sample.columns[0])
    return splitting.fold_rows(assessment.patients, strata, _FOLDS, seed=0)


def _recalibrated(
    model: keras.Model,
    raw: np.ndarray,
    assessment: Assessment,
    folds: list[Sequence[np.ndarray]],
) -> tuple[keras.Model, np.ndarray]:
    """The copy, and each stay's prediction by a copy that was fitted without it."""
    columns = list(filter(assessment.has_enough, assessment.kinds.risks))
    if not columns:
        raise InputError(
            f"Recalibration needs a label that {SMALLEST_GROUP} patients have and "
            f"{SMALLEST_GROUP} do not. It leaves numbers as they are."
        )
    labels = np.full(raw.shape, -1.0)
    labels[:, columns] = assessment.labels[:, columns]
    held_out = raw.copy()
    for *others, test in folds:
        rows = np.concatenate(others)
        lines = recalibration.fit_lines(raw[rows], labels[rows])
        held_out[test] = risks.along(lines, raw[test])
    if outputs := model.get_layer(NAMES).about.get("outputs"):
        held_out = keras.ops.convert_to_numpy(decoded(held_out, outputs))
    return recalibration.recalibrated(model, raw, labels), held_out


def _local_baselines(
    summaries: np.ndarray, sample: Sample, folds: list[Sequence[np.ndarray]]
) -> dict[str, np.ndarray]:
    found: dict[str, np.ndarray] = {}
    for rows in folds:
        labels = [sample.labels[part] for part in rows[:2]]
        parts = [summaries[part] for part in rows]
        for name, part in baselines.predictions(parts, labels, sample.kinds).items():
            whole = found.setdefault(f"local {name}", np.empty_like(sample.labels))
            whole[rows[2]] = part
    return found
