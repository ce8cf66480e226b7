"""Applies a trained phenotyping model to new stays."""

import functools
import os
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import keras
import numpy as np
import pandas as pd
import pyarrow as pa

from keras_caps.experiments.clinical.data import meds, own_tables, unusual_stays
from keras_caps.experiments.clinical.data.events import (
    FrameOrPath,
    each_table,
    is_path,
    read_tables,
)
from keras_caps.experiments.clinical.data.label_kinds import LabelKinds
from keras_caps.experiments.clinical.data.label_tables import LabelTable
from keras_caps.experiments.clinical.data.rules import Rules, as_input_errors
from keras_caps.experiments.clinical.data.windows import (
    checked_series,
    last_windows,
    pick,
    predict_in_batches,
)
from keras_caps.experiments.clinical.phenotyping import MODEL
from keras_caps.experiments.runs.errors import InputError, listed
from keras_caps.experiments.runs.run_record import RECORD, run_that_owns
from keras_caps.models.phenotyping import CAPSULES, CORE, NAMES, WINDOW
from keras_caps.models.series_encoding import SeriesEncoding

ModelOrPath: TypeAlias = keras.Model | str | os.PathLike[str]
OF_SIMULATED = "The model was trained on simulated stays."
# The column that says why a stay has no score.
NOT_SCORED = "not_scored"
_WAY_OUT = "Copy the file again, or train the model again."


def predict_labels(
    model: ModelOrPath,
    stays: Any,
    *,
    labels: FrameOrPath | None = None,
    **table_options: Any,
) -> pd.DataFrame:
    """Scores stays: a row for each, and a named column for each label.

    A stay that cannot be scored has NaN. If there is such a stay, a last column
    `not_scored` gives its reason.

    Args:
        model: A phenotyping model, its `.keras` file or its run folder.
        stays: Unprocessed `[steps, channels]` series, in a sequence or by name in
            a mapping. A model trained from tables also takes the events as
            `Cohort.from_table` does, or a MEDS folder. Their stays come in order of
            id as text, under their ids as they were given.
        labels: A table or file whose `id` says which of a table's stays to score, with
            their `prediction_time`, `end_time` and covariates if the model has any.
            For a MEDS folder, its labels, as `Cohort.from_meds` takes them.
        **table_options: `columns` and `time_unit`, where they differ from those of
            training; `encoding`; and `already_cut=True`, which says that each stay's
            events end at its prediction time.

    Warns:
        UserWarning: If events are left out, or stays cannot be scored.
    """
    model = load(model)
    reasons, scores = _apply(model, model, stays, labels, table_options)
    names = model.get_layer(NAMES).label_names
    table = pd.DataFrame(scores, reasons.index.rename("stay"), names)
    if (reasons != "").any():
        table.insert(len(names), NOT_SCORED, reasons.to_numpy(), allow_duplicates=True)
    return table


def predict_poses(
    model: ModelOrPath,
    stays: Any,
    *,
    labels: FrameOrPath | None = None,
    **table_options: Any,
) -> np.ndarray:
    """The output capsules' poses, `[stays, labels, dim]`.

    The arguments, the order of stays and labels, and the stays that have NaN are those
    of `predict_labels`.
    """
    model = load(model)
    poses = pose_core(model)(list(encoding_of(model)(model.get_layer(WINDOW).output)))
    head = keras.Model(model.input, poses)
    return _apply(model, head, stays, labels, table_options)[1]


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
    tables = (table for given in inputs for table in each_table(given))
    for path in map(Path, filter(is_path, tables)):
        path = path / MODEL if path.is_dir() else path
        folder = Path(out).resolve()
        owner = run_that_owns(path)
        if owner and folder in (owner, run_that_owns(owner)):
            raise InputError(
                f"{out} holds the run of {path}. Choose another folder (--out)."
            )


def read_for_model(
    model: keras.Model,
    events: Any,
    labels: Any,
    *,
    subgroups: Sequence[str] = (),
    existing_scores: Sequence[str] = (),
    stay: Any = None,
    drop_unknown: bool = False,
    **table_options: Any,
) -> own_tables.LoadedStays:
    """Reads tables or a MEDS folder by the model's own rules, for a report.

    It warns of the stays that cannot be scored, and refuses if no stay can be.

    Args:
        model: A model that was trained from tables.
        events: As for `predict_labels`.
        labels: Likewise.
        subgroups: Columns of the labels that a report gives scores by.
        existing_scores: Columns of the labels that a report compares the model with.
        stay: The id of the only stay to read.
        drop_unknown: Leave out every variable that the model lacks, and refuse none.
        **table_options: As for `predict_labels`.
    """
    roles = {"subgroups": subgroups, "existing_scores": existing_scores}
    stays = _read(model, events, labels, table_options, stay, drop_unknown, **roles)
    if not len(stays.series):
        raise InputError(f"No stay can be scored. {own_tables.left_out(stays.account)}")
    _warn_of_unscored(stays.reasons)
    return stays


def _read(
    model: keras.Model,
    events: Any,
    labels: Any,
    table_options: Mapping[str, Any],
    stay: Any = None,
    drop_unknown: bool = False,
    **roles: Any,
) -> own_tables.LoadedStays:
    from tfds_builders.reading.cells import stay_name

    rules = Rules.of_model(about_of(model).get("source", {}), **table_options)
    with as_input_errors():
        if meds.is_folder(events):
            source = meds.open_folder(events, labels, rules, **roles)
        else:
            if labels is None and stay is not None:
                labels = pd.DataFrame({"id": [stay]})
            table = None if labels is None else LabelTable(labels, rules, **roles)
            read = functools.partial(read_tables, tables=events)
            source = own_tables.Source(read, table, rules)
        if stay is not None and source.labels:
            source = source._replace(labels=source.labels.only(stay_name(stay)))
        steps = model.get_layer(WINDOW).steps
        stays = own_tables.for_model(source, steps, drop_unknown=drop_unknown)
    return stays.without(_reasons_in_values(model, stays.series))


def _reasons_in_values(model: keras.Model, series: Sequence[np.ndarray]) -> np.ndarray:
    channels = range(model.input_shape[-1])
    names = about_of(model).get("channel_names") or [f"channel {i}" for i in channels]
    window = model.get_layer(WINDOW)
    return unusual_stays.by_their_values(series, window, encoding_of(model), names)


def _warn_of_unscored(reasons: pd.Series) -> None:
    for reason, stays in reasons[reasons != ""].pipe(lambda r: r.groupby(r.to_numpy())):
        ids = listed(list(stays.index), 5)
        warnings.warn(
            f"No score for {len(stays):,} stay(s) with {reason}: {ids}.", stacklevel=3
        )


def _apply(
    model: keras.Model,
    head: keras.Model,
    stays: Any,
    labels: FrameOrPath | None,
    table_options: Mapping[str, Any],
) -> tuple[pd.Series, np.ndarray]:
    """By stay, the reason that it has no score or "", and the outputs of `head`."""
    if any(map(_is_table, each_table(stays)[:1])) and (
        "variables" in about_of(model).get("source", {}) or _is_table(stays)
    ):
        loaded = _read(model, stays, labels, table_options)
        series: Sequence[np.ndarray] = loaded.series
        reasons = pd.concat([pd.Series("", loaded.ids, object), loaded.reasons])
        reasons = reasons.sort_index()
        reasons.index = _as_given(list(reasons.index), stays, model, table_options)
    elif labels is not None or table_options:
        name = "labels" if labels is not None else next(iter(table_options))
        raise InputError(f"`{name}` is for stays that come as a table of events.")
    else:
        is_named = isinstance(stays, Mapping)
        series = checked_series(
            stays.values() if is_named else stays, "stay", model.input_shape[-1]
        )
        if not series:
            raise InputError("There are no stays to score.")
        found = _reasons_in_values(model, series)
        reasons = pd.Series(
            found, pd.Index(list(stays) if is_named else range(len(found)))
        )
        series = pick(series, np.flatnonzero(found == ""))
    _warn_of_unscored(reasons)
    outputs = np.full((len(reasons), *head.output_shape[1:]), np.nan, "float32")
    if len(series):
        outputs[(reasons == "").to_numpy()] = outputs_of(model, head, series)[0]
    return reasons, outputs


def _is_table(given: Any) -> bool:
    return is_path(given) or isinstance(given, pd.DataFrame | pa.Table | pa.RecordBatch)


def _as_given(
    names: list[str], tables: Any, model: keras.Model, options: Mapping[str, Any]
) -> pd.Index:
    """The ids in the type that a data frame has them in, so that scores join to it."""
    from tfds_builders.reading.cells import stay_name
    from tfds_builders.reading.own_table import OwnTable

    columns = Rules.of_model(about_of(model)["source"], **options).names_for("id")
    given: dict[str, Any] = {}
    for source in each_table(tables):
        if not is_path(source):
            table = OwnTable(source, "The events", columns, None)
            given |= {stay_name(cell): cell for cell in table.distinct(*columns)}
    return pd.Index([given.get(name, name) for name in names])


def outputs_of(model: keras.Model, head: keras.Model, series: Any) -> list[np.ndarray]:
    """The outputs of `head`, a part of `model`, for checked series."""
    window = model.get_layer(WINDOW)
    return predict_in_batches(
        head,
        lambda rows: last_windows(pick(series, rows), window.steps, window.carried),
        len(series),
    )
