"""Selects and names the benchmark's ICU stays."""

import numpy as np
import pandas as pd

from tfds_builders.account import Account
from tfds_builders.errors import DataError
from tfds_builders.icu.channels import MAX_STAY_DAYS, TOO_LONG
from tfds_builders.icu.sources import RawTables
from tfds_builders.reading.rows import NO_ID, Rows

# The mark of simulated stays. It is in the table, so that it survives a copy.
SIMULATED = "simulated"
ADMISSION = ["subject", "admission"]
# LOS has four decimals or more, so it is within 4.32 s of OUTTIME - INTIME.
_LOS_ROUNDING_SECONDS = 5


def keep(
    stays: pd.DataFrame, kept: object, cause: str, account: Account
) -> pd.DataFrame:
    remaining = stays[kept]
    account.stays[f"removed: {cause}"] += len(stays) - len(remaining)
    return remaining


def clock_times(rows: Rows, column: str, *, optional: bool = False) -> np.ndarray:
    """Gives times that must have their time of day."""
    times = rows.times(column, optional=optional)
    # Exports leave out midnight, so a few bare dates prove nothing.
    if np.count_nonzero(~np.isnat(times)) >= 20 and rows.clock_parts(column) == 0:
        raise DataError(
            f"{rows.file}, column {rows.spelled(column)}: the dates have lost their "
            "time of day. Export them as YYYY-MM-DD HH:MM:SS."
        )
    return times


def _refuse_rounded_times(rows: Rows, stays: pd.DataFrame) -> None:
    elapsed = (stays.outtime - stays.intime).dt.total_seconds()
    disagrees = (elapsed - stays.days * 86_400).abs() > _LOS_ROUNDING_SECONDS
    if disagrees.any() and rows.clock_parts("INTIME") < 2:
        raise DataError(
            f"{rows.file}, column {rows.spelled('INTIME')}: the times have lost their "
            "seconds, as when a spreadsheet saves them, and that moves events between "
            "hourly steps. Use the original file, or save them as YYYY-MM-DD HH:MM:SS."
        )
    is_coarse = np.allclose(stays.days, stays.days.round(2), rtol=0, equal_nan=True)
    if is_coarse and disagrees.sum() > max(len(stays) / 2, 5):
        raise DataError(
            f"{rows.file}, column {rows.spelled('LOS')}: the lengths have been "
            "rounded, and that changes the number of steps. Use the original file, or "
            "save all their decimals."
        )


def _stayed(rows: Rows) -> np.ndarray:
    """Marks the stays that ended in the unit, and the ward, where they began."""
    ends = "FIRST", "LAST"
    first, last = (np.array(rows.trimmed(f"{end}_CAREUNIT")) for end in ends)
    stayed = (first == last) & (first != "")
    if "FIRST_WARDID" in rows:
        first, last = (rows.ids(f"{end}_WARDID", optional=True) for end in ends)
        stayed &= (first == last) & (first != NO_ID)
    return stayed


def _read_stays(rows: Rows, stay_id: str) -> pd.DataFrame:
    stays = pd.DataFrame(
        {
            "subject": rows.ids("SUBJECT_ID"),
            "admission": rows.ids("HADM_ID"),
            "icustay": rows.ids(stay_id),
            "intime": rows.times("INTIME"),
            "outtime": rows.times("OUTTIME", optional=True),
            "days": rows.numbers("LOS", optional=True),
            "stayed": _stayed(rows),
        }
    )
    rows.refuse_repeats(stays.icustay.to_numpy(), stay_id)
    rows.refuse(stays.days.to_numpy() < 0, "LOS", "the length is negative")
    rows.refuse(stays.days.to_numpy() > MAX_STAY_DAYS, "LOS", TOO_LONG)
    _refuse_rounded_times(rows, stays)
    return stays


def is_simulated(tables: RawTables) -> bool:
    rows, mark = tables["ICUSTAYS"].read(), tables.database.simulation_mark
    return mark in rows and SIMULATED in rows.trimmed(mark).to_pylist()


def _ages(patients: Rows, row: np.ndarray, intime: np.ndarray) -> np.ndarray:
    if "ANCHOR_AGE" in patients:
        return patients.numbers("ANCHOR_AGE")[row]
    # In seconds, since the 300 years of those over 89 overflow nanoseconds.
    lived = intime - patients.times("DOB")[row]
    return lived / np.timedelta64(1, "s") / 3600 / 24 / 365


def read_cohort(tables: RawTables, account: Account) -> pd.DataFrame:
    """Gives the cohort stays, numbered from 0 in order of subject and time."""
    rows = {
        name: tables[name].read() for name in ("PATIENTS", "ADMISSIONS", "ICUSTAYS")
    }
    account.rows.update({name: len(table) for name, table in rows.items()})
    patients, admissions = rows["PATIENTS"], rows["ADMISSIONS"]
    subjects = pd.Index(patients.ids("SUBJECT_ID"))
    patients.refuse_repeats(subjects.to_numpy(), "SUBJECT_ID")
    admitted = pd.MultiIndex.from_arrays(
        [admissions.ids("SUBJECT_ID"), admissions.ids("HADM_ID")]
    )
    stays = _read_stays(rows["ICUSTAYS"], tables.database.stay_id)
    account.stays["read"] = len(stays)

    stays = keep(stays, stays.stayed, "moved between wards or units", account)
    known = pd.MultiIndex.from_frame(stays[ADMISSION]).isin(admitted)
    known &= stays.subject.isin(subjects).to_numpy()
    stays = keep(stays, known, "not in ADMISSIONS or PATIENTS", account)
    alone = ~stays.admission.duplicated(keep=False)
    stays = keep(stays, alone, "several stays in one admission", account)
    age = _ages(patients, subjects.get_indexer(stays.subject), stays.intime.to_numpy())
    stays = keep(stays, (age >= 18) | (age < 0), "under 18", account)
    if stays.empty:
        raise nothing_left(tables, account)

    stays = stays.sort_values(["subject", "intime", "outtime", "icustay"])
    episode = (stays.groupby("subject").cumcount() + 1).astype(str)
    stays["name"] = stays.subject.astype(str) + "_episode" + episode + "_timeseries.csv"
    return stays.reset_index(drop=True)


def summary(account: Account) -> str:
    return "; ".join(f"{n:,} {cause}" for cause, n in account.stays.items() if n)


def nothing_left(tables: RawTables, account: Account) -> DataError:
    return DataError(
        f"No stay of {tables.paths['ICUSTAYS'][0]} is left by the benchmark's rules "
        f"({summary(account)}). Are all the tables from the same database?"
    )
