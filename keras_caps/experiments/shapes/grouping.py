"""Trains and scores the network that groups shapes without labels."""

import dataclasses
import json
import os
from typing import Any

import keras
import numpy as np

from keras_caps.experiments.images.batches import (
    one_cycle_adam,
    shuffled_batches,
    steps_per_epoch,
)
from keras_caps.experiments.images.classification import (
    ImageSplits,
    fingerprint,
    training_time,
)
from keras_caps.experiments.runs.errors import InputError
from keras_caps.experiments.runs.routing_settings import RoutingSettings
from keras_caps.experiments.runs.run_folder import RunFolder
from keras_caps.experiments.runs.training import History, fit
from keras_caps.experiments.shapes.plots import plot_groups
from keras_caps.experiments.shapes.score import grouping_scores
from keras_caps.layers import ROUTINGS
from keras_caps.models.grouping import grouping_network, reconstruction_distance

GROUPS = 4
# Scoring is slow beside training, so an epoch is checked on this many images.
_VALIDATED = 1000
# The best in the temperature study.
_TEMPERATURE_START, _TEMPERATURE, _KL_WEIGHT = 0.3, 0.03, 0.5
_STUDIED_ITERATIONS = 5


@dataclasses.dataclass(frozen=True)
class GroupingSettings(RoutingSettings):
    routing: str = "agglomerative"
    iterations: int | None = 5
    network: str = "small"
    primary_dim: int | None = None
    capsule_dim: int = 16
    epochs: int = 5
    batch_size: int = 32
    learning_rate: float | None = None
    seed: int = 0


def _with_studied_defaults(settings: GroupingSettings) -> GroupingSettings:
    # More rounds sharpen the couplings further, and their gradient grows noisy.
    warmer = max(1, (settings.iterations or 0) / _STUDIED_ITERATIONS)
    if settings.routing == "dynamic" and settings.kl_weight is None:
        return dataclasses.replace(settings, kl_weight=_KL_WEIGHT * warmer)
    if settings.routing == "agglomerative" and settings.temperature is None:
        return dataclasses.replace(
            settings,
            temperature=_TEMPERATURE * warmer,
            temperature_start=settings.temperature_start or _TEMPERATURE_START,
        )
    return settings


def build_grouping(splits: ImageSplits, settings: GroupingSettings) -> keras.Model:
    keras.utils.set_random_seed(settings.seed)
    steps = settings.epochs * steps_per_epoch(splits["train"][0], settings.batch_size)
    settings = _with_studied_defaults(settings)
    try:
        options = settings.routing_options(settings.routing, steps)
        routing = ROUTINGS[settings.routing](GROUPS, settings.capsule_dim, **options)
        return grouping_network(
            routing, network=settings.network, primary_dim=settings.primary_dim
        )
    except ValueError as error:
        raise InputError(f"Cannot build the grouping network: {error}") from error


def evaluate(
    model: keras.Model, images: np.ndarray, groups: np.ndarray
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The model's outputs, and each image's score."""
    outputs = model.predict(images.astype("float32"), batch_size=100, verbose=0)
    return outputs, grouping_scores(groups, outputs["groups"].argmax(axis=-1))


def fit_grouping(
    model: keras.Model,
    splits: ImageSplits,
    settings: GroupingSettings,
    **fit_options: Any,
) -> History:
    """The true groups are only reported: the loss picks the best epoch too."""
    import tensorflow as tf

    steps = steps_per_epoch(splits["train"][0], settings.batch_size)
    rate = settings.learning_rate or (5e-3 if settings.network == "small" else 1e-3)
    trainer = keras.Model(model.input, model.output["reconstruction"])
    trainer.compile(
        one_cycle_adam(rate, steps * settings.epochs),
        reconstruction_distance,
        steps_per_execution=min(steps, 25),
    )
    images, groups = (x[:_VALIDATED] for x in splits["validation"])

    def validate(_: keras.Model) -> dict[str, float]:
        outputs, scores = evaluate(model, images, groups)
        loss = reconstruction_distance(
            images.astype("float32"), outputs["reconstruction"]
        )
        return {"val_loss": float(keras.ops.mean(loss)), "val_ami": scores.mean()}

    batches = shuffled_batches(
        lambda images: (tf.cast(images, "float32"),) * 2,
        splits["train"][:1],
        batch_size=settings.batch_size,
        steps=steps,
        seed=settings.seed,
    )
    return fit(
        trainer,
        batches,
        epochs=settings.epochs,
        validate=validate,
        monitor="val_loss",
        mode="min",
        **fit_options,
    )


def run_grouping(
    splits: ImageSplits,
    out: str | os.PathLike[str],
    settings: GroupingSettings,
    *,
    test: bool = True,
    **folder_options: Any,
) -> dict[str, Any]:
    record = dataclasses.asdict(settings) | {"data": fingerprint(splits), "test": test}
    outputs = ("model.keras", "metrics.json", "groups.png")
    model = build_grouping(splits, settings)
    with RunFolder(out, record, outputs=outputs, **folder_options) as folder:
        if folder.finished:
            return json.loads(folder.claim("metrics.json").read_text())
        history = fit_grouping(model, splits, settings, folder=folder)
        with folder.writing("model.keras") as path:
            model.save(path)
        best = history[int(history[-1]["best_epoch"]) - 1]
        metrics = {"validation_ami": best["val_ami"], **training_time(history)}
        if test:
            found, scores = evaluate(model, *splits["test"])
            metrics |= {"test_ami": scores.mean(), "test_images": len(scores)}
            with folder.writing("groups.png") as path:
                plot_groups(*splits["test"], found, scores, path)
        folder.write_json("metrics.json", metrics | {"history": history})
    return metrics | {"history": history}


def train_grouping(
    splits: ImageSplits,
    out: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Trains `keras_caps.models.grouping_network` on images alone, and tests it once.

    It writes `model.keras`, `metrics.json` and the picture `groups.png`.

    Args:
        splits: `"train"`, `"validation"` and `"test"`, each as images
            `[count, 28, 28, 1]` of 0 and 1, and true groups `[count, 28, 28]`.
        out: The run's folder. An unfinished run there resumes.
        overwrite: Replace the run that is in `out`.
        **settings: The flags of `keras-caps shapes`, with underscores.

    Returns:
        What `metrics.json` holds.
    """
    return run_grouping(splits, out, GroupingSettings(**settings), overwrite=overwrite)
