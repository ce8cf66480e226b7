"""Applies a trained phenotyping model to new stays."""

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import keras
import numpy as np
import pandas as pd

from keras_caps.experiments.clinical import event_tables
from keras_caps.experiments.clinical.phenotyping import MODEL
from keras_caps.experiments.clinical.windows import (
    checked_series,
    last_windows,
    predict_in_batches,
)
from keras_caps.experiments.runs.errors import InputError
from keras_caps.models.phenotyping import CAPSULES, CORE, NAMES, WINDOW
from keras_caps.models.series_encoding import SeriesEncoding

ModelOrPath: TypeAlias = keras.Model | str | os.PathLike[str]


def predict_labels(model: ModelOrPath, stays: Any) -> pd.DataFrame:
    """Scores stays: a row for each, and a named column for each label.

    Args:
        model: A phenotyping model, its `.keras` file or its run folder.
        stays: Unprocessed `[steps, channels]` series, in a sequence or by name in
            a mapping. A model trained from `Cohort.from_table` also takes a table
            of `id, time, variable, value`, whose stays come in order of id as text.
    """
    model = load(model)
    names, scores = _apply(model, model, stays)
    return pd.DataFrame(
        scores, pd.Index(names, name="stay"), model.get_layer(NAMES).label_names
    )


def predict_poses(model: ModelOrPath, stays: Any) -> np.ndarray:
    """The output capsules' poses, `[stays, labels, dim]`.

    The arguments, and the order of stays and labels, are those of `predict_labels`.
    """
    model = load(model)
    encoding = next(x for x in model.layers if isinstance(x, SeriesEncoding))
    poses = pose_core(model)(list(encoding(model.get_layer(WINDOW).output)))
    return _apply(model, keras.Model(model.input, poses), stays)[1]


def pose_core(model: keras.Model) -> keras.Model:
    """A model from encoded inputs to the output capsules' poses."""
    core = model.get_layer(CORE)
    if CAPSULES not in (layer.name for layer in core.layers):
        raise InputError(f"A {model.name} model has no capsules, and so no poses.")
    return keras.Model(core.input, core.get_layer(CAPSULES).output[0])


def load(model: ModelOrPath) -> keras.Model:
    """The phenotyping model itself, read from its file or folder if need be."""
    where = "The model"
    if not isinstance(model, keras.Model):
        path = Path(model) / MODEL if Path(model).is_dir() else Path(model)
        where = str(path)
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        if path.suffix != ".keras" or not zipfile.is_zipfile(path):
            raise InputError(f"{path} is not a whole .keras file.")
        try:
            model = keras.saving.load_model(path.absolute(), compile=False)
        except (ValueError, TypeError, KeyError, zipfile.BadZipFile) as error:
            # Keras puts the cause last, after the model's whole config.
            cause = str(error).strip().splitlines()[-1][:300]
            raise InputError(f"{path} cannot be loaded. {cause}") from error
    if not {WINDOW, CORE, NAMES} <= {layer.name for layer in model.layers}:
        raise InputError(f"{where} is not a keras-caps phenotyping model.")
    return model


def _apply(
    model: keras.Model, head: keras.Model, stays: Any
) -> tuple[list[Any], np.ndarray]:
    if isinstance(stays, pd.DataFrame):
        source = model.get_layer(NAMES).about.get("source", {})
        if "variables" not in source:
            raise InputError("This model was not trained from a table. Give it series.")
        events = event_tables.checked_events(stays)
        stays = event_tables.series_by_id(events, source["variables"], source["step"])
    named = stays if isinstance(stays, Mapping) else dict(enumerate(stays))
    series = checked_series(named.values(), "stay", model.input_shape[-1])
    if not series:
        raise InputError("There are no stays to score.")
    steps = model.get_layer(WINDOW).steps
    found = predict_in_batches(
        head, lambda rows: last_windows([series[i] for i in rows], steps), len(series)
    )
    return list(named), found[0]
