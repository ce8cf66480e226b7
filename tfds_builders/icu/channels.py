"""Lays a stay's observations out as hourly steps and channels."""

from typing import Any, NamedTuple

import numpy as np

from tfds_builders.hourly import carry_forward
from tfds_builders.icu.variables import (
    VARIABLE_NAMES,
    VARIABLES,
    Variable,
)

# The benchmark's allowance for rounding, in hours.
EPSILON = 1e-6
MAX_STAY_DAYS = 1_000
TOO_LONG = f"the stay is beyond the limit of {MAX_STAY_DAYS:,} days"


class Observations(NamedTuple):
    """Parallel arrays in time order. A category's value is its one-hot position."""

    hours: np.ndarray
    variable: np.ndarray
    value: np.ndarray


def step_count(hours: float) -> int:
    return int(hours + 1.0 - EPSILON)


def _score_order(answer: str) -> tuple[float, str]:
    return float(answer.split()[0]), answer


class Channels:
    """The channels of one config: 76 for the benchmark, 60 if `clean`."""

    def __init__(self, clean: bool) -> None:
        self.clean = clean
        # For each variable, the one-hot position of each spelling.
        self.positions: dict[Variable, dict[str, int]] = {}
        self.names: list[str] = []
        sources, categories, normal = [], [], []
        for index, variable in enumerate(VARIABLES):
            answers = self._lay_out(variable)
            self.names += [f"{variable.name}->{a}" for a in answers] or [variable.name]
            sources += [index] * (len(answers) or 1)
            categories += list(range(len(answers))) or [-1]
            normal.append(
                self.positions[variable].get(str(variable.normal), variable.normal)
            )
        self.masks = slice(len(self.names), None)
        self.names += [f"mask->{name}" for name in VARIABLE_NAMES]
        self._source, self._category = np.array(sources), np.array(categories)
        self._normal = np.array(normal, np.float32)

    def _lay_out(self, variable: Variable) -> list[str]:
        channel_of = {
            spelling: answer if self.clean else spelling
            for spelling, answer in variable.categories.items()
        }
        answers = list(dict.fromkeys(channel_of.values()))
        if self.clean:
            answers.sort(key=_score_order)
        self.positions[variable] = {
            spelling: answers.index(answer) for spelling, answer in channel_of.items()
        }
        return answers

    def series(self, observations: Observations, hours: float) -> np.ndarray:
        """Gives `[steps, channels]` for a stay of `hours`."""
        steps = max(step_count(hours), 1)
        # Step 0 covers [0, 1], and step k covers (k, k + 1].
        step = (observations.hours - EPSILON).astype(np.int64)
        inside = (observations.hours > -EPSILON) & (step < steps)
        inside = np.flatnonzero(inside & (observations.hours <= hours + EPSILON))
        latest = np.full(steps * len(VARIABLES), -1)
        cell = step[inside] * len(VARIABLES) + observations.variable[inside]
        np.maximum.at(latest, cell, inside)
        values = np.append(observations.value, np.nan).astype(np.float32)
        observed = values[latest].reshape(steps, len(VARIABLES))
        filled = carry_forward(observed, self._normal)[:, self._source]
        encoded = np.where(self._category < 0, filled, filled == self._category)
        return np.hstack([encoded, ~np.isnan(observed)], dtype=np.float32)

    def metadata(self) -> dict[str, Any]:
        index = self.names.index
        return {
            "channel_names": self.names,
            "continuous": {
                name: [index(name), index(f"mask->{name}")]
                for name in VARIABLE_NAMES
                if name in self.names
            },
            "mask_channels": list(range(len(self.names)))[self.masks],
            "demographics": {},
        }
