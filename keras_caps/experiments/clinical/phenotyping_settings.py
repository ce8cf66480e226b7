"""The settings of a phenotyping run, whether it is new or resumed."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras

from keras_caps.experiments.clinical.data.cohort import Cohort
from keras_caps.experiments.runs import settings
from keras_caps.experiments.runs.errors import InputError
from keras_caps.experiments.runs.run_record import resumed_settings
from keras_caps.layers.published import make_published
from keras_caps.settings import (
    AVERAGE,
    HAND_OVER,
    NETWORK,
    PHENOTYPING,
    PRESETS_WITHOUT_SKIP,
    SMALL_COHORT,
    SMALL_COHORT_STAYS,
)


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
    hand_over: str | None,
    variants: Sequence[Mapping[str, Any]] = ({},),
) -> Setup:
    resumed = resumed_settings(out, overwrite=overwrite)
    chosen = settings.choose(PHENOTYPING, given, resumed, variants)
    hand_over = model_to_hand_over(cohort, chosen["model"], hand_over, resumed)
    if not resumed:
        cohort.check_learnable()
        span = {"steps": cohort.steps} if cohort.steps else {}
        chosen |= complete({"preset": usual_preset(cohort, hand_over), **span, **given})
    _check_primary_weight(cohort, given)
    reading = resumed.get("reading", cohort.reading)
    cohort = cohort.with_reading(reading)
    recorded = {
        "data": f"{cohort.name} ({cohort.fingerprint()})",
        "reading": reading,
        **chosen,
        "recalibrated": resumed.get("recalibrated", True),
        "hand_over": hand_over,
    }
    return Setup(cohort, chosen, recorded, resumed)


def model_to_hand_over(
    cohort: Cohort, model: str, given: str | None, resumed: Mapping[str, Any]
) -> str:
    """By default the average for a user's own tables, and the network for the rest."""
    if given not in (None, *HAND_OVER):
        raise InputError(
            f"`hand_over` must be one of {HAND_OVER}. Received: hand_over={given!r}"
        )
    is_averaged = "variables" in cohort.source and model != "logistic"
    return given or resumed.get("hand_over", AVERAGE if is_averaged else NETWORK)


def head_as_begun(head: Any, resumed: Mapping[str, Any]) -> Any:
    """A user's `head`, whose layers have the defaults that its run began with."""
    if head is None or not resumed.get("as_published"):
        return head

    def published(features: Any, *args: Any, **options: Any) -> Any:
        logits = head(features, *args, **options)
        make_published(keras.Model(features, logits))
        return logits

    return published


def usual_preset(cohort: Cohort, hand_over: str) -> str | None:
    """The preset of a new run that names none."""
    is_small = len(cohort.train.labels) < SMALL_COHORT_STAYS
    return SMALL_COHORT if is_small and hand_over == AVERAGE else None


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
