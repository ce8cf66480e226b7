"""Made-up diagnoses, and the traces that they leave in hourly values.

The traces are arbitrary, and say nothing about the diseases whose names they borrow.
"""

from typing import NamedTuple

import numpy as np
from scipy import signal, special

from tfds_builders.icu import variables as v


class Signal(NamedTuple):
    """A value that varies by `spread`, and is charted in a `rate` of the hours."""

    variable: v.Variable
    mean: float
    spread: float
    low: float
    high: float
    resolution: float
    rate: float


SIGNALS = (
    Signal(v.HEART_RATE, 86, 9, 30, 190, 1, 0.85),
    Signal(v.SYSTOLIC, 120, 11, 50, 230, 1, 0.8),
    Signal(v.DIASTOLIC, 61, 7, 20, 130, 1, 0.8),
    Signal(v.MEAN_PRESSURE, 79, 8, 30, 160, 1, 0.8),
    Signal(v.RESPIRATORY_RATE, 20, 2.5, 5, 50, 1, 0.8),
    Signal(v.SATURATION, 95, 1.3, 70, 100, 1, 0.8),
    Signal(v.TEMPERATURE, 37, 0.4, 33, 41.5, 0.1, 0.35),
    Signal(v.GLUCOSE, 140, 20, 40, 500, 1, 0.25),
    Signal(v.PH, 7.39, 0.035, 6.9, 7.7, 0.01, 0.15),
    Signal(v.INSPIRED_OXYGEN, 50, 8, 21, 100, 5, 0.15),
    Signal(v.COMA_TOTAL, 12, 1.5, 3, 15, 1, 0.15),
)
_LABELS = len(v.LABEL_NAMES)
_SIGNALS_PER_TRACE = 3
_STRENGTH = 0.48
# The traces are the same for every seed, so a model carries over between cohorts.
_WORLD_SEED = 2018


class Physiology:
    """The diagnoses' frequencies, how they go together, and their traces."""

    def __init__(self) -> None:
        random = np.random.default_rng(_WORLD_SEED)
        self._threshold = special.ndtri(
            random.permutation(np.geomspace(0.06, 0.42, _LABELS))
        )
        shared = random.normal(size=(4, _LABELS))
        self._shared = 0.55 * shared / np.linalg.norm(shared, axis=0)
        self._effect = np.zeros((_LABELS, len(SIGNALS)), np.float32)
        rates = np.array([s.rate for s in SIGNALS])
        for effect in self._effect:
            chosen = random.choice(
                len(SIGNALS), _SIGNALS_PER_TRACE, replace=False, p=rates / rates.sum()
            )
            effect[chosen] = _STRENGTH * random.choice([-1, 1], _SIGNALS_PER_TRACE)
        self._centre = random.uniform(4, 40, _LABELS)
        self._period = random.uniform(10, 26, _LABELS)

    def diagnose(self, stays: int, random: np.random.Generator) -> np.ndarray:
        """Gives `[stays, labels]` severities, which are 0 without the diagnosis."""
        own = np.sqrt(1 - 0.55**2) * random.normal(size=(stays, _LABELS))
        risk = random.normal(size=(stays, 4)) @ self._shared + own
        return (risk < self._threshold) * random.gamma(5, 1 / 5, (stays, _LABELS))

    def _shapes(self, hours_left: np.ndarray) -> np.ndarray:
        """Gives `[hours, labels]`: a level, a drift, an episode or a rhythm each."""
        left = hours_left[:, None]
        kinds = np.broadcast_arrays(
            np.float32(0.9),
            1.6 * np.clip(1 - left / 45, 0, 1),
            1.8 * np.exp(-0.5 * ((left - self._centre) / 6) ** 2),
            1.1 * np.sin(2 * np.pi * left / self._period),
        )
        return np.choose(np.arange(_LABELS) % len(kinds), kinds)

    def course(
        self, severity: np.ndarray, hours: np.ndarray, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Gives each hour's stay and number, and `[hours, signals]` in `spread`s."""
        stay = np.repeat(np.arange(len(hours)), hours)
        hour = np.arange(len(stay)) - np.repeat(np.cumsum(hours) - hours, hours)
        shapes = self._shapes(np.arange(hours.max()))[hours[stay] - 1 - hour]
        traces = (severity[stay] * shapes) @ self._effect
        constitution = 0.4 * random.normal(size=(len(hours), len(SIGNALS)))
        wander = signal.lfilter([0.3], [1, -0.8], random.normal(size=traces.shape), 0)
        return stay, hour, traces + constitution[stay] + wander
