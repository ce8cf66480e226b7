"""The label of the mortality task."""

import numpy as np
import pandas as pd

from tfds_builders.icu.channels import EPSILON
from tfds_builders.icu.cohort import clock_times
from tfds_builders.icu.sources import RawTables
from tfds_builders.reading.rows import Rows


def _admissions(tables: RawTables, stays: pd.DataFrame) -> tuple[Rows, np.ndarray]:
    """Gives ADMISSIONS, and each stay's row in it."""
    rows = tables["ADMISSIONS"].read()
    ids = rows.ids("HADM_ID")
    rows.refuse_repeats(ids, "HADM_ID")
    return rows, pd.Index(ids).get_indexer(stays.admission)


def died_by_the_dates(tables: RawTables, stays: pd.DataFrame) -> np.ndarray:
    """The benchmark's label: a time or a date of death lies within the admission."""
    rows, own = _admissions(tables, stays)
    admitted, discharged, died = (
        clock_times(rows, column, optional=True)[own]
        for column in ("ADMITTIME", "DISCHTIME", "DEATHTIME")
    )
    patients = tables["PATIENTS"].read()
    patient = pd.Index(patients.ids("SUBJECT_ID")).get_indexer(stays.subject)
    deaths = np.stack([died, patients.times("DOD", optional=True)[patient]])
    return ((admitted <= deaths) & (deaths <= discharged)).any(axis=0)


def died_by_the_flag(
    tables: RawTables, stays: pd.DataFrame, hours: float
) -> tuple[np.ndarray, np.ndarray]:
    """Gives `clean`'s label, and which patients had died `hours` into their stay."""
    rows, own = _admissions(tables, stays)
    died = clock_times(rows, "DEATHTIME", optional=True)[own]
    lived = (died - stays.intime.to_numpy()) / np.timedelta64(1, "h")
    return rows.flags("HOSPITAL_EXPIRE_FLAG")[own], lived < hours + EPSILON
