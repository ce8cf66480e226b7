"""Reads a folder in the MEDS format, with a stay for each row of a task's labels."""

import dataclasses
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from keras_caps.experiments.clinical.data.events import EventLog, Part, coded, is_path
from keras_caps.experiments.clinical.data.label_kinds import CLASS, NUMBER
from keras_caps.experiments.clinical.data.label_tables import YES_NO, LabelTable
from keras_caps.experiments.clinical.data.own_tables import Source
from keras_caps.experiments.clinical.data.rules import Rules
from keras_caps.experiments.runs.errors import InputError

HISTORY_HOURS = 48.0
VARIABLES, _VARIABLES_IN_0_2 = 200, 100
_SPLITS = {"train": "train", "tuning": "validation", "held_out": "test"}
_OTHER_SPLIT = "a subject outside the splits train, tuning and held_out"
_DEAD = "a death by the prediction time"
# Up to this many different integers are the classes of a task.
_MOST_CLASSES = 10
# Longer text is a note. Cutting it saves memory, and leaves it as rare as it was.
_LONGEST_TEXT = 200
_HOUR, _YEAR = np.timedelta64(3_600_000_000, "us"), np.timedelta64(31_557_600, "s")
_MAX_HISTORY_HOURS = 2e6  # Over two centuries.

_Path = str | os.PathLike[str]


def is_folder(events: Any) -> bool:
    return is_path(events) and Path(events, "data").expanduser().is_dir()


def open_folder(
    folder: _Path, labels: _Path | None, rules: Rules, **roles: Any
) -> Source:
    """Reads the labels. `roles` are those that `LabelTable` takes."""
    from tfds_builders.reading import files, meds

    if rules.columns or rules.time_unit:
        raise InputError(
            "MEDS fixes its columns and times: give no `columns` or `time_unit`."
        )
    history = HISTORY_HOURS if rules.history is None else rules.history
    if not 0 < history <= _MAX_HISTORY_HOURS:
        raise InputError(
            f"`history` must be above 0 and up to {_MAX_HISTORY_HOURS:,.0f} hours. "
            f"Received: history={history}"
        )
    if (variables := rules.variables) is None:
        variables = _VARIABLES_IN_0_2 if rules.is_earlier else VARIABLES
    if isinstance(variables, int) and variables < 1:
        raise InputError(f"`variables` must be at least 1. Received: {variables}")
    rules = dataclasses.replace(rules, history=history, variables=variables)

    folder = Path(folder).expanduser()
    paths = meds.data_files(folder)
    name, task = meds.find_task(folder, None if labels is None else Path(labels))
    with files.encoded_as(rules.encoding):
        stays = meds.read_labels(task)
    ids = stays.subject.astype(str) + "@" + stays.time.map(pd.Timestamp.isoformat)
    table = pd.DataFrame(
        {"id": ids, "patient": stays.subject, "prediction_time": stays.time}
    )
    # MEDS names a label by its file, which another site may have called otherwise.
    name = rules.source.get("task", name)
    name = f"{name} label" if name.lower() in (*table, "split") else name
    kinds = {}
    for column in stays.columns.intersection(meds.VALUE_COLUMNS):
        table[name], kinds[name] = stays[column], _kind(stays[column], rules)

    excluded = {}
    if (split_of := meds.read_splits(folder)) is not None:
        splits = stays.subject.map(split_of).map(_SPLITS)
        # Version 0.2 dealt all patients anew if a split was missing.
        if rules.source or not rules.is_earlier or splits.nunique() == len(_SPLITS):
            table["split"] = splits.fillna("")
        if "split" in table and not rules.source:
            excluded[_OTHER_SPLIT] = splits.isna().set_axis(ids)
    shards = _Shards(stays, list(ids), rules)

    def read(log: EventLog, **_: Any) -> None:
        log.add(functools.partial(shards.parts, paths))
        log.timed_elsewhere = shards.timed
        if not rules.is_earlier:
            excluded[_DEAD] = pd.Series(shards.is_dead, ids)

    return Source(read, LabelTable(table, rules, **roles), rules, kinds, excluded)


def _kind(values: pd.Series, rules: Rules) -> str:
    """MEDS has integers for tasks of several classes, and for ordinal ones."""
    if values.name == "integer_value" and not rules.is_earlier:
        if values.dropna().isin((0, 1)).all():
            return YES_NO
        return CLASS if values.nunique() <= _MOST_CLASSES else NUMBER
    others = {"boolean_value": YES_NO, "categorical_value": CLASS}
    return others.get(str(values.name), NUMBER)


class _Shards:
    """Copies each event to the stays that may see it. It runs on several threads.

    Attributes:
        is_dead: Marks the stays whose subject has died by the prediction time.
        timed: The codes that have a time anywhere in the subjects' records.
    """

    def __init__(self, stays: pd.DataFrame, ids: list[str], rules: Rules) -> None:
        self._ids, self._is_earlier = ids, rules.is_earlier
        self._ends = stays.time.to_numpy("datetime64[us]")
        self._history = (rules.history or 0) * _HOUR
        self._subjects, subject = np.unique(stays.subject, return_inverse=True)
        # Ranks of times, unlike the times, fit one key together with the subject.
        self._times, rank = np.unique(self._ends, return_inverse=True)
        self._width = len(self._times) + 1
        self._keys = subject * self._width + rank
        self.is_dead = np.zeros(len(stays), bool)
        self.timed: set[str] = set()

    def parts(self, paths: list[Path]) -> Iterator[Part]:
        from tfds_builders.reading.meds import map_events

        return (part for path in paths for part in map_events(path, self._part))

    def _part(self, rows: Any) -> Part:
        from tfds_builders.reading.cells import Times
        from tfds_builders.reading.meds import moments

        subjects = rows.ids("subject_id")
        is_labelled = np.isin(subjects, self._subjects)
        rows = rows.where(is_labelled)
        subject = self._subjects.searchsorted(subjects[is_labelled])
        time = moments(rows, "time", optional=True)
        is_static, code = np.isnat(time), rows.trimmed("code")
        is_birth, is_death, is_sex = self._special(code, is_static)
        self.timed.update(pc.unique(code.filter(pa.array(~is_static))).to_pylist())

        earliest = np.where(is_static, 0, self._times.searchsorted(time))
        latest = self._times.searchsorted(time + self._history, "right")
        latest[is_static | is_birth | is_death | is_sex] = len(self._times)
        first, last = self._keys.searchsorted(
            subject * self._width + [earliest, latest]
        )
        used = last > first
        first, copies = first[used], (last - first)[used]
        # For each copy, its row among those used, and its stay.
        row = np.repeat(np.arange(len(copies)), copies)
        stay = np.arange(len(row)) + (first - (copies.cumsum() - copies))[row]
        self.is_dead[stay[is_death[used][row]]] = True

        rows = rows.where(used)
        code, codes, value = self._readings(rows, is_birth[used], is_sex[used])
        time, value, born = time[used][row], value[row], is_birth[used][row]
        value[born] = (self._ends[stay[born]] - time[born]) / _YEAR
        seconds = (time - np.datetime64(0, "us")) / np.timedelta64(1, "s")
        seconds[born | is_sex[used][row]] = np.nan
        stay, ids = pd.factorize(stay)
        return Part(
            stay,
            [self._ids[number] for number in ids.tolist()],
            Times(seconds, "timestamps"),
            code[row],
            codes,
            value.astype(float),
            lambda event: f"{rows.file}, {rows.place_of(int(row[event]))}",
        )

    def _special(self, code: pa.Array, is_static: np.ndarray) -> list[np.ndarray]:
        """Marks the births, the deaths, and the rows that give a subject's sex."""
        distinct = code.dictionary_encode()

        def marks(pattern: str) -> np.ndarray:
            found = pc.match_substring_regex(distinct.dictionary, pattern)
            return _numpy(found)[distinct.indices.to_numpy()]

        if self._is_earlier:
            is_sex = is_static & marks(r"(?i)^(GENDER|SEX)//(F|FEMALE|M|MALE)$")
            return [marks("^MEDS_BIRTH$") & ~is_static, np.zeros_like(is_sex), is_sex]
        return [
            marks("^MEDS_BIRTH(//|$)") & ~is_static,
            marks("^MEDS_DEATH(//|$)"),
            marks(r"(?i)^(GENDER|SEX)//?(F|FEMALE|M|MALE)$"),
        ]

    def _readings(
        self, rows: Any, is_birth: np.ndarray, is_sex: np.ndarray
    ) -> tuple[np.ndarray, Any, np.ndarray]:
        """Each row's place among the distinct codes, those, and each row's number."""
        from tfds_builders.reading.cells import LARGEST

        code = rows.trimmed("code")
        rows.refuse(_numpy(pc.equal(code, "")), "code", "the cell is empty")
        value = np.full(len(rows), np.nan)
        text = unit = pa.repeat("", len(rows))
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
        if not self._is_earlier:
            text = pc.utf8_slice_codeunits(text, 0, _LONGEST_TEXT)
            unit = rows.trimmed("unit") if "unit" in rows else unit
        value = np.where(np.abs(value) <= LARGEST, value, np.nan).astype("float32")
        is_male = pc.match_substring_regex(code.filter(pa.array(is_sex)), "(?i)/M")
        value[is_sex], value[is_birth] = _numpy(is_male), 0

        is_fact = pa.array(is_birth | is_sex)
        name = pc.if_else(is_fact, pc.if_else(pa.array(is_birth), "age", "sex"), code)
        unit = pc.if_else(is_fact, "", unit)
        text = pc.if_else(pa.array(np.isnan(value)), text, None)
        distinct = (
            c.dictionary_encode(null_encoding="encode") for c in (name, unit, text)
        )
        columns = [(c.indices.to_numpy(), c.dictionary.to_pylist()) for c in distinct]
        return *coded(*columns), value


def _numpy(array: pa.Array) -> np.ndarray:
    return array.to_numpy(zero_copy_only=False)
