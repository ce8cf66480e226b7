"""Compiles and fits a phenotyping network on an encoded cohort."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_caps.experiments.clinical import baselines
from keras_caps.experiments.clinical.data.cohort import Cohort
from keras_caps.experiments.clinical.encoded_cohort import EncodedCohort
from keras_caps.experiments.clinical.report import bootstrap
from keras_caps.experiments.clinical.report.scores import cross_entropy, number_metrics
from keras_caps.experiments.runs import devices
from keras_caps.experiments.runs.errors import InputError
from keras_caps.experiments.runs.settings import schedule_epochs
from keras_caps.experiments.runs.training import History, fit
from keras_caps.layers import SpreadMargin
from keras_caps.losses import SpreadLoss
from keras_caps.models.phenotyping import CORE
from keras_caps.models.recalibration import as_risks, with_lines

HALVE_AFTER, STOP_AFTER = 2, 4
# Hinton et al.'s margins, over the first half of the epochs.
_MARGINS = 0.2, 0.9


def label_weights(cohort: Cohort, primary_weight: float) -> np.ndarray:
    """Each label's weight in the loss. Their mean is 1."""
    is_primary = [name == cohort.primary_label for name in cohort.label_names]
    weights = np.where(is_primary, primary_weight, 1)
    return (weights / weights.mean()).astype("float32")


def compile_core(
    model: keras.Model, cohort: Cohort, settings: Mapping[str, Any]
) -> keras.Model:
    """A compiled model on encoded inputs that shares its weights with `model`."""
    core = model.get_layer(CORE)
    batches = math.ceil(len(cohort.train.labels) / settings["batch_size"])
    weights = label_weights(cohort, settings["primary_weight"])

    def known_cross_entropy(labels: Any, scores: Any) -> Any:
        costs = ops.binary_crossentropy(ops.relu(labels), scores)
        return ops.mean(ops.where(labels >= 0, costs * weights, 0.0), axis=-1)

    scores, loss = core.output, known_cross_entropy
    if settings["loss"] == "spread":
        if len(weights) < 2:
            raise InputError(
                "The spread loss compares labels, so it needs two or more."
            )
        if cohort.kinds.numbers:
            raise InputError("The spread loss cannot learn a label that is a number.")
        steps = max(1, batches * schedule_epochs(settings) // 2)
        linear = keras.optimizers.schedules.PolynomialDecay
        margin = SpreadMargin(margin=linear(_MARGINS[0], steps, _MARGINS[1]))
        scores, loss = (
            margin(scores),
            SpreadLoss(margin, multi_label=True, negative_labels="unknown"),
        )

    horizon = settings["average_epochs"] * batches
    optimizer = keras.optimizers.Adam(
        float(settings["learning_rate"]),
        weight_decay=settings["weight_decay"] or None,
        use_ema=horizon > 1,
        ema_momentum=1 - 1 / max(horizon, 1),
    )
    trainer = keras.Model(core.input, scores)
    trainer.compile(optimizer, loss, steps_per_execution=devices.steps_at_once(core, 8))
    return trainer


def validation_scores(
    model: keras.Model, data: EncodedCohort, settings: Mapping[str, Any]
) -> dict[str, float]:
    """The loss that picks the epoch, and AUROCs or a correlation to follow it by."""
    cohort = data.cohort
    labels, scores = data.targets("validation"), data.predict(model, "validation")
    if not np.isfinite(scores).all():
        return {"val_loss": math.nan}
    if settings["loss"] == "spread":
        # Validation always uses the final margin, so that epochs can be compared.
        spread = SpreadLoss(
            _MARGINS[1], multi_label=True, negative_labels="unknown", reduction=None
        )
        loss = ops.mean(spread(labels, scores))
    else:
        weights = label_weights(cohort, settings["primary_weight"])
        loss = (cross_entropy(labels, scores) * weights).mean()
    once, kinds = bootstrap.draw_counts(len(labels), 0), cohort.kinds
    found = {"val_loss": float(loss)}
    primary = [i for i, name in enumerate(kinds.names) if name == cohort.primary_label]
    for name, columns in {"micro": kinds.risks, "primary": primary}.items():
        if columns and not kinds.is_number[columns].any():
            pair = labels[:, columns], scores[:, columns]
            found[f"val_{name}_auroc"] = bootstrap.ranking_scores(*pair, once)[0, 0]
    if kinds.numbers:
        i = min(kinds.numbers, key=lambda column: column not in primary)
        errors = number_metrics(cohort.validation.labels[:, i], scores[:, i], once)
        found["val_spearman"] = errors["spearman"][0]
    return found


def fit_network(
    model: keras.Model,
    data: EncodedCohort,
    settings: Mapping[str, Any],
    *,
    on_best: Callable[[int], None] | None = None,
    **fit_options: Any,
) -> History:
    """Trains a model made by `data.network(settings)`, as `training.fit` does."""
    data = data.as_read_by(model)
    if settings["model"] == "logistic":
        row = _fit_logistic(model, data) | validation_scores(model, data, settings)
        if on_best:
            on_best(1)
        return [{"epoch": 1, "best_epoch": 1} | row]
    return fit(
        compile_core(model, data.cohort, settings),
        lambda epoch: data.batches(settings["batch_size"], settings["seed"], epoch),
        epochs=settings["epochs"],
        validate=lambda _: validation_scores(model, data, settings),
        monitor="val_loss",
        mode="min",
        halve_after=HALVE_AFTER,
        stop_after=STOP_AFTER,
        on_best=on_best,
        **fit_options,
    )


def recalibrate(model: keras.Model, data: EncodedCohort) -> keras.Model:
    """A copy of a model made by `data.network`, fitted to the validation split."""
    return with_lines(model, data.calibration_lines(data.predict(model, "validation")))


def risks_of(model: keras.Model, data: EncodedCohort, split: str) -> np.ndarray:
    """The whole model's output on a split."""
    return data.decoded(as_risks(model, data.predict(model, split)))


def _fit_logistic(model: keras.Model, data: EncodedCohort) -> dict[str, float]:
    """Solves each label's regression, with its L2 penalty chosen on validation."""
    train, held = data.summarized("train"), data.summarized("validation")
    started = time.perf_counter(), time.process_time()
    model.get_layer(CORE).set_weights(baselines.logistic_weights(train, held))
    return {
        "seconds": time.perf_counter() - started[0],
        "cpu_seconds": time.process_time() - started[1],
    }
