"""The settings of a phenotyping run, whether it is new or resumed."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from keras_caps.experiments.clinical.data.cohort import Cohort
from keras_caps.experiments.runs import settings
from keras_caps.experiments.runs.errors import InputError
from keras_caps.experiments.runs.run_record import resumed_settings
from keras_caps.settings import PHENOTYPING, PRESETS_WITHOUT_SKIP

NETWORK = tuple(setting.name for setting in PHENOTYPING.network)


class Setup(NamedTuple):
    """How a run or a study is set up.

    Attributes:
        cohort: The data, read by the rules that the run began with.
        chosen: A value for each of the task's settings.
        recorded: Those, and all else that must be the same for the run to resume.
        resumed: What the run's record held before; nothing if the run is new.
    """

    cohort: Cohort
    chosen: dict[str, Any]
    recorded: dict[str, Any]
    resumed: dict[str, Any]


def set_up(
    cohort: Cohort,
    given: Mapping[str, Any],
    out: str | os.PathLike[str],
    overwrite: bool,
    variants: Sequence[Mapping[str, Any]] = ({},),
) -> Setup:
    resumed = resumed_settings(out, overwrite=overwrite)
    chosen = settings.choose(PHENOTYPING, given, resumed, variants)
    if not resumed:
        cohort.check_learnable()
        chosen |= complete({"steps": cohort.steps, **given} if cohort.steps else given)
    _check_primary_weight(cohort, given)
    reading = resumed.get("reading", cohort.reading)
    cohort = cohort.with_reading(reading)
    recorded = {
        "data": f"{cohort.name} ({cohort.fingerprint()})",
        "reading": reading,
        **chosen,
        "recalibrated": resumed.get("recalibrated", True),
    }
    return Setup(cohort, chosen, recorded, resumed)


def complete(given: Mapping[str, Any]) -> dict[str, Any]:
    """All the settings of a new run: those given, checked, and the defaults."""
    values = settings.complete(PHENOTYPING, given)
    if values["model"] == "logistic" and values["loss"] != "bce":
        raise InputError("Logistic regression has no spread loss.")
    return values | preset_without_skip(given)


def preset_without_skip(given: Mapping[str, Any]) -> dict[str, Any]:
    """What the given preset changes if the skip connection is turned off."""
    changes = PRESETS_WITHOUT_SKIP.get(given.get("preset", ""), {})
    has_skip = given.get("skip", True)
    return {k: v for k, v in changes.items() if not has_skip and k not in given}


def _check_primary_weight(cohort: Cohort, given: Mapping[str, Any]) -> None:
    presets = None, given.get("preset")
    usual = [PHENOTYPING.defaults(preset)["primary_weight"] for preset in presets]
    is_set = given.get("primary_weight", usual[0]) not in usual
    if is_set and cohort.primary_label is None:
        warnings.warn(
            f"There is no use for primary_weight: {cohort.name} has no primary label.",
            stacklevel=4,
        )
