"""Trains a head on single objects, and scores it on scenes of several."""

import json
import math
import os
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_caps.experiments.images.batches import one_cycle_adam, steps_per_epoch
from keras_caps.experiments.images.classification import (
    ImageSplits,
    fingerprint,
    training_time,
)
from keras_caps.experiments.objects.batches import SingleObjects
from keras_caps.experiments.objects.plots import plot_objects
from keras_caps.experiments.objects.scenes import PAIRS, SCENES, Scenes, make_scenes
from keras_caps.experiments.objects.scores import (
    MEASURES,
    Examiner,
    answers,
    best_threshold,
    calibrate,
)
from keras_caps.experiments.runs import devices
from keras_caps.experiments.runs.errors import InputError
from keras_caps.experiments.runs.network_digest import network_digest
from keras_caps.experiments.runs.run_folder import RunFolder, plain
from keras_caps.experiments.runs.run_record import resumed_settings
from keras_caps.experiments.runs.settings import choose
from keras_caps.experiments.runs.training import History, fit, routing_path
from keras_caps.layers.published import make_published
from keras_caps.losses import MarginLoss
from keras_caps.models import several_objects_network
from keras_caps.settings import OBJECTS

ANSWERS = "answers.npz"
# The most scenes of each kind, as a multiple of the setting. None is all there can be.
_VALIDATION = {PAIRS: 4.0} | dict.fromkeys(
    ("column-4", "scattered-3", "twins-2", "clutter-2"), 0.5
)
_TEST = {name: None if name == PAIRS else 1 for name in SCENES}
_DRAWN = "row-2", "row-3", "scattered-3", "clutter-2"


def count_classes(splits: ImageSplits) -> int:
    return 1 + max(int(labels.max()) for _, labels in splits.values())


def _check(splits: ImageSplits) -> None:
    for name in "train", "validation", "test":
        if name not in splits:
            raise InputError(f"The images have no {name} split.")
        images, labels = splits[name]
        if images.dtype != np.uint8 or images.ndim != 4 or len(images) != len(labels):
            raise InputError(
                "Expected uint8 images [count, rows, columns, channels], with a class "
                f"number each. Received: {name} images of {images.dtype} and shape "
                f"{images.shape}, and {len(labels):,} labels"
            )
        if len(np.unique(labels)) < 2:
            raise InputError(
                f"Scenes need objects of two classes, and the {name} images have fewer."
            )


def _fit(
    network: keras.Model,
    examiner: Examiner,
    train: tuple[np.ndarray, np.ndarray],
    pairs: Scenes,
    settings: Mapping[str, Any],
    folder: RunFolder,
) -> History:
    steps = steps_per_epoch(train[0], settings["batch_size"]) * settings["epochs"]
    loss = MarginLoss() if settings["loss"] == "margin" else "binary_crossentropy"
    network.compile(one_cycle_adam(settings["learning_rate"], steps), loss)
    options = {n: settings[n] for n in ("batch_size", "border", "smudges", "seed")}
    options["stray_share"] = examiner.finder.stray_share

    def batches(epoch: int) -> Any:
        data = SingleObjects(*train, pairs.present.shape[1], epoch=epoch, **options)
        return data if devices.replicas(network) == 1 else data.as_dataset()

    def validate(_: keras.Model) -> dict[str, float]:
        first_two = examiner.findings(pairs.images).classes[:, :2].astype(int)
        right = np.take_along_axis(pairs.present, first_two, axis=1).all(axis=1)
        return {"val_both_right": right.mean()}

    return fit(
        network,
        batches,
        epochs=settings["epochs"],
        validate=validate,
        monitor="val_both_right",
        mode="max",
        folder=folder,
    )


def _shares_right(right: np.ndarray) -> dict[str, float]:
    shares = dict(zip(MEASURES, right.mean(axis=1), strict=True))
    return shares | {"scenes": right.shape[1]}


def run_several_objects(
    splits: ImageSplits,
    out: str | os.PathLike[str],
    settings: Mapping[str, Any],
    *,
    network: keras.Model | None = None,
    test: bool = True,
    draw: bool = False,
    study_defaults: Mapping[str, Any] | None = None,
    **folder_options: Any,
) -> dict[str, Any]:
    """One run, for a user or a study. Without `test` it never sees the test images."""
    resumed = resumed_settings(out, **folder_options) or study_defaults or {}
    chosen = OBJECTS.in_effect(choose(OBJECTS, settings, resumed))
    if network is not None and resumed.get("as_published"):
        make_published(network)
    own_network = None if network is None else network_digest(network)
    _check(splits)
    classes = count_classes(splits)
    if network is None:
        keras.utils.set_random_seed(chosen["seed"])
        own = {setting.name: chosen[setting.name] for setting in OBJECTS.network}
        network = several_objects_network(splits["train"][0].shape[1:], classes, **own)
    examiner = Examiner(network)
    shapes = (None, None, None, splits["train"][0].shape[3]), (None, classes)
    if (network.input_shape, network.output_shape) != shapes:
        raise InputError(
            f"Expected a network from {shapes[0]} to {shapes[1]}. Received: one from "
            f"{network.input_shape} to {network.output_shape}"
        )

    def scenes_of(split: str, sizes: Mapping[str, float | None]) -> Any:
        for name, multiple in sizes.items():
            most = math.ceil(multiple * chosen["scenes"]) if multiple else None
            scenes = make_scenes(name, *splits[split], classes, most)
            if len(scenes.images):
                yield name, scenes

    known = {"data": fingerprint(splits), "weights": network.count_params()}
    outputs = "model.keras", "metrics.json", *[ANSWERS] * test, *["objects.png"] * draw
    recorded = chosen | known | {"test": test, "own_network": own_network}
    with RunFolder(out, recorded, outputs=outputs, **folder_options) as folder:
        if folder.finished:
            with folder.reading("metrics.json") as path:
                return json.loads(path.read_bytes())
        validation = dict(scenes_of("validation", _VALIDATION))
        history = _fit(
            network, examiner, splits["train"], validation[PAIRS], chosen, folder
        )
        found = [examiner.findings(scenes.images) for scenes in validation.values()]
        present = np.concatenate([scenes.present for scenes in validation.values()])
        examiner.finder.calibration.assign(calibrate(found, present))
        threshold = best_threshold(
            np.concatenate([own.first_pass for own in found]), present
        )
        with folder.writing("model.keras") as path:
            keras.Model(network.input, network.output, name=network.name).save(path)

        def answers_to(scenes: Scenes) -> np.ndarray:
            return answers(examiner.findings(scenes.images), scenes.present, threshold)

        metrics: dict[str, Any] = {
            "validation": {PAIRS: _shares_right(answers_to(validation[PAIRS]))}
        }
        if test:
            right: Any = {n: answers_to(s) for n, s in scenes_of("test", _TEST)}
            metrics["test"] = {name: _shares_right(x) for name, x in right.items()}
            with folder.writing(ANSWERS) as path:
                np.savez_compressed(path, **right)
        if draw:
            firsts = scenes_of("test", dict.fromkeys(_DRAWN, 1))
            figure = plot_objects(network, [scenes.images[0] for _, scenes in firsts])
            with folder.writing("objects.png") as path:
                figure.savefig(path, dpi=100)
        metrics |= {
            "one_pass_threshold": threshold,
            "weights": known["weights"],
            "routing_path": routing_path(history),
            **training_time(history),
            "history": history,
        }
        folder.write_json("metrics.json", metrics)
    return plain(metrics)


def train_several_objects(
    splits: ImageSplits,
    out: str | os.PathLike[str],
    *,
    network: keras.Model | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Trains on images of one object, and tests once on scenes of several.

    Scenes made of validation images choose the epoch and fit the `ObjectFinder`'s
    calibration. It writes `model.keras`, `metrics.json`, `objects.png`, and in
    `answers.npz` which test scenes were right.

    Args:
        splits: `"train"`, `"validation"` and `"test"`, each as uint8 images
            `[count, rows, columns, channels]` with a background of 0, and classes.
        out: The run's folder. An unfinished run there resumes.
        network: Your own, from images of any size to an `ObjectFinder`. It stands for
            the one that `head`, `sharpness` and `most_objects` describe, which is by
            default built with `keras_caps.models.several_objects_network`.
        overwrite: Replace the run that is in `out`.
        **settings: The flags of `keras-caps several-objects`, with underscores.

    Returns:
        What `metrics.json` holds. Its `"test"` has, for each kind of scene, the share
        that is wholly right with the number of classes `"given"`, and `"not_given"`.
    """
    return run_several_objects(
        splits, out, settings, network=network, draw=True, overwrite=overwrite
    )
