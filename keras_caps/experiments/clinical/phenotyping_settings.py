"""Every setting of a phenotyping run, with its default and its allowed range."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from keras_caps.experiments.runs.errors import InputError
from keras_caps.models.phenotyping import MODELS, phenotyping_network

NETWORK = dict(phenotyping_network.__kwdefaults__ or {})
del NETWORK["about"]
TRAINING = {
    "loss": "bce",
    "epochs": 10,
    "batch_size": 64,
    "learning_rate": 0.003,
    "weight_decay": 0.05,
    "average_epochs": 1.0,
    "primary_weight": 10.0,
    "seed": 0,
}

_CHOICES: dict[str, tuple[Any, ...]] = {
    "model": MODELS,
    "loss": ("bce", "spread"),
    "transform": (None, "residual", "linear", "matrix"),
    "skip": (True, False),
    "summaries": (True, False),
}
_RATES = ("input_dropout", "dropout", "capsule_dropout")
_MAY_BE_ZERO = (*_RATES, "hidden_capsules", "weight_decay", "average_epochs", "seed")


def complete(given: Mapping[str, Any]) -> dict[str, Any]:
    """All the settings: those given, checked, and the defaults of the rest."""
    defaults = NETWORK | TRAINING
    for name, value in given.items():
        if name not in defaults:
            raise InputError(
                f"There is no setting {name!r}. Choose from {[*defaults]}."
            )
        if value is defaults[name]:
            continue
        if expected := _unmet(name, value, defaults[name]):
            raise InputError(f"`{name}` must be {expected}. Received: {name}={value!r}")
    settings = defaults | dict(given)
    if settings["model"] == "logistic" and settings["loss"] != "bce":
        raise InputError("Logistic regression has no spread loss.")
    return settings


def _unmet(name: str, value: Any, default: Any) -> str | None:
    """What `value` should have been, if it is not."""
    if name in _CHOICES:
        return None if value in _CHOICES[name] else f"one of {_CHOICES[name]}"
    whole = isinstance(default, int) or name == "iterations"
    limit = 1 if name in _RATES else math.inf
    is_number = isinstance(value, Integral if whole else Real)
    if is_number and (0 < value < limit or (value == 0 and name in _MAY_BE_ZERO)):
        return None
    kind = "a whole number" if whole else "a number"
    start = "from 0" if name in _MAY_BE_ZERO else "above 0"
    return f"{kind} {start}{' to below 1' if name in _RATES else ''}"
