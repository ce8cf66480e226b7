"""Lets a run or search of version 0.1 go on with the stays as it read them."""

import copy
import os
from pathlib import Path
from typing import Any

from keras_caps.experiments.clinical.cohort import SPLITS, Cohort, Split
from keras_caps.experiments.clinical.table_stays import FIRST_READING
from keras_caps.experiments.runs.run_record import has_written, read_record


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
    record = None if overwrite else read_record(Path(out))
    if (
        record
        and "reading" not in record["settings"]
        and has_written(Path(out), record)
    ):
        return as_first_read(cohort)
    return cohort
