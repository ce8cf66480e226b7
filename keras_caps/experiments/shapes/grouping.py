"""Trains and scores the network that groups shapes without labels."""

import json
import os
from collections.abc import Callable, Mapping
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
from keras_caps.experiments.runs import devices
from keras_caps.experiments.runs.errors import InputError
from keras_caps.experiments.runs.network_digest import network_digest
from keras_caps.experiments.runs.run_folder import RunFolder
from keras_caps.experiments.runs.run_record import resumed_settings
from keras_caps.experiments.runs.settings import (
    choose,
    routing_options,
    schedule_epochs,
)
from keras_caps.experiments.runs.training import History, fit, routing_path
from keras_caps.experiments.shapes.plots import plot_groups
from keras_caps.experiments.shapes.score import grouping_scores
from keras_caps.layers import ROUTINGS
from keras_caps.layers.published import make_published
from keras_caps.models.grouping import grouping_network, reconstruction_distance
from keras_caps.settings import SHAPES

GROUPS = 4
# Scoring is slow beside training, so an epoch is checked on this many images.
_VALIDATED = 1000


def _in_effect(given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, with the defaults of the temperature study fitted to them."""
    settings = SHAPES.in_effect(given)
    # More rounds sharpen the couplings further, and their gradient grows noisy.
    warmer = max(1, (settings["iterations"] or 0) / SHAPES.defaults()["iterations"])
    for name in "kl_weight", "temperature":
        if settings[name] and given.get(name) is None:
            settings[name] *= warmer
    if given.get("temperature") is not None:
        settings["temperature_start"] = given.get("temperature_start")
    return settings


def build_grouping(
    splits: ImageSplits,
    settings: Mapping[str, Any],
    build: Callable[..., keras.Model] | None = None,
) -> keras.Model:
    settings = _in_effect(settings)
    keras.utils.set_random_seed(settings["seed"])
    steps = steps_per_epoch(splits["train"][0], settings["batch_size"])
    try:
        options = routing_options(settings, steps * schedule_epochs(settings))
        routing = ROUTINGS[settings["routing"]](
            GROUPS, settings["capsule_dim"], as_published=True, **options
        )
        return (build or grouping_network)(
            routing, network=settings["network"], primary_dim=settings["primary_dim"]
        )
    except ValueError as error:
        raise InputError(f"Cannot build the grouping network: {error}") from error


def evaluate(
    model: keras.Model, images: np.ndarray, groups: np.ndarray
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The model's outputs, and each image's score."""
    outputs = devices.predict(model, images.astype("float32"))
    return outputs, grouping_scores(groups, outputs["groups"].argmax(axis=-1))


def fit_grouping(
    model: keras.Model,
    splits: ImageSplits,
    settings: Mapping[str, Any],
    **fit_options: Any,
) -> History:
    """The true groups are only reported: the loss picks the best epoch too."""
    import tensorflow as tf

    settings = _in_effect(settings)
    steps = steps_per_epoch(splits["train"][0], settings["batch_size"])
    trainer = keras.Model(model.input, model.output["reconstruction"])
    trainer.compile(
        one_cycle_adam(settings["learning_rate"], steps * schedule_epochs(settings)),
        reconstruction_distance,
        steps_per_execution=devices.steps_at_once(model, min(steps, 25)),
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
        batch_size=settings["batch_size"],
        steps=steps,
        seed=settings["seed"],
    )
    return fit(
        trainer,
        batches,
        epochs=settings["epochs"],
        validate=validate,
        monitor="val_loss",
        mode="min",
        **fit_options,
    )


def run_grouping(
    splits: ImageSplits,
    out: str | os.PathLike[str],
    settings: Mapping[str, Any],
    *,
    test: bool = True,
    build: Callable[..., keras.Model] | None = None,
    study_defaults: Mapping[str, Any] | None = None,
    **folder_options: Any,
) -> dict[str, Any]:
    """One run, for a user or a study. Without `test` it never sees the test images."""
    resumed = resumed_settings(out, **folder_options) or study_defaults or {}
    chosen = choose(SHAPES, settings, resumed)
    model = build_grouping(splits, chosen, build)
    if resumed.get("as_published"):
        make_published(model)
    own_network = network_digest(model) if build else None
    with RunFolder(
        out,
        chosen
        | {"data": fingerprint(splits), "test": test, "own_network": own_network},
        outputs=("model.keras", "metrics.json", "groups.png"),
        defaults=SHAPES.defaults(),
        **folder_options,
    ) as folder:
        if folder.finished:
            with folder.reading("metrics.json") as path:
                return json.loads(path.read_text())
        history = fit_grouping(model, splits, chosen, folder=folder)
        with folder.writing("model.keras") as path:
            model.save(path)
        best = history[int(history[-1]["best_epoch"]) - 1]
        metrics = {"validation_ami": best["val_ami"], **training_time(history)}
        metrics["routing_path"] = routing_path(history)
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
    build: Callable[..., keras.Model] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Trains `keras_caps.models.grouping_network` on images alone, and tests it once.

    It writes `model.keras`, `metrics.json` and the picture `groups.png`.

    Args:
        splits: `"train"`, `"validation"` and `"test"`, each as images
            `[count, 28, 28, 1]` of 0 and 1, and true groups `[count, 28, 28]`.
        out: The run's folder. An unfinished run there resumes.
        overwrite: Replace the run that is in `out`.
        build: Your own function in place of `grouping_network`, with its arguments and
            outputs. A run resumes only with the same layers.
        **settings: The flags of `keras-caps shapes`, with underscores.

    Returns:
        What `metrics.json` holds.
    """
    return run_grouping(splits, out, settings, build=build, overwrite=overwrite)
