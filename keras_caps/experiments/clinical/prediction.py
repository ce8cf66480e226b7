"""Applies a trained phenotyping model to new stays."""

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import keras
import numpy as np
import pandas as pd

from keras_caps.experiments.clinical import unusual_stays
from keras_caps.experiments.clinical.event_tables import EventTable
from keras_caps.experiments.clinical.phenotyping import MODEL
from keras_caps.experiments.clinical.table_stays import (
    FIRST_READING,
    READING,
    TableStays,
    read_stays,
)
from keras_caps.experiments.clinical.windows import (
    checked_series,
    last_windows,
    pick,
    predict_in_batches,
)
from keras_caps.experiments.runs.errors import InputError
from keras_caps.experiments.runs.run_record import RECORD
from keras_caps.models.phenotyping import CAPSULES, CORE, NAMES, WINDOW
from keras_caps.models.series_encoding import SeriesEncoding

ModelOrPath: TypeAlias = keras.Model | str | os.PathLike[str]
_PART_ROWS = 1 << 20
_WAY_OUT = "Copy the file again, or train the model again."


def predict_labels(model: ModelOrPath, stays: Any) -> pd.DataFrame:
    """Scores stays: a row for each, and a named column for each label.

    Args:
        model: A phenotyping model, its `.keras` file or its run folder.
        stays: Unprocessed `[steps, channels]` series, in a sequence or by name in
            a mapping. A model trained from `Cohort.from_table` also takes a table
            of `id, time, variable, value`, whose stays come in order of id as text,
            under their ids as they were given.

    Warns:
        UserWarning: If rows or stays are left out, or are unlike those of training.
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
    poses = pose_core(model)(list(_encoding(model)(model.get_layer(WINDOW).output)))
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
            unfinished = (
                " If its run was stopped, repeat the run's command to finish it."
            )
            advice = unfinished if (path.parent / RECORD).exists() else ""
            raise InputError(f"{path} does not exist.{advice}")
        if path.suffix != ".keras" or not zipfile.is_zipfile(path):
            raise InputError(f"{path} is not a whole .keras file. {_WAY_OUT}")
        try:
            model = keras.saving.load_model(path.absolute(), compile=False)
        except Exception as error:  # zipfile, JSON, HDF5 and Keras each have their own.
            # Keras puts the cause last, after the model's whole config.
            cause = str(error).strip().rpartition("\n")[2][:300].rstrip(".")
            raise InputError(f"{path} cannot be loaded: {cause}. {_WAY_OUT}") from error
    if not {WINDOW, CORE, NAMES} <= {layer.name for layer in model.layers}:
        raise InputError(f"{where} is not a keras-caps phenotyping model.")
    return model


def _encoding(model: keras.Model) -> SeriesEncoding:
    return next(layer for layer in model.layers if isinstance(layer, SeriesEncoding))


def _table_stays(model: keras.Model, table: EventTable) -> TableStays:
    source = model.get_layer(NAMES).about.get("source", {})
    if "variables" not in source:
        raise InputError("This model was not trained from a table. Give it series.")
    reading, steps = source.get("reading", FIRST_READING), model.get_layer(WINDOW).steps
    if reading > READING:
        raise InputError("This model was trained by a later version of keras-caps.")
    variables = list(source["variables"])
    table.survey(variables)
    stays = read_stays(
        table, source["step"], variables=variables, reading=reading, steps=steps
    )
    unusual_stays.warn_of_unusual_table(table, stays, source.get("usual"), steps)
    return stays


def _apply(
    model: keras.Model, head: keras.Model, stays: Any
) -> tuple[list[Any], np.ndarray]:
    if isinstance(stays, pd.DataFrame):
        stays = EventTable.of_frame(stays, part_rows=_PART_ROWS)
    if isinstance(stays, EventTable):
        ids, table, stays = stays.stays, stays, _table_stays(model, stays)
        names = [n if table.is_file else ids.cells[ids.of_name[n]] for n in stays.names]
    elif isinstance(stays, Mapping):
        names, stays = list(stays), stays.values()
    else:
        names = []
    channels = model.input_shape[-1]
    series = checked_series(stays, "stay", channels)
    if not series:
        raise InputError("There are no stays to score.")
    names = names or list(range(len(series)))

    window, about = model.get_layer(WINDOW), model.get_layer(NAMES).about
    channel_names = about.get("channel_names") or [
        f"channel {i}" for i in range(channels)
    ]
    watch = unusual_stays.WindowWatch(_encoding(model), channel_names, len(series))

    def windows(rows: np.ndarray) -> np.ndarray:
        batch = last_windows(pick(series, rows), window.steps, window.carried)
        watch.add(rows, batch)
        return batch

    found = predict_in_batches(head, windows, len(series))
    watch.warn(names)
    return names, found[0]
