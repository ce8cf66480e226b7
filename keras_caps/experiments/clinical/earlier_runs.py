"""Lets a run or search of version 0.1 go on as it began."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keras_caps.experiments.clinical.data.cohort import SPLITS, Cohort, Split
from keras_caps.experiments.clinical.data.table_stays import FIRST_READING
from keras_caps.experiments.clinical.phenotyping_settings import complete
from keras_caps.experiments.runs.run_record import has_written, read_record
from keras_caps.settings import PHENOTYPING

# What a run records unless it began in version 0.1, which had other presets too.
RECALIBRATED = "recalibrated"


def reading_setting(cohort: Cohort) -> dict[str, Any]:
    """What a run records of how it reads stays, where that is not as in version 0.1."""
    return {} if cohort.reading == FIRST_READING else {"reading": cohort.reading}


def as_first_read(cohort: Cohort) -> Cohort:
    earlier = copy.copy(cohort)
    earlier.reading = FIRST_READING
    earlier.source = {k: v for k, v in cohort.source.items() if k != "reading"}
    for split, series in zip(SPLITS, cohort.first_read, strict=False):
        setattr(earlier, split, Split(series, getattr(cohort, split).labels))
    return earlier


def as_read_in(cohort: Cohort, out: str | os.PathLike[str], overwrite: bool) -> Cohort:
    """The cohort as the run in `out` read it, if there is one to go on with."""
    return as_first_read(cohort) if _lacks("reading", out, overwrite) else cohort


def as_set_in(
    given: Mapping[str, Any], out: str | os.PathLike[str], overwrite: bool
) -> tuple[dict[str, Any], dict[str, bool]]:
    """A run's settings, by the defaults that it began with, and what else to record."""
    settings = complete(given)
    if _lacks(RECALIBRATED, out, overwrite):
        return PHENOTYPING.first.complete(given), {}
    return settings, {RECALIBRATED: True}


def _lacks(setting: str, out: str | os.PathLike[str], overwrite: bool) -> bool:
    """Whether `out` holds a run to go on with, which did not record `setting`."""
    record = None if overwrite else read_record(Path(out))
    if not record or setting in record["settings"]:
        return False
    return has_written(Path(out), record)
