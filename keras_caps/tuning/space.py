"""A task's settings as hyperparameters, each routing's own conditional on it."""

import contextlib
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from keras_tuner import HyperParameters

from keras_caps.experiments.runs.settings import routing_options
from keras_caps.layers import ROUTINGS, Routing
from keras_caps.ops import checks
from keras_caps.settings import LAYER, SEARCHED, Between, Setting, Task
from keras_caps.tuning.tuner_internals import find_declared


def declare(
    hp: HyperParameters,
    task: Task,
    fixed: Mapping[str, Any],
    routings: Sequence[str] | None = None,
    prefix: str = "",
) -> None:
    """Adds to `hp` the searched settings that are not `fixed`, and that it lacks.

    Each has the task's default as its own, and a range that holds that default.
    """
    usual = task.choices(fixed)[1]
    if task.routing in fixed:
        routings = [usual]
    routings = list(routings or task.settings[task.routing].search or ())
    choice = f"{prefix}routing"
    hp.Choice(choice, routings, default=usual if usual in routings else None)
    # If the user or a stored search has declared the routings already, those count.
    found = find_declared(hp, choice)
    routings = sorted(
        getattr(found, "values", [found.default]), key=found.default.__ne__
    )

    for name, setting in task.settings.items():
        if setting.search is None or name == task.routing or name in fixed:
            continue
        runs = [{"preset": fixed.get("preset"), task.routing: r} for r in routings]
        runs = [run | {k: fixed[k] for k in fixed.keys() & {"network"}} for run in runs]
        runs = [run for run in runs if task.uses(name, run)]
        if not runs:
            continue
        users = [run[task.routing] for run in runs]
        is_for_all = all(task.uses(name, {task.routing: r}) for r in ROUTINGS)
        is_new = find_declared(hp, prefix + name) is None
        # The scope is entered even for a known hyperparameter, because KerasTuner keeps
        # building the model until it has seen every scope active.
        with (
            contextlib.nullcontext()
            if is_for_all
            else hp.conditional_scope(choice, users)
        ):
            if is_new:
                defaults = [task.in_effect(run)[name] for run in runs]
                _add(hp, prefix + name, setting, [d for d in defaults if d is not None])


def _add(hp: HyperParameters, name: str, setting: Setting, defaults: list) -> None:
    if isinstance(setting.search, Between):
        low, high, usual = setting.search
        low, high = min([low, *defaults]), max([high, *defaults])
        hp.Float(name, low, high, sampling="log", default=[*defaults, usual][0])
    else:
        values = sorted({*(setting.search or ()), *defaults})
        hp.Choice(name, values, default=[*defaults, None][0])


def drawn(hp: HyperParameters, task: Task, prefix: str = "") -> dict[str, Any]:
    """The values that `hp` has for the task's settings."""
    names = {name: prefix + name for name in task.settings}
    names[task.routing] = f"{prefix}routing"
    return {name: hp[key] for name, key in names.items() if key in hp}


def searchable_routing(
    hp: HyperParameters,
    num_capsules: int,
    capsule_dim: int,
    *,
    routings: Sequence[str] = SEARCHED,
    prefix: str = "",
    annealing_steps: int = 2000,
    **kwargs: Any,
) -> Routing:
    """A routing layer whose algorithm and settings are hyperparameters.

    They are `routing` and `transform`, and where they apply `eta_start`, `eta_end`,
    `iterations` and `temperature`.

    Args:
        hp: The argument of your `build` function.
        num_capsules: The number of parents.
        capsule_dim: The size of a parent's pose.
        routings: The keys of `keras_caps.layers.ROUTINGS` to choose from.
        prefix: Put before each name, to search several layers separately.
        annealing_steps: The training steps from `eta_start` to `eta_end`.
        **kwargs: For the layer. These are not searched, and one that only some of
            the routings have goes to those.

    Example:

    >>> import keras_tuner
    >>> from keras_caps.tuning import searchable_routing
    >>> type(searchable_routing(keras_tuner.HyperParameters(), 10, 16)).__name__
    'SpectralCapsule'
    """
    for routing in routings:
        checks.one_of("routings", routing, ROUTINGS)
    fixed = dict.fromkeys([*kwargs, *(("eta_start", "eta_end") * ("eta" in kwargs))])
    declare(hp, LAYER, fixed, routings, prefix)
    settings = drawn(hp, LAYER, prefix)
    layer = ROUTINGS[settings["routing"]]
    others = {name for r in routings for name in _arguments(ROUTINGS[r])}
    others -= _arguments(layer)
    options = {name: value for name, value in kwargs.items() if name not in others}
    options = routing_options(settings, annealing_steps) | options
    return layer(num_capsules, capsule_dim, **options)


def _arguments(layer: type) -> set[str]:
    made_by = (
        vars(cls)["__init__"] for cls in layer.__mro__ if "__init__" in vars(cls)
    )
    return {name for init in made_by for name in inspect.signature(init).parameters}
