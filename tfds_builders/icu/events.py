"""Streams the event tables, and keeps 16 bytes for each event that counts."""

import dataclasses

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from tqdm import tqdm

from tfds_builders.account import Account
from tfds_builders.icu.channels import Channels
from tfds_builders.icu.cohort import clock_times
from tfds_builders.icu.databases import EVENT_TABLES
from tfds_builders.icu.event_store import EventStore
from tfds_builders.icu.sources import RawTables
from tfds_builders.icu.values import (
    Dropped,
    charted_value,
    warn_of_blanked_none,
)
from tfds_builders.icu.variables import VARIABLE_OF_ITEM, VARIABLES
from tfds_builders.reading.rows import MISSING, NO_ID, Rows

_NEW_EYE_OPENING_ITEM = 220739
# What MIMIC-IV puts in place of text that it hides, and of many numbers too.
_HIDDEN = "___"
_IS_WANTED = np.zeros(max(VARIABLE_OF_ITEM) + 2, bool)
_IS_WANTED[list(VARIABLE_OF_ITEM)] = True

# ITEMID, VALUE and VALUEUOM.
Reading = tuple[int, str, str]


@dataclasses.dataclass
class _Batch:
    """Events of cohort stays. `reading` indexes the distinct `readings`."""

    counts: dict[str, int]
    stay: np.ndarray
    seconds: np.ndarray
    reading: np.ndarray
    readings: list[Reading]


class _Selector:
    """Picks the cohort's events from some rows. It runs on several threads."""

    def __init__(self, stays: pd.DataFrame, stay_id: str, clean: bool) -> None:
        self._by_admission = np.argsort(stays.admission.to_numpy())
        self._admissions = stays.admission.to_numpy()[self._by_admission]
        self._subject = stays.subject.to_numpy()
        self._icustay = stays.icustay.to_numpy()
        self._stay_id, self._clean = stay_id, clean

    def __call__(self, rows: Rows) -> _Batch:
        counts = {"read": len(rows)}
        item = rows.ids("ITEMID")
        wanted = _IS_WANTED.take(item, mode="clip")
        rows, item = rows.where(wanted), item[wanted]
        counts["dropped: not one of the 17 variables"] = len(wanted) - len(rows)

        admission = rows.ids("HADM_ID", optional=True)
        nearest = np.searchsorted(self._admissions, admission)
        nearest = nearest.clip(max=len(self._admissions) - 1)
        stay = self._by_admission[nearest]
        in_cohort = self._admissions[nearest] == admission
        in_cohort &= self._subject[stay] == rows.ids("SUBJECT_ID")
        icustay = np.full(len(rows), NO_ID)
        if self._stay_id in rows:
            icustay = rows.ids(self._stay_id, optional=True)
        keep = np.ones(len(rows), bool)
        for cause, bad in (
            ("no HADM_ID", admission == NO_ID),
            ("admission outside the cohort", ~in_cohort),
            ("another ICU stay", (icustay != NO_ID) & (icustay != self._icustay[stay])),
        ):
            counts[f"dropped: {cause}"] = int((keep & bad).sum())
            keep &= ~bad

        rows = rows.where(keep)
        seconds = clock_times(rows, "CHARTTIME").astype(np.int64)
        return _Batch(counts, stay[keep], seconds, *self._readings(rows, item[keep]))

    def _readings(
        self, rows: Rows, item: np.ndarray
    ) -> tuple[np.ndarray, list[Reading]]:
        # Spaces count in the benchmark's rules, unless the file pads every cell.
        first_item = rows.text("ITEMID")[:1].to_pylist()
        trim = self._clean or any(text != text.strip() for text in first_item)
        value = rows.trimmed("VALUE") if trim else rows.text("VALUE")
        rows.refuse_mixed_marks("VALUE", value)
        if "VALUENUM" in rows:
            value = _unhidden(rows, value)
        unit = rows.text("VALUEUOM") if "VALUEUOM" in rows else pa.repeat("", len(rows))
        columns = [c.dictionary_encode() for c in (pa.array(item), value, unit)]
        shape = [max(len(column.dictionary), 1) for column in columns]
        combined = np.ravel_multi_index([c.indices.to_numpy() for c in columns], shape)
        reading, distinct = pd.factorize(combined)
        items, values, units = (
            column.dictionary.take(index)
            for column, index in zip(
                columns, np.unravel_index(distinct, shape), strict=True
            )
        )
        values = rows.with_decimal_points(values)
        lists = items.to_pylist(), values.to_pylist(), units.to_pylist()
        return reading, list(zip(*lists, strict=True))


def _unhidden(rows: Rows, value: pa.Array) -> pa.Array:
    """Puts VALUENUM, written as a plain decimal, wherever `value` is hidden."""
    is_hidden = pc.equal(value, _HIDDEN)
    hidden = rows.where(is_hidden.to_numpy(zero_copy_only=False))
    numbers = pa.array(hidden.numbers("VALUENUM", optional=True), from_pandas=True)
    text = numbers.cast(pa.string()).fill_null("")
    return pc.replace_with_mask(value, is_hidden, text)


class _Readings(dict[Reading, int]):
    """Numbers each distinct reading, so that the rules run once for it."""

    def __init__(self, channels: Channels) -> None:
        super().__init__()
        self._channels = channels
        self.causes = list(Dropped)
        self.value: list[float] = []
        # Of two readings at one time, the one with the greater strength wins.
        self.strength: list[tuple[int, str, float]] = []

    def __missing__(self, reading: Reading) -> int:
        """Gives a number from 0, or for a dropped reading `~index` of its cause."""
        value = charted_value(*reading, self._channels)
        if isinstance(value, Dropped):
            return self.setdefault(reading, ~self.causes.index(value))
        variable = VARIABLE_OF_ITEM[reading[0]]
        by_text = VARIABLES[variable].kept_as_text and not self._channels.clean
        self.value.append(value)
        self.strength.append((variable, reading[1] if by_text else "", value))
        return self.setdefault(reading, len(self.value) - 1)


def read_events(
    tables: RawTables, stays: pd.DataFrame, channels: Channels, account: Account
) -> EventStore:
    select = _Selector(stays, tables.database.stay_id, channels.clean)
    readings, store = _Readings(channels), EventStore(stays)

    def add(batch: _Batch) -> int:
        code = np.array([readings[r] for r in batch.readings], np.int32)[batch.reading]
        variable = np.array([VARIABLE_OF_ITEM[r[0]] for r in batch.readings], np.int8)
        kept = code >= 0
        store.add(
            batch.stay[kept],
            batch.seconds[kept],
            variable[batch.reading[kept]],
            code[kept],
        )
        dropped = np.bincount(~code[~kept], minlength=len(readings.causes))
        account.events.update(batch.counts)
        for cause, count in zip(readings.causes, dropped, strict=True):
            account.events[cause.value] += count
        return int(kept.sum())

    sizes = [p.stat().st_size for name in EVENT_TABLES for p in tables.paths[name]]
    with tqdm(
        total=sum(sizes), unit="B", unit_scale=True, leave=False, disable=None
    ) as progress:
        for name in EVENT_TABLES:
            progress.set_description(f"Reading {name}")
            read_before = account.events["read"]
            usable = sum(
                add(batch)
                for part in tables.parts(name)
                for batch in part.map(select, progress.update)
            )
            account.rows[name] = account.events["read"] - read_before
            if not usable:
                account.warn(
                    f"No row of {tables.paths[name][0]} has a usable value of the 17 "
                    "variables for a stay of the cohort."
                )
    eye_openings = {text for item, text, _ in readings if item == _NEW_EYE_OPENING_ITEM}
    if eye_openings & MISSING and "None" not in eye_openings:
        warn_of_blanked_none(tables.paths["CHARTEVENTS"][0], account)
    store.set_readings(readings.value, readings.strength)
    return store
