"""Turns one record file into 48 hourly steps."""

import dataclasses
import functools
import re

import numpy as np

from tfds_builders.account import Account
from tfds_builders.errors import DataError
from tfds_builders.hourly import carry_forward
from tfds_builders.physionet2012.variables import (
    AGE,
    GENDER,
    HEIGHT,
    ICU_TYPE,
    STEPS,
    VARIABLE_NAMES,
    VARIABLES,
    Variable,
)
from tfds_builders.reading.files import MAX_RECORD_BYTES, File
from tfds_builders.reading.rows import Rows
from tfds_builders.reading.table import Table

UNREADABLE = "dropped: the value is not a plain number"
UNKNOWN_PARAMETER = "dropped: unknown parameter"
TOO_LATE = "dropped: after hour 48"

_RECORD_ID = Variable("RecordID", -1, 0, 1e15)
_PARAMETERS = (*VARIABLES, AGE, GENDER, HEIGHT, ICU_TYPE, _RECORD_ID)
_INDEX = {variable.name.lower(): index for index, variable in enumerate(_PARAMETERS)}
# Set c has rows without a name, which are no cause for a warning.
_UNKNOWN, _BLANK = -1, -2
_INDEX[""] = _BLANK
_TYPICAL, _LOW, _HIGH = np.array([variable[1:] for variable in _PARAMETERS]).T
_WEIGHT, _URINE = VARIABLE_NAMES.index("Weight"), VARIABLE_NAMES.index("Urine")
_WHOLE = [_PARAMETERS.index(variable) for variable in (GENDER, ICU_TYPE, _RECORD_ID)]
# Spreadsheets add seconds.
_TIME = re.compile(r"(\d{1,4}):([0-5]\d)(?::00)?", re.ASCII)


@dataclasses.dataclass(frozen=True)
class Record:
    file: str
    id: int | None
    icu_type: int | None
    is_empty: bool
    series: np.ndarray


@functools.lru_cache(maxsize=8192)
def _minute(text: str) -> int:
    match = _TIME.fullmatch(text)
    return int(match[1]) * 60 + int(match[2]) if match else -1


def _parse(rows: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    minute = np.array(list(map(_minute, rows.trimmed("Time").to_pylist())))
    rows.refuse(minute < 0, "Time", "expected the time since admission as HH:MM")
    names = rows.trimmed("Parameter").dictionary_encode()
    known = [
        _INDEX.get(name.lower(), _UNKNOWN) for name in names.dictionary.to_pylist()
    ]
    parameter = np.array(known)[names.indices.to_numpy()]
    if (parameter < 0).all():
        raise DataError(f"{rows.file}, column Parameter: no name is the challenge's.")
    value = rows.numbers_or_nan("Value")
    is_descriptor = parameter >= len(VARIABLES)
    if np.isnan(value[is_descriptor]).any():
        rows.where(is_descriptor).numbers("Value", optional=True)
    is_fraction = np.isin(parameter, _WHOLE) & (value % 1 > 0)
    rows.refuse(is_fraction, "Value", "expected a whole number")
    return minute, parameter, value


def _hourly(minute: np.ndarray, variable: np.ndarray, value: np.ndarray) -> np.ndarray:
    """Gives `[steps, variables]`: each hour's mean (for urine, its sum), or NaN."""
    # 48:00 belongs to the last hour.
    cell = np.minimum(minute // 60, STEPS - 1) * len(VARIABLES) + variable
    # Summing in a fixed order keeps the last bit independent of the order of rows.
    order = np.argsort(value)
    size = STEPS * len(VARIABLES)
    total = np.bincount(cell[order], value[order], size).reshape(STEPS, -1)
    count = np.bincount(cell, minlength=size).reshape(STEPS, -1)
    count[:, _URINE] = count[:, _URINE] > 0
    return np.divide(total, count, out=np.full(total.shape, np.nan), where=count > 0)


def read_record(file: File, account: Account) -> Record:
    minute, parameter, value = _parse(
        Table(file, ["Time", "Parameter", "Value"]).read(max_bytes=MAX_RECORD_BYTES)
    )
    possible = (value >= _LOW[parameter]) & (value <= _HIGH[parameter])

    def descriptor(variable: Variable) -> float | None:
        found = set(value[possible & (parameter == _INDEX[variable.name.lower()])])
        if len(found) > 1:
            raise DataError(
                f"{file} has more than one {variable.name}. Each file holds one stay."
            )
        return float(found.pop()) if found else None

    record_id, icu_type = descriptor(_RECORD_ID), descriptor(ICU_TYPE)
    on_admission = (parameter == _WEIGHT) & (minute == 0)
    weights = value[on_admission & possible]
    static = np.array(
        [
            *map(descriptor, (AGE, GENDER, HEIGHT)),
            weights.mean() if len(weights) else None,
        ],
        float,
    )
    typical = [AGE.typical, GENDER.typical, HEIGHT.typical, _TYPICAL[_WEIGHT]]
    static = np.r_[np.where(np.isnan(static), typical, static), ~np.isnan(static[2:])]

    keep = parameter < len(VARIABLES)
    is_empty = not (keep & ~on_admission).any()
    account.events["read"] += keep.sum()
    for cause, bad in (
        ("dropped: blank parameter", parameter == _BLANK),
        (UNKNOWN_PARAMETER, parameter == _UNKNOWN),
        (TOO_LATE, minute > STEPS * 60),
        (UNREADABLE, np.isnan(value)),
        ("dropped: unknown (-1) or impossible value", ~possible),
    ):
        account.events[cause] += (keep & bad).sum()
        keep &= ~bad
    account.events["kept"] += keep.sum()

    observed = _hourly(minute[keep], parameter[keep], value[keep])
    series = np.hstack(
        [
            carry_forward(observed, _TYPICAL[: len(VARIABLES)]),
            ~np.isnan(observed),
            np.tile(static, (STEPS, 1)),
        ]
    )
    return Record(
        str(file),
        None if record_id is None else int(record_id),
        None if icu_type is None else int(icu_type),
        is_empty,
        series.astype(np.float32),
    )
