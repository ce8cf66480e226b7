"""From flat settings, as flags and tuners give them, to what a run uses."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import keras

from keras_caps.experiments.runs.errors import InputError
from keras_caps.experiments.runs.run_record import read_record
from keras_caps.settings import ALGORITHMS, Task, routings_with


def complete(task: Task, given: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return task.complete(given)
    except ValueError as error:
        raise InputError(str(error)) from None


def check_used(
    task: Task,
    given: Mapping[str, Any],
    resumed: str | os.PathLike[str] | None = None,
    variants: Sequence[Mapping[str, Any]] = ({},),
) -> None:
    """Refuses a routing's setting that no variant uses, and warns of any other.

    The others are sizes and rates, which a script may well give a routing and its
    baselines alike. A run in the folder `resumed` goes on with what it began with.
    """
    record = read_record(Path(resumed)) if resumed else None
    before = record["settings"] if record else {}
    runs = [{**given, **variant} for variant in variants]
    unused = [
        name
        for name in task.unused(runs[0])
        if name in given and given[name] != before.get(name)
        if not any(task.uses(name, run) for run in runs)
    ]
    network, routing = task.choices(runs[0])
    owner = f"{routing} routing" if routing in ALGORITHMS else f"The {routing} model"
    if len(runs) > 1:
        owner = "This choice of models"
    elif not task.uses(task.routing, runs[0]):
        owner = f"The {network} network"
    if foreign := [n for n in unused if routings_with(n) or n == task.routing]:
        raise InputError(f"{owner} has no setting {', '.join(foreign)}.")
    if unused:
        warnings.warn(f"This run has no use for {', '.join(unused)}.", stacklevel=3)


def schedule_epochs(settings: Mapping[str, Any]) -> int:
    return settings["schedule_epochs"] or settings["epochs"]


def routing_options(settings: Mapping[str, Any], steps: int) -> dict[str, Any]:
    """The routing layer's keyword arguments, annealed over `steps` batches."""
    names = ALGORITHMS[settings["routing"]].settings
    options = {name: settings[name] for name in names if settings.get(name) is not None}
    schedules = keras.optimizers.schedules
    if start := options.pop("temperature_start", None):
        ratio = options["temperature"] / start
        options["temperature"] = schedules.ExponentialDecay(start, steps, ratio)
    start, end = options.pop("eta_start", None), options.pop("eta_end", None)
    if start or end:
        options["eta"] = schedules.PolynomialDecay(start or end, steps, end or start)
    return options
