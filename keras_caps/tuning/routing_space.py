"""The routing algorithm as a choice, with its own settings conditional on it."""

from collections.abc import Callable, Sequence
from typing import Any

from keras_tuner import HyperParameters

from keras_caps.experiments.runs.routing_settings import RoutingSettings
from keras_caps.layers import ROUTINGS, Routing
from keras_caps.ops import checks

_Declare = Callable[[HyperParameters, str], Any]
_CONDITIONAL: dict[str, tuple[list[str], _Declare]] = {
    "eta_start": (
        ["spectral"],
        lambda hp, name: hp.Float(name, 1, 20, sampling="log", default=10.0),
    ),
    "eta_end": (
        ["spectral"],
        lambda hp, name: hp.Float(name, 5, 40, sampling="log", default=20.0),
    ),
    "iterations": (
        ["em", "dynamic", "agglomerative"],
        lambda hp, name: hp.Int(name, 2, 5, default=3),
    ),
    "temperature": (
        ["agglomerative"],
        lambda hp, name: hp.Float(name, 0.01, 1, sampling="log", default=0.1),
    ),
}


def routing_settings(
    hp: HyperParameters, routings: Sequence[str], prefix: str = ""
) -> dict[str, Any]:
    """Declares the routing's hyperparameters, and returns the values that apply."""
    choice = f"{prefix}routing"
    settings = {
        "routing": hp.Choice(choice, list(routings)),
        "transform": hp.Choice(f"{prefix}transform", ["linear", "residual"]),
    }
    # KerasTuner would take a user's own `hp.Fixed("temperature", ...)`, which has no
    # condition, for another hyperparameter of the same name.
    own = {declared.name for declared in hp.space if not declared.conditions}
    for name, (users, declare) in _CONDITIONAL.items():
        users = [routing for routing in users if routing in routings]
        if prefix + name in own:
            value = hp.get(prefix + name)
        elif users:
            with hp.conditional_scope(choice, users):
                value = declare(hp, prefix + name)
        if settings["routing"] in users:
            settings[name] = value
    return settings


def searchable_routing(
    hp: HyperParameters,
    num_capsules: int,
    capsule_dim: int,
    *,
    routings: Sequence[str] = tuple(ROUTINGS),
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
        routings: The algorithms to choose from.
        prefix: Put before each name, to search several layers separately.
        annealing_steps: The training steps from `eta_start` to `eta_end`.
        **kwargs: For the layer, whichever it is.

    Example:

    >>> import keras_tuner
    >>> from keras_caps.tuning import searchable_routing
    >>> type(searchable_routing(keras_tuner.HyperParameters(), 10, 16)).__name__
    'SpectralCapsule'
    """
    for routing in routings:
        checks.one_of("routings", routing, ROUTINGS)
    settings = routing_settings(hp, routings, prefix)
    routing = settings["routing"]
    options = RoutingSettings(**settings).routing_options(routing, annealing_steps)
    return ROUTINGS[routing](num_capsules, capsule_dim, **(options | kwargs))
