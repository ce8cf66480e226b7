"""From flat settings, as flags and tuners give them, to what a run uses."""

import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from keras_caps.experiments.runs.errors import InputError
from keras_caps.settings import ALGORITHMS, Task, routings_with


def complete(task: Task, given: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return task.complete(given)
    except ValueError as error:
        raise InputError(str(error)) from None


def choose(
    task: Task,
    given: Mapping[str, Any],
    resumed: Mapping[str, Any],
    variants: Sequence[Mapping[str, Any]] = ({},),
) -> dict[str, Any]:
    """All of a run's settings: those given, else those it began with, else defaults.

    Args:
        task: The task whose settings they are.
        given: The user's settings, which are checked.
        resumed: The settings of the run that is resumed, if one is.
        variants: What sets each of a study's models apart.
    """
    values = complete(task, given)
    kept = {
        name: resumed[name]
        for name in task.settings
        if name not in given and resumed.get(name, values[name]) != values[name]
    }
    if kept:
        shown = ", ".join(f"{name}={value!r}" for name, value in kept.items())
        print(f"The run keeps the settings it began with: {shown}.", file=sys.stderr)
    new = [name for name in given if given[name] != resumed.get(name)]
    _check_used(task, new, [{**kept, **given, **variant} for variant in variants])
    return values | kept


def _check_used(
    task: Task, names: Sequence[str], runs: Sequence[Mapping[str, Any]]
) -> None:
    """Refuses a routing's setting that none of `runs` uses, and warns of any other.

    The others are sizes and rates, which a script may well give a routing and its
    baselines alike.
    """
    unused = [
        name
        for name in task.unused(runs[0])
        if name in names and not any(task.uses(name, run) for run in runs)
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
        warnings.warn(f"This run has no use for {', '.join(unused)}.", stacklevel=4)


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
