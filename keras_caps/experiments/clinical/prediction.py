"""Applies a trained phenotyping model to new stays."""

import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import keras
import numpy as np
import pandas as pd

from keras_caps.experiments.clinical.data import own_tables, unusual_stays
from keras_caps.experiments.clinical.data.label_kinds import LabelKinds
from keras_caps.experiments.clinical.data.label_tables import LabelTable
from keras_caps.experiments.clinical.data.table_files import FrameOrPath, is_path
from keras_caps.experiments.clinical.data.windows import (
    checked_series,
    last_windows,
    pick,
    predict_in_batches,
)
from keras_caps.experiments.runs.errors import InputError
from keras_caps.experiments.runs.run_folder import MODEL
from keras_caps.experiments.runs.run_record import RECORD, run_that_owns
from keras_caps.models.phenotyping import CAPSULES, CORE, NAMES, WINDOW
from keras_caps.models.series_encoding import SeriesEncoding

ModelOrPath: TypeAlias = keras.Model | str | os.PathLike[str]
OF_SIMULATED = "The model was trained on simulated stays."
_WAY_OUT = "Copy the file again, or train the model again."


def predict_labels(
    model: ModelOrPath, stays: Any, *, labels: FrameOrPath | None = None
) -> pd.DataFrame:
    """Scores stays: a row for each, and a named column for each label.

    Args:
        model: A phenotyping model, its `.keras` file or its run folder.
        stays: Unprocessed `[steps, channels]` series, in a sequence or by name in
            a mapping. A model trained from `Cohort.from_table` also takes a table
            of `id, time, variable, value` or its file, or a MEDS folder, whose stays
            come in order of id as text, under their ids as they were given.
        labels: A table or file whose `id` says which of a table's stays to score, and
            whose `prediction_time`, if it has one, keeps later events out. For a MEDS
            folder, its labels, as `Cohort.from_meds` takes them.

    Warns:
        UserWarning: If rows or stays are left out, or are unlike those of training.
    """
    model = load(model)
    names, scores = _apply(model, model, stays, labels)
    return pd.DataFrame(
        scores, pd.Index(names, name="stay"), model.get_layer(NAMES).label_names
    )


def predict_poses(
    model: ModelOrPath, stays: Any, *, labels: FrameOrPath | None = None
) -> np.ndarray:
    """The output capsules' poses, `[stays, labels, dim]`.

    The arguments, and the order of stays and labels, are those of `predict_labels`.
    """
    model = load(model)
    poses = pose_core(model)(list(encoding_of(model)(model.get_layer(WINDOW).output)))
    return _apply(model, keras.Model(model.input, poses), stays, labels)[1]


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


def encoding_of(model: keras.Model) -> SeriesEncoding:
    return next(layer for layer in model.layers if isinstance(layer, SeriesEncoding))


def about_of(model: keras.Model) -> dict[str, Any]:
    return model.get_layer(NAMES).about


def kinds_of(model: keras.Model) -> LabelKinds:
    names = model.get_layer(NAMES)
    return LabelKinds(names.label_names, names.about.get("kinds"))


def refuse_to_erase(out: str | os.PathLike[str], *inputs: Any) -> None:
    """Replacing the run in `out` must not delete a model or table that is read."""
    for path in (Path(given) for given in inputs if is_path(given)):
        path = path / MODEL if path.is_dir() else path
        folder = Path(out).resolve()
        owner = run_that_owns(path)
        if owner and folder in (owner, run_that_owns(owner)):
            raise InputError(
                f"{out} holds the run of {path}. Choose another folder (--out)."
            )


def read_own(
    model: keras.Model, events: Any, labels: LabelTable | None, **options: bool
) -> own_tables.OwnStays:
    """The stays of a table of events, read as those of the model's training were."""
    source = model.get_layer(NAMES).about.get("source", {})
    steps = model.get_layer(WINDOW).steps
    return own_tables.for_model(events, labels, source, steps, **options)


def _apply(
    model: keras.Model, head: keras.Model, stays: Any, labels: FrameOrPath | None
) -> tuple[list[Any], np.ndarray]:
    if isinstance(stays, pd.DataFrame) or is_path(stays):
        stays, labels, _ = own_tables.as_tables(stays, labels, about_of(model))
        own = read_own(model, stays, None if labels is None else LabelTable(labels))
        ids, stays = own.table.stays, own.stays
        names = [n if own.table.is_file else ids.cells[ids.of_name[n]] for n in own.ids]
    elif labels is not None:
        raise InputError("`labels` is for stays that come as a table of events.")
    elif isinstance(stays, Mapping):
        names, stays = list(stays), stays.values()
    else:
        names = []
    series = checked_series(stays, "stay", model.input_shape[-1])
    if not series:
        raise InputError("There are no stays to score.")
    names = names or list(range(len(series)))
    return names, outputs_of(model, head, series, names)[0]


def outputs_of(
    model: keras.Model, head: keras.Model, series: Any, names: Sequence[Any]
) -> list[np.ndarray]:
    """The outputs of `head`, a part of `model`. It warns of unusual values."""
    channels = model.input_shape[-1]
    window, about = model.get_layer(WINDOW), model.get_layer(NAMES).about
    channel_names = about.get("channel_names") or [
        f"channel {i}" for i in range(channels)
    ]
    watch = unusual_stays.WindowWatch(encoding_of(model), channel_names, len(series))

    def windows(rows: np.ndarray) -> np.ndarray:
        batch = last_windows(pick(series, rows), window.steps, window.carried)
        watch.add(rows, batch)
        return batch

    found = predict_in_batches(head, windows, len(series))
    watch.warn(names)
    return found
