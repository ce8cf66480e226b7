"""Charts simulated values as lines of CHARTEVENTS and LABEVENTS.

Lines are joined from ready-made pieces of text, which is several times faster than a
CSV writer, and keeps the real files' quoting.
"""

from collections.abc import Sequence
from typing import IO, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tfds_builders.icu import variables as v
from tfds_builders.icu.simulator.physiology import SIGNALS, Signal
from tfds_builders.icu.simulator.schemas import Schema

# Each variable's item in the older and in the newer charting system, and its unit.
_ITEMS = {
    v.HEART_RATE: (211, 220045, "bpm"),
    v.SYSTOLIC: (51, 220179, "mmHg"),
    v.DIASTOLIC: (8368, 220180, "mmHg"),
    v.MEAN_PRESSURE: (52, 220181, "mmHg"),
    v.RESPIRATORY_RATE: (618, 220210, "insp/min"),
    v.SATURATION: (646, 220277, "%"),
    v.TEMPERATURE: (676, 223761, "Deg."),
    v.GLUCOSE: (50931, 50809, "mg/dL"),
    v.PH: (50820, 50820, "units"),
    v.INSPIRED_OXYGEN: (3420, 223835, "%"),
    v.WEIGHT: (763, 226512, "kg"),
    v.HEIGHT: (226730, 226730, "cm"),
}
_ON_ADMISSION = (
    Signal(v.WEIGHT, 81, 18, 40, 200, 0.5, 0.9),
    Signal(v.HEIGHT, 170, 10, 140, 205, 1, 0.3),
)
_LAB_VARIABLES = (v.GLUCOSE, v.PH)
_COMA_PARTS = (v.EYE_OPENING, v.MOTOR_RESPONSE, v.VERBAL_RESPONSE)
_OTHER_VALUES = (
    *("Normal Sinus", "Clear", "Right Side", "Moderate", "Full resistance", "None"),
    *("Warm, dry", 'Turned "q2h"', "Side to Side", "1", "5", "10", "35", "120", "0.5"),
)
_OTHER_ITEMS = (212, 547, 599, 742, 220048, 223875, 224641, 224650)
_OTHER_LAB_ITEMS = (50868, 50912, 51221)
_CHARTED_GLUCOSE, _HIDDEN_GLUCOSE = 220621, 50931
_MINUTES = (0, 15, 30, 45)


class Events(NamedTuple):
    """`hour` indexes the simulated hours, and `reading` a chart's readings."""

    hour: np.ndarray
    reading: np.ndarray


def _levels(signal: Signal) -> np.ndarray:
    return np.arange(signal.low, signal.high + signal.resolution / 2, signal.resolution)


def _coma_answer(variable: v.Variable, total: int, is_new: bool) -> str:
    best = 4 if variable is v.EYE_OPENING else 6 if variable is v.MOTOR_RESPONSE else 5
    score = str(1 + round((total - 3) / 12 * (best - 1)))
    return next(
        spelling
        for spelling, answer in variable.categories.items()
        if answer[0] == score and spelling[0].isdigit() != is_new
    )


class Chart:
    """Every item and value that can be charted, and the two open event tables."""

    def __init__(self, schema: Schema, streams: dict[str, IO[bytes]]) -> None:
        self._schema, self._streams = schema, streams
        self._rows = dict.fromkeys(streams, 0)
        for name, stream in streams.items():
            stream.write(schema.header(schema.event_columns[name].split()).encode())
        self._readings: list[tuple[str, str, bool]] = []
        # For each signal, what one measurement charts: `[system, level]` readings each.
        self._charted = {s: self._add_signal(s) for s in (*SIGNALS, *_ON_ADMISSION)}
        # The laboratory has 8% of MIMIC-III's rows, and 27% of MIMIC-IV's.
        others = _OTHER_ITEMS * 4 if schema.has_old_system else _OTHER_ITEMS[4:] * 2
        self._other = np.array(
            [
                self._add(item, value, "", is_lab=item in _OTHER_LAB_ITEMS)
                for item in others + _OTHER_LAB_ITEMS
                for value in _OTHER_VALUES
            ]
        )
        items, values, is_lab = zip(*self._readings, strict=True)
        self._item, self._value = pa.array(items), pa.array(values)
        self._is_lab = np.array(is_lab)

    def _add(
        self,
        item: int,
        value: str,
        unit: str,
        *,
        is_lab: bool = False,
        is_hidden: bool = False,
    ) -> int:
        number = value if value.replace(".", "").isdigit() else ""
        value = "___" if is_hidden else value
        cells = self._schema.cells(item, value, number, unit, is_lab)
        self._readings.append((str(item), cells, is_lab))
        return len(self._readings) - 1

    def _add_signal(self, signal: Signal) -> list[np.ndarray]:
        def measurement(level: float, system: int) -> list[int]:
            if signal.variable is v.COMA_TOTAL:
                parts = [
                    self._add(
                        part.items[system],
                        _coma_answer(part, int(level), system == 1),
                        "",
                    )
                    for part in _COMA_PARTS
                ]
                # Only the older system has a total.
                return [
                    *parts,
                    -1 if system else self._add(198, f"{level:g}", "points"),
                ]
            if signal.variable is v.GLUCOSE and not self._schema.has_old_system:
                # MIMIC-IV hides the laboratory's text, and has a twin in the chart.
                text = f"{level:.5g}"
                return [
                    self._add(_CHARTED_GLUCOSE, text, "mg/dL"),
                    self._add(
                        _HIDDEN_GLUCOSE, text, "mg/dL", is_lab=True, is_hidden=True
                    ),
                ]
            item, unit = _ITEMS[signal.variable][system], _ITEMS[signal.variable][2]
            if signal.variable is v.TEMPERATURE:
                level, unit = (level * 1.8 + 32, "?F") if system else (level, "Deg. C")
            is_lab = signal.variable in _LAB_VARIABLES
            return [self._add(int(item), f"{level:.5g}", unit, is_lab=is_lab)]

        readings = [
            [measurement(x, system) for x in _levels(signal)] for system in (0, 1)
        ]
        return list(np.moveaxis(np.array(readings), -1, 0))

    def measure(
        self,
        course: np.ndarray,
        is_first_hour: np.ndarray,
        system: np.ndarray,
        repeats: int,
        random: np.random.Generator,
    ) -> list[Events]:
        """Measures each signal with noise, up to `repeats` times in each hour."""
        events = []
        for index, (signal, charted) in enumerate(self._charted.items()):
            if signal in _ON_ADMISSION:
                hour = np.flatnonzero(is_first_hour)
                hour = hour[random.random(len(hour)) < signal.rate]
                deviation = random.normal(size=len(hour))
            else:
                hour = np.nonzero(random.random((len(course), repeats)) < signal.rate)[
                    0
                ]
                deviation = course[hour, index] + 0.5 * random.normal(size=len(hour))
            value = np.clip(
                signal.mean + signal.spread * deviation, signal.low, signal.high
            )
            level = np.rint((value - signal.low) / signal.resolution).astype(int)
            for readings in charted:
                reading = readings[system[hour], level]
                events.append(Events(hour[reading >= 0], reading[reading >= 0]))
        return events

    def clutter(self, count: int, hours: int, random: np.random.Generator) -> Events:
        """Gives events of items that the benchmark ignores."""
        return Events(
            random.integers(hours, size=count), random.choice(self._other, count)
        )

    def write(
        self,
        events: Sequence[Events],
        stays: pd.DataFrame,
        stay: np.ndarray,
        hour: np.ndarray,
        random: np.random.Generator,
    ) -> None:
        """Writes `events`; `stay` and `hour` place each simulated hour in `stays`."""
        when, reading = map(np.concatenate, zip(*events, strict=True))
        order = np.argsort(when, kind="stable")
        when, reading = when[order], reading[order]
        start = stays.INTIME.to_numpy().astype("datetime64[m]")[stay] + 1 + 60 * hour
        moments = (start[:, None] + np.array(_MINUTES)).astype("datetime64[s]")
        clock = pa.array(moments.ravel()).cast(pa.string())
        moment = when * len(_MINUTES) + random.integers(len(_MINUTES), size=len(when))
        for name, stream in self._streams.items():
            is_lab = name == "LABEVENTS"
            rows = np.flatnonzero(self._is_lab[reading] == is_lab)
            ids = stays.SUBJECT_ID.astype(str) + "," + stays.HADM_ID.astype(str)
            if not is_lab:
                ids += "," + stays.ICUSTAY_ID.astype(str)
            first = self._rows[name] + (10**7 if is_lab else 10**8)
            pieces = {
                "number": pa.array(first + np.arange(len(rows))).cast(pa.string()),
                "ids": pa.array(ids.tolist()).take(stay[when[rows]]),
                "item": self._item.take(reading[rows]),
                "time": clock.take(moment[rows]),
                "cells": self._value.take(reading[rows]),
            }
            order_in_line = self._schema.event_pieces[name]
            lines = pc.binary_join_element_wise(
                *(pieces.get(piece, piece) for piece in order_in_line), ","
            )
            if len(lines):
                _, offsets, text = lines.buffers()
                stream.write(text[: np.frombuffer(offsets, np.int32)[len(lines)]])
            self._rows[name] += len(rows)
