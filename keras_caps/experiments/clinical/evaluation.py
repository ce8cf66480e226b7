"""Scores a saved model on another cohort, and recalibrates a copy for that one."""

import dataclasses
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd

from keras_caps.experiments.clinical import (
    baselines,
    comparison,
    patient_rows,
    prediction,
)
from keras_caps.experiments.clinical.data import (
    splitting,
    variable_profiles,
)
from keras_caps.experiments.clinical.data.events import FrameOrPath, Tables, name_of
from keras_caps.experiments.clinical.data.label_kinds import as_targets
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

_FOLDS = 5
_RECALIBRATED = "the same, recalibrated"
_NOT_TEST = "no place in the test split"
_OTHER_SPLITS = f"Stays with {_NOT_TEST}"


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Prints as a table. `model` is the recalibrated copy, if one was asked for."""

    model: keras.Model
    metrics: dict[str, Any]
    folder: Path

    def __str__(self) -> str:
        metrics, data = self.metrics, self.metrics["data"]
        stays = f"{data['stays']['test']:,}{' test' * data['only_test_split']} stays"
        title = f"{comparison.model_title(metrics['model'])} on {data['name']}: {stays}"
        lines = [title, "", *score_lines.of_intervals(metrics), ""]
        if shifted := metrics["shifted"]:
            lines.append(f"Shifted since training: {listed(shifted, 8)}.")
        lines += metrics["warnings"]
        if "recalibrated" in metrics:
            lines.append(f"The recalibrated copy is {self.folder / MODEL}.")
        if "models" in metrics:
            lines.append(f"The local models are in {self.folder / comparison.MODELS}.")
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
    """Scores a model on the stays of two tables, into `metrics.json` and a report.

    If the labels or the MEDS folder give splits, only the test split is scored.

    Args:
        model: A model trained from tables, its `.keras` file or its run folder.
        events: As for `Cohort.from_table`. They are read with the model's own step
            and window. What the model does not know is left out, with a warning.
            Or a folder, as for `Cohort.from_meds`.
        labels: Likewise; None for a folder's only labels.
        out: The folder for the results.
        recalibrate: Also write `model.keras`, a copy whose risks fit these stays.
            Its calibration is cross-validated.
        threshold: The risk from which the report counts a stay as flagged. By default
            it is the model's own.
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
    sample, left_out = _sample(model, events, labels, **roles, **table_options)
    thresholds = dict(about.get("thresholds", {}))
    if threshold:
        thresholds = {kinds.names[i]: threshold for i in kinds.risks}
    settings = {
        "model": model.name,
        "trained on": about.get("data"),
        "data": sample.name,
    }
    outputs = (
        *(METRICS, "shifts.csv", *page.OUTPUTS, *[MODEL] * recalibrate),
        *(patient_rows.PREDICTIONS, patient_rows.LEFT_OUT_STAYS),
        *map(comparison.model_file, baselines.FITS),
    )
    # Nothing here resumes, so what a stopped evaluation has left is simply replaced.
    with RunFolder(out, settings, outputs=outputs, overwrite=overwrite) as folder:
        found, raw, summaries = _apply(model, sample)
        encoding, window = prediction.encoding_of(model), model.get_layer(WINDOW)
        means = variable_profiles.stay_means(
            sample.series, window.steps, window.carried, encoding
        )
        title = comparison.model_title(model.name)
        predicted, rankings = {title: found}, {}
        everyone = np.arange(len(found))
        alone = Assessment(sample, everyone, predicted, thresholds)
        metrics: dict[str, Any] = {
            "format": METRICS_FORMAT,
            "data": {
                "name": sample.name,
                "simulated": sample.simulated,
                "stays": {"test": len(found)},
                "channels": model.input_shape[-1],
                "primary_label": sample.primary_label,
                "left_out": sample.account,
                "only_test_split": _OTHER_SPLITS in sample.account,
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
            result, own, held_out = _recalibrated(model, raw, alone, folds)
            # Each fold has its own line, so together they would seem to rank the stays
            # otherwise than the model does. The saved copy keeps the model's order.
            predicted[_RECALIBRATED], rankings[_RECALIBRATED] = held_out, own
            metrics["recalibrated"] = _ranked_as(
                risks.summary_with_ratios(sample.labels, held_out, kinds),
                risks.summary_with_ratios(sample.labels, own, kinds),
            )
            method.append(
                "Recalibration fits a line to the logit of each risk that has enough "
                "cases, and leaves numbers as they are. The saved copy is recalibrated "
                "on all stays, and gives the AUROC and AUPRC. The other scores are "
                f"from {_FOLDS} folds of patients, each recalibrated on the others."
            )
            with folder.writing(MODEL) as path:
                result.save(path)
        if folds:
            if verbose:
                print("Fitting the baselines on these stays.", file=sys.stderr)
            predicted |= _local_predictions(summaries, sample, folds)
            local = _local_models(model, summaries, sample, means)
            comparison.save_models(folder, local)
            metrics["models"] = list(local)
            method.append(
                "The baselines show what a model of this cohort's own would reach: "
                f"they are trained here, and cross-validated over {_FOLDS} folds of "
                f"patients. {baselines.METHOD}"
            )

        patient_rows.write_predictions(
            folder, sample.stays, sample.labels, kinds, predicted
        )
        patient_rows.write_unless_empty(folder, patient_rows.LEFT_OUT_STAYS, left_out)
        shifts = description.shifts(
            sample,
            means,
            variable_profiles.profile(means, encoding, sample.patients),
            variable_profiles.of_training(about.get("profile"), encoding),
        )
        metrics["shifted"] = list(shifts["variable"][shifts["has_shifted"]])
        cautions = [prediction.OF_SIMULATED] if about.get("simulated") else []
        metrics["warnings"] = cautions + description.leak_warnings(sample.source)
        metrics |= page.write_report(
            folder,
            alone.with_predictions(predicted, rankings),
            means,
            method=method,
            warnings=cautions,
            shifts=shifts,
        )
        folder.write_json(METRICS, metrics)
    return Evaluation(result, plain(metrics), folder.path)


def _sample(
    model: keras.Model, events: Any, given: Any, **options: Any
) -> tuple[Sample, pd.DataFrame]:
    """The stays to score, and why each of the others gets no score."""
    about, kinds = prediction.about_of(model), prediction.kinds_of(model)
    name = name_of(events, given)
    own = prediction.read_for_model(model, events, given, drop_unknown=True, **options)
    if (labels := own.labels) is None:
        raise InputError("A table of events needs a table of labels.")
    labels.check_against(kinds)
    if "split" in own.facts:
        # The model may have been trained on the other splits.
        is_test = (own.facts["split"] == "test").to_numpy()
        if not is_test.any():
            raise InputError(
                "The labels give splits, and no stay that can be scored is in the test "
                "split. If the model was trained on none of these stays, leave the "
                "splits out."
            )
        own = own.without(np.where(is_test, "", _NOT_TEST))
    variables = own.series.variables
    sample = Sample(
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
        notes=own.notes,
    )
    return sample, own.reasons.rename_axis("id").reset_index(name="reason")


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
) -> tuple[keras.Model, np.ndarray, np.ndarray]:
    """The copy, its predictions, and each stay's by a copy fitted without its fold."""
    columns = list(filter(assessment.has_enough, assessment.kinds.risks))
    if not columns:
        raise InputError(
            f"Recalibration needs a label that {SMALLEST_GROUP} patients have and "
            f"{SMALLEST_GROUP} do not. It leaves numbers as they are."
        )
    labels = np.full(raw.shape, -1.0)
    labels[:, columns] = assessment.labels[:, columns]
    about = prediction.about_of(model)
    outputs = about.get("outputs", {"classes": [], "numbers": []})
    held_out = np.empty_like(raw)
    for *others, test in folds:
        rows = np.concatenate(others)
        lines = recalibration.fit_lines(raw[rows], labels[rows])
        held_out[test] = comparison.predictions_of(raw[test], lines, outputs)
    lines = recalibration.fit_lines(raw, labels)
    own = comparison.predictions_of(raw, lines, outputs)
    return recalibration.with_lines(model, lines), own, held_out


def _ranked_as(summary: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    """`summary`, with every AUROC and AUPRC of `other`."""
    return {
        name: _ranked_as(value, other[name])
        if isinstance(value, dict)
        else (other if name in ("auroc", "auprc") else summary)[name]
        for name, value in summary.items()
    }


def _fit_baselines(
    summaries: np.ndarray, sample: Sample, train: np.ndarray, held: np.ndarray
) -> tuple[comparison.Baselines, dict[str, Any]]:
    """The baselines of these rows, and how their scores become predictions."""
    patients = sample.patients
    outputs = sample.kinds.outputs(sample.labels[train], patients[train])
    parts = (
        baselines.Stays(
            summaries[rows], as_targets(sample.labels[rows], outputs), patients[rows]
        )
        for rows in (train, held)
    )
    return comparison.Baselines(
        next(parts), next(parts), sample.kinds, outputs
    ), outputs


def _local_predictions(
    summaries: np.ndarray, sample: Sample, folds: list[Sequence[np.ndarray]]
) -> dict[str, np.ndarray]:
    found: dict[str, np.ndarray] = {}
    for train, held, test in folds:
        fitted, _ = _fit_baselines(summaries, sample, train, held)
        for title, part in comparison.titled(
            fitted.predictions(summaries[test])
        ).items():
            found.setdefault(f"local {title}", np.empty_like(sample.labels))[test] = (
                part
            )
    return found


def _local_models(
    model: keras.Model, summaries: np.ndarray, sample: Sample, means: np.ndarray
) -> dict[str, keras.Model]:
    """The baselines of all of these stays. They read tables as `model` does."""
    labels, kinds, patients = sample.labels, sample.kinds, sample.patients
    strata = splitting.strata(labels, kinds, sample.columns[0])
    train, held = splitting.for_training(patients, strata, patients >= 0, seed=0)
    fitted, outputs = _fit_baselines(summaries, sample, train, held)
    encoding = prediction.encoding_of(model)
    about = {
        "data": sample.name,
        "outputs": outputs,
        "profile": variable_profiles.as_stored(means, encoding, patients),
        "thresholds": risks.default_thresholds(
            labels[train], labels[held], kinds, patients[[*train, *held]]
        ),
    }
    # A label that these stays lack cannot be learned here, so it gets no prediction.
    about["unlearned"] = sorted({*range(len(kinds.names))} - {*sample.columns})
    return fitted.models(model, about)
