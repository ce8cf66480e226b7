"""Flat settings, as flags and tuners give them, as a routing layer's arguments."""

import dataclasses
from typing import Any

import keras

from keras_caps.experiments.runs.errors import InputError
from keras_caps.layers import ROUTINGS


@dataclasses.dataclass(frozen=True)
class RoutingSettings:
    """None leaves a setting at its default.

    Attributes:
        temperature_start: Where agglomerative routing's temperature starts from, to
            fall geometrically over the training.
        eta_start: Spectral routing's `eta`, which moves linearly to `eta_end`.
    """

    routing: str | None = None
    transform: str | None = None
    iterations: int | None = None
    kl_weight: float | None = None
    temperature: float | None = None
    temperature_start: float | None = None
    cooling: float | None = None
    eta_start: float | None = None
    eta_end: float | None = None

    def routing_options(self, routing: str, steps: int) -> dict[str, Any]:
        """The layer's keyword arguments, for a training of `steps` batches."""
        if routing not in ROUTINGS:
            raise InputError(
                f"`routing` must be one of {tuple(ROUTINGS)}. "
                f"Received: routing={routing!r}"
            )
        applicable = {
            "spectral": {"eta_start", "eta_end"},
            "em": {"iterations"},
            "dynamic": {"iterations", "kl_weight"},
            "agglomerative": {
                "iterations",
                "temperature",
                "temperature_start",
                "cooling",
            },
        }[routing] | {"transform"}
        names = [field.name for field in dataclasses.fields(RoutingSettings)][1:]
        options = {n: getattr(self, n) for n in names if getattr(self, n) is not None}
        if foreign := sorted(options.keys() - applicable):
            raise InputError(f"{routing} routing has no setting {', '.join(foreign)}.")

        schedules = keras.optimizers.schedules
        if start := options.pop("temperature_start", None):
            if not self.temperature:
                raise InputError("temperature_start needs a temperature to fall to.")
            ratio = self.temperature / start
            options["temperature"] = schedules.ExponentialDecay(start, steps, ratio)
        start, end = options.pop("eta_start", None), options.pop("eta_end", None)
        if start or end:
            options["eta"] = schedules.PolynomialDecay(
                start or end, steps, end or start
            )
        return options
