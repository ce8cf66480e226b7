"""Selects and names the benchmark's ICU stays."""

import numpy as np
import pandas as pd

from tfds_builders.account import Account
from tfds_builders.errors import DataError
from tfds_builders.mimic3_phenotyping.channels import MAX_STAY_DAYS, TOO_LONG
from tfds_builders.mimic3_phenotyping.sources import RawTables
from tfds_builders.reading.rows import NO_ID, Rows

# The DBSOURCE of simulated stays. It is in the table, so that it survives a copy.
SIMULATED = "simulated"
ADMISSION = ["subject", "admission"]
# LOS has four decimals, so it is within 4.32 s of OUTTIME - INTIME.
_LOS_ROUNDING_SECONDS = 5


def keep(
    stays: pd.DataFrame, kept: object, cause: str, account: Account
) -> pd.DataFrame:
    remaining = stays[kept]
    account.stays[f"removed: {cause}"] += len(stays) - len(remaining)
    return remaining


def _refuse_rounded_times(rows: Rows, stays: pd.DataFrame) -> None:
    elapsed = (stays.outtime - stays.intime).dt.total_seconds()
    disagrees = (elapsed - stays.days * 86_400).abs() > _LOS_ROUNDING_SECONDS
    if disagrees.any() and rows.clock_parts("INTIME") < 2:
        raise DataError(
            f"{rows.file}, column INTIME: the times have lost their seconds, as when a "
            "spreadsheet saves them, and that moves events between hourly steps. Use "
            "the original file, or save them as YYYY-MM-DD HH:MM:SS."
        )
    is_coarse = np.allclose(stays.days, stays.days.round(2), rtol=0, equal_nan=True)
    if is_coarse and disagrees.sum() > max(len(stays) / 2, 5):
        raise DataError(
            f"{rows.file}, column LOS: the lengths have been rounded, and that changes "
            "the number of steps. Use the original file, or save four decimals."
        )


def _read_stays(rows: Rows) -> pd.DataFrame:
    def unchanged(first: np.ndarray, last: np.ndarray, empty: object) -> np.ndarray:
        return (first == last) & (first != empty)

    wards = [rows.ids(f"{end}_WARDID", optional=True) for end in ("FIRST", "LAST")]
    units = [np.array(rows.trimmed(f"{end}_CAREUNIT")) for end in ("FIRST", "LAST")]
    stays = pd.DataFrame(
        {
            "subject": rows.ids("SUBJECT_ID"),
            "admission": rows.ids("HADM_ID"),
            "icustay": rows.ids("ICUSTAY_ID"),
            "intime": rows.times("INTIME"),
            "outtime": rows.times("OUTTIME", optional=True),
            "days": rows.numbers("LOS", optional=True),
            "stayed": unchanged(wards[0], wards[1], NO_ID)
            & unchanged(units[0], units[1], ""),
        }
    )
    rows.refuse_repeats(stays.icustay.to_numpy(), "ICUSTAY_ID")
    rows.refuse(stays.days.to_numpy() < 0, "LOS", "the length is negative")
    rows.refuse(stays.days.to_numpy() > MAX_STAY_DAYS, "LOS", TOO_LONG)
    _refuse_rounded_times(rows, stays)
    return stays


def is_simulated(tables: RawTables) -> bool:
    rows = tables["ICUSTAYS"].read()
    return "DBSOURCE" in rows and SIMULATED in rows.trimmed("DBSOURCE").to_pylist()


def read_cohort(tables: RawTables, account: Account) -> pd.DataFrame:
    """Gives the cohort stays, numbered from 0 in order of subject and time."""
    rows = {
        name: tables[name].read() for name in ("PATIENTS", "ADMISSIONS", "ICUSTAYS")
    }
    account.rows.update({name: len(table) for name, table in rows.items()})
    patients, admissions = rows["PATIENTS"], rows["ADMISSIONS"]
    born = pd.Series(patients.times("DOB"), patients.ids("SUBJECT_ID"))
    patients.refuse_repeats(born.index.to_numpy(), "SUBJECT_ID")
    admitted = pd.MultiIndex.from_arrays(
        [admissions.ids("SUBJECT_ID"), admissions.ids("HADM_ID")]
    )
    stays = _read_stays(rows["ICUSTAYS"])
    account.stays["read"] = len(stays)

    stays = keep(stays, stays.stayed, "moved between wards or units", account)
    known = pd.MultiIndex.from_frame(stays[ADMISSION]).isin(admitted)
    known &= stays.subject.isin(born.index).to_numpy()
    stays = keep(stays, known, "not in ADMISSIONS or PATIENTS", account)
    alone = ~stays.admission.duplicated(keep=False)
    stays = keep(stays, alone, "several stays in one admission", account)
    # In seconds, since the 300 years of those over 89 overflow nanoseconds.
    lived = stays.intime.to_numpy() - born.loc[stays.subject].to_numpy()
    age = lived / np.timedelta64(1, "s") / 3600 / 24 / 365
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
