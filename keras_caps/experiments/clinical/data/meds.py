"""Turns a folder in the MEDS format into a table of events and a table of labels."""

import collections
import os
import warnings
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from keras_caps.experiments.runs.errors import InputError

HISTORY_HOURS = 48.0
VARIABLES = 100
_SPLITS = {"train": "train", "tuning": "validation", "held_out": "test"}
_KINDS = {"integer_value": "number", "float_value": "number"}
_KINDS |= {"categorical_value": "class"}
_BIRTH = "MEDS_BIRTH"
_SEX = r"(?i)^(GENDER|SEX)//(F|FEMALE|M|MALE)$"
_DEMOGRAPHICS = ("age", "sex")
_HOUR, _YEAR = np.timedelta64(3_600_000_000, "us"), np.timedelta64(31_557_600, "s")
_MAX_HISTORY_HOURS = 2e6  # Over two centuries.

_Path = str | os.PathLike[str]


class MedsTables(NamedTuple):
    """What `Cohort.from_table` takes.

    Attributes:
        events: The columns `id`, `time`, `variable` and `value`.
        labels: `id`, `patient`, `prediction_time`, a column named after the task if it
            has values, and `split` if the folder has splits.
        kinds: The label's kind, unless it is yes or no.
        account: Counts of what was left out, by cause.
    """

    events: pd.DataFrame
    labels: pd.DataFrame
    kinds: dict[str, str]
    account: dict[str, int]


def read_meds(
    folder: _Path,
    labels: _Path | None = None,
    *,
    history: float = HISTORY_HOURS,
    variables: int | Collection[str] = VARIABLES,
    splits: bool = True,
) -> MedsTables:
    """Reads a MEDS folder. Each row of the labels becomes a stay.

    A stay has its subject's static facts, its `age` and `sex`, and the events of the
    `history` hours up to and including its prediction time. An event with a number is
    the variable `code`. One with text is `code=text`, and one with neither is
    `code=recorded`; both have the value 1.

    Args:
        folder: The folder that holds `data/` and `metadata/`.
        labels: A file or a folder of MEDS labels, or the name of one under `labels/`.
            By default, the only one there.
        history: How many hours before the prediction time are read.
        variables: How many variables to keep beside age and sex: those that most
            training stays have. Or their names, such as those of a trained model.
        splits: Whether to use the folder's own splits. Turn it off to score a model.

    Raises:
        InputError: If a file is missing or cannot be used.
    """
    from tfds_builders import DataError
    from tfds_builders.reading import meds

    if not 0 < history <= _MAX_HISTORY_HOURS:
        raise InputError(
            f"`history` must be above 0 and up to {_MAX_HISTORY_HOURS:,.0f} hours. "
            f"Received: history={history}"
        )
    if isinstance(variables, int) and variables < 1:
        raise InputError(f"`variables` must be at least 1. Received: {variables}")
    folder, account = Path(folder).expanduser(), collections.Counter[str]()
    try:
        paths = meds.data_files(folder)
        task = meds.find_task(folder, None if labels is None else Path(labels))
        stays = meds.read_labels(task)
        if splits and (split_of := meds.read_splits(folder)) is not None:
            stays = _with_splits(stays, split_of, account)
        windows = _Windows(stays, history)
        if isinstance(variables, int):
            counts = _count_stays(paths, windows, stays)
            variables = [*_DEMOGRAPHICS, *counts.index[:variables]]
            account["Variables that are too rare"] = len(counts[len(variables) - 2 :])
        events = _gather(paths, windows, sorted(set(variables)))
    except DataError as error:
        raise InputError(str(error)) from None

    has_events = np.bincount(events.stay, minlength=len(stays)) > 0
    cause = f"no usable event in the {history:g} hours before the prediction time"
    if events.time.isna().all():
        raise InputError(
            f"The subjects of {task} have {cause}. Are the labels those of {folder}? "
            "Is `history` long enough?"
        )
    ids = stays.subject.astype(str) + "@" + stays.time.map(pd.Timestamp.isoformat)
    events.insert(0, "id", pd.Categorical.from_codes(events.pop("stay"), ids))
    stays = _keep(stays.assign(id=ids), has_events, cause, account)
    name = meds.task_name(task)
    table = stays[["id", "subject", "time"]].set_axis(
        ["id", "patient", "prediction_time"], axis=1
    )
    kinds = {}
    for column in stays.columns.intersection(meds.VALUE_COLUMNS):
        name = f"{name} label" if name.lower() in (*table, "split") else name
        table[name] = stays[column]
        kinds = {name: _KINDS[column]} if column in _KINDS else {}
    if "split" in stays:
        table["split"] = stays.split
    return MedsTables(events, table.reset_index(drop=True), kinds, dict(+account))


def _keep(
    stays: pd.DataFrame, kept: Any, cause: str, account: collections.Counter[str]
) -> pd.DataFrame:
    if lost := len(stays) - int(kept.sum()):
        account[f"Stays with {cause}"] = lost
        warnings.warn(f"Left out {lost:,} stay(s) with {cause}.", stacklevel=3)
    return stays[kept]


def _with_splits(
    stays: pd.DataFrame, split_of: pd.Series, account: collections.Counter[str]
) -> pd.DataFrame:
    given = stays.subject.map(split_of)
    if absent := [name for name in _SPLITS if not (given == name).any()]:
        warnings.warn(
            f"No label is in the MEDS split {absent[0]}, so the folder's splits are "
            "not used, and the patients are dealt anew.",
            stacklevel=3,
        )
        return stays
    stays = stays.assign(split=given.map(_SPLITS))
    cause = "a subject outside the splits train, tuning and held_out"
    return _keep(stays, stays.split.notna(), cause, account).reset_index(drop=True)


class _Windows:
    """Copies each event to the stays that may see it. It runs on several threads."""

    def __init__(self, stays: pd.DataFrame, history: float) -> None:
        self._ends = stays.time.to_numpy("datetime64[us]")
        self._history = history * _HOUR
        self._subjects, subject = np.unique(stays.subject, return_inverse=True)
        # Ranks of times, unlike the times, fit one key together with the subject.
        self._times, rank = np.unique(self._ends, return_inverse=True)
        self._width = len(self._times) + 1
        self._keys = subject * self._width + rank

    def __call__(self, rows: Any) -> pd.DataFrame:
        from tfds_builders.reading.meds import moments

        ids = rows.ids("subject_id")
        is_labelled = np.isin(ids, self._subjects)
        rows = rows.where(is_labelled)
        subject = self._subjects.searchsorted(ids[is_labelled])
        time, code = moments(rows, "time", optional=True), rows.trimmed("code")
        is_birth = _numpy(pc.equal(code, _BIRTH)) & ~np.isnat(time)
        earliest = np.where(np.isnat(time), 0, self._times.searchsorted(time))
        latest = self._times.searchsorted(time + self._history, "right")
        latest[np.isnat(time) | is_birth] = len(self._times)
        first, last = self._keys.searchsorted(
            subject * self._width + [earliest, latest]
        )

        used = last > first
        first, copies = first[used], (last - first)[used]
        variable, value = _readings(
            rows.where(used), np.isnat(time[used]), is_birth[used]
        )
        row = np.repeat(np.arange(len(copies)), copies)
        stay = np.arange(len(row)) + (first - (copies.cumsum() - copies))[row]
        time, value, born = time[used][row], value[row], is_birth[used][row]
        value[born] = (self._ends[stay[born]] - time[born]) / _YEAR
        time[born] = np.datetime64("NaT", "us")
        return pd.DataFrame(
            {"stay": stay, "time": time, "variable": variable[row], "value": value}
        )


def _numpy(array: pa.Array) -> np.ndarray:
    return array.to_numpy(zero_copy_only=False)


def _readings(
    rows: Any, is_static: np.ndarray, is_birth: np.ndarray
) -> tuple[pd.Categorical, np.ndarray]:
    """Each row's variable and value, from that row alone, so that all sites agree."""
    code = rows.trimmed("code")
    rows.refuse(_numpy(pc.equal(code, "")), "code", "the cell is empty")
    value, text = np.full(len(rows), np.nan), pa.repeat("", len(rows))
    if "text_value" in rows:
        text = rows.trimmed("text_value")
        value = rows.as_numbers(text)
    if "numeric_value" in rows:
        cells = rows.stored("numeric_value")
        if pa.types.is_floating(cells.type):
            numbers = _numpy(cells.cast(pa.float64()))
        else:
            numbers = rows.numbers("numeric_value", optional=True)
        rows.refuse(np.isinf(numbers), "numeric_value", "the number is infinite")
        value = np.where(np.isnan(numbers), value, numbers)
    is_number = np.abs(value) <= np.finfo("float32").max
    word = pc.if_else(pc.equal(text, ""), "recorded", text)
    name = pc.if_else(is_number, code, pc.binary_join_element_wise(code, word, "="))
    value = np.where(is_number, value, 1).astype("float32")

    is_sex = is_static & _numpy(pc.match_substring_regex(code, _SEX))
    value[is_sex] = _numpy(pc.match_substring_regex(code.filter(is_sex), "(?i)//M"))
    name = pc.if_else(is_birth, "age", pc.if_else(is_sex, "sex", name))
    return name.dictionary_encode().to_pandas().array, value


def _parts(path: Path, windows: Callable[[Any], Any]) -> Iterator[pd.DataFrame]:
    from tfds_builders.reading.meds import map_events

    return map_events(path, windows)


def _count_stays(
    paths: list[Path], windows: _Windows, stays: pd.DataFrame
) -> pd.Series:
    """In how many training stays each variable is, from the most common on."""
    counted = np.ones(len(stays), bool)
    if "split" in stays:
        counted = (stays.split == "train").to_numpy()
    counts = collections.Counter[str]()
    for path in paths:  # A subject's rows are in one file.
        pairs = pd.concat(
            part.loc[counted[part.stay], ["stay", "variable"]].drop_duplicates()
            for part in _parts(path, windows)
        )
        counts.update(pairs.drop_duplicates().variable.value_counts().to_dict())
    found = pd.Series(+counts, dtype=int).drop(list(_DEMOGRAPHICS), errors="ignore")
    return found.sort_index().sort_values(ascending=False, kind="stable")


def _gather(paths: list[Path], windows: _Windows, names: list[str]) -> pd.DataFrame:
    def kept(rows: Any) -> pd.DataFrame:
        part = windows(rows)
        part = part.assign(variable=part.variable.cat.set_categories(names))
        return part[part.variable.notna()].astype({"stay": "int32"})

    events = pd.concat(
        (part for path in paths for part in _parts(path, kept)), ignore_index=True
    )
    # A fact holds for the whole stay, so it can have only one value.
    is_static = events.time.isna()
    facts = events[is_static].groupby(["stay", "variable"], observed=True).value
    events.loc[is_static, "value"] = facts.transform("mean")
    return events
