"""The settings of a phenotyping run."""

from collections.abc import Mapping
from typing import Any

from keras_caps.experiments.runs import settings
from keras_caps.experiments.runs.errors import InputError
from keras_caps.settings import PHENOTYPING

NETWORK = tuple(setting.name for setting in PHENOTYPING.network)


def complete(given: Mapping[str, Any]) -> dict[str, Any]:
    """All the settings: those given, checked, and the defaults of the rest."""
    values = settings.complete(PHENOTYPING, given)
    if values["model"] == "logistic" and values["loss"] != "bce":
        raise InputError("Logistic regression has no spread loss.")
    return values
