"""Trains and scores an image classifier."""

import hashlib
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
from keras_caps.layers import SpreadMargin
from keras_caps.layers.published import make_published
from keras_caps.losses import MarginLoss, SpreadLoss
from keras_caps.models.images import (
    DECODER,
    image_network,
    with_decoder,
)
from keras_caps.settings import ALGORITHMS, IMAGES

# Each split's images `[count, rows, columns, channels]`, and what is known of them.
ImageSplits = Mapping[str, tuple[np.ndarray, np.ndarray]]
_RECONSTRUCTION_WEIGHT = 0.0005  # of the sum of squared errors, as in CapsNet
_DECODED = ("capsnet", "efficient")  # the networks that train with a decoder


def fingerprint(splits: ImageSplits) -> str:
    """Tells datasets apart, so that a run never resumes on other data."""
    digest = hashlib.sha256()
    for name in sorted(splits):
        for array in splits[name]:
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]


def build_classifier(
    splits: ImageSplits,
    settings: Mapping[str, Any],
    build: Callable[..., keras.Model] = image_network,
) -> keras.Model:
    settings = IMAGES.in_effect(settings)
    keras.utils.set_random_seed(settings["seed"])
    steps = steps_per_epoch(splits["train"][0], settings["batch_size"])
    options = {}
    if settings["routing"]:
        options = routing_options(settings, steps * schedule_epochs(settings))
        options["as_published"] = not settings["scaled"]
    shape = splits["train"][0].shape[1:]
    if settings["shift"] not in range(min(shape[:2])):
        raise InputError(
            "`shift` must be a whole number of pixels, from 0 to below the images' "
            f"size {shape[:2]}. Received: shift={settings['shift']!r}"
        )
    try:
        return build(
            shape,
            1 + max(int(labels.max()) for _, labels in splits.values()),
            network=settings["network"],
            routing=settings["routing"],
            capsule_types=settings["capsule_types"],
            capsule_dim=settings["capsule_dim"],
            capsule_dropout=settings["capsule_dropout"],
            **options,
        )
    except ValueError as error:
        raise InputError(
            f"Cannot build the {settings['network']} network for images of shape "
            f"{shape}: {error}"
        ) from error


def accuracy(classifier: keras.Model, images: np.ndarray, labels: np.ndarray) -> float:
    scores = devices.predict(classifier, images)
    return float(np.mean(scores.argmax(axis=1) == labels))


def _kind_of_loss(settings: Mapping[str, Any]) -> Callable[..., Any]:
    if settings["network"] == "matrix":
        return SpreadLoss
    if settings["network"] == "plain" or (
        not settings["scaled"] and ALGORITHMS[settings["routing"]].exclusive
    ):
        return keras.losses.SparseCategoricalCrossentropy
    return MarginLoss


def fit_classifier(
    classifier: keras.Model,
    splits: ImageSplits,
    settings: Mapping[str, Any],
    **fit_options: Any,
) -> tuple[History, keras.Model]:
    """Trains with the network's own loss. Also returns the model that was compiled."""
    import tensorflow as tf

    settings = IMAGES.in_effect(settings)
    steps = steps_per_epoch(splits["train"][0], settings["batch_size"])
    all_steps = steps * schedule_epochs(settings)
    if settings["batch_size"] % (count := devices.replicas(classifier)):
        # Padding the batch would distort the statistics of batch normalisation.
        raise InputError(
            f"A batch of {settings['batch_size']} images cannot be split over {count} "
            f"devices. Choose a multiple of {count} (--batch-size)."
        )
    trainer, network = classifier, settings["network"]
    kind = _kind_of_loss(settings)
    loss, weights = kind(), None
    if network == "matrix":
        rising = keras.optimizers.schedules.PolynomialDecay
        margin = SpreadMargin(rising(0.2, all_steps, 0.9), dtype="float32")
        trainer = keras.Model(classifier.input, margin(classifier.output))
        loss = SpreadLoss(margin)
    elif network in _DECODED:
        trainer, pixels = with_decoder(classifier), splits["train"][0][0].size
        loss = {"scores": loss, "reconstruction": "mse"}
        weights = {"scores": 1.0, "reconstruction": _RECONSTRUCTION_WEIGHT * pixels}
    trainer.compile(one_cycle_adam(settings["learning_rate"], all_steps), loss, weights)

    def make_batch(images: Any, labels: Any) -> tuple[Any, Any]:
        images, labels = tf.cast(images, "float32"), tf.cast(labels, "int32")
        if network not in _DECODED:
            return images, labels
        targets = {"scores": labels, "reconstruction": images / 255}
        return {"image": images, "label": labels}, targets

    def validate(_: keras.Model) -> dict[str, float]:
        images, labels = splits["validation"]
        scores = devices.predict(classifier, images)
        # The spread loss keeps its final margin, so that epochs can be compared.
        losses = kind(reduction=None)(labels, scores)
        return {
            "val_loss": float(keras.ops.mean(losses)),
            "val_accuracy": np.mean(scores.argmax(axis=1) == labels),
        }

    history = fit(
        trainer,
        shuffled_batches(
            make_batch,
            splits["train"],
            batch_size=settings["batch_size"],
            steps=steps,
            seed=settings["seed"],
            shift=settings["shift"],
            mirror=settings["mirror"],
        ),
        epochs=settings["epochs"],
        validate=validate,
        monitor="val_accuracy",
        mode="max",
        **fit_options,
    )
    return history, trainer


def training_time(history: History) -> dict[str, float]:
    return {key: sum(row[key] for row in history) for key in ("seconds", "cpu_seconds")}


def train_image_classifier(
    splits: ImageSplits,
    out: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    build: Callable[..., keras.Model] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Trains a network from `keras_caps.models.image_network`, and tests it once.

    It writes `model.keras` and `metrics.json`, and `decoder.keras` if there is one.

    Args:
        splits: `"train"`, `"validation"` and `"test"`, each as uint8 images
            `[count, rows, columns, channels]` and class numbers.
        out: The run's folder. An unfinished run there resumes.
        overwrite: Replace the run that is in `out`.
        build: Your own function in place of `image_network`, with its arguments. A
            run resumes only with the same layers.
        **settings: The flags of `keras-caps image-classification`, with underscores.

    Returns:
        What `metrics.json` holds.
    """
    resumed = resumed_settings(out, overwrite=overwrite)
    chosen = choose(IMAGES, settings, resumed)
    classifier = build_classifier(splits, chosen, build or image_network)
    if resumed.get("as_published"):
        make_published(classifier)
    own_network = network_digest(classifier) if build else None
    with RunFolder(
        out,
        chosen | {"data": fingerprint(splits), "own_network": own_network},
        outputs=("model.keras", "decoder.keras", "metrics.json"),
        overwrite=overwrite,
        defaults=IMAGES.defaults(),
    ) as folder:
        history, trainer = fit_classifier(classifier, splits, chosen, folder=folder)
        with folder.writing("model.keras") as path:
            keras.Model(classifier.input, classifier.output).save(path)
        if chosen["network"] in _DECODED:
            with folder.writing("decoder.keras") as path:
                trainer.get_layer(DECODER).save(path)
        metrics = {
            "test_accuracy": accuracy(classifier, *splits["test"]),
            "validation_accuracy": max(row["val_accuracy"] for row in history),
            "weights": classifier.count_params(),
            "routing_path": routing_path(history),
            **training_time(history),
            "history": history,
        }
        folder.write_json("metrics.json", metrics)
    return metrics
