"""How each database lays out and writes its tables."""

import abc
from pathlib import Path

import numpy as np
import pandas as pd

from tfds_builders.icu import resources
from tfds_builders.icu.cohort import SIMULATED
from tfds_builders.icu.databases import MIMIC3, MIMIC4, Database
from tfds_builders.icu.simulator import people

_IDS = ["SUBJECT_ID", "HADM_ID"]


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


class Schema(abc.ABC):
    """The files of one database.

    Attributes:
        event_columns: The header of each event table.
        event_pieces: What a line of each is joined from: a row's `number`, its stay's
            `ids`, its `item`, its `time`, what `cells` gave, or any text as it stands.
        has_old_system: Whether some stays are charted in the older of two systems.
    """

    database: Database
    event_columns: dict[str, str]
    event_pieces: dict[str, tuple[str, ...]]
    has_old_system: bool

    @abc.abstractmethod
    def path(self, folder: Path, table: str) -> Path: ...

    @abc.abstractmethod
    def header(self, columns: list[str]) -> str: ...

    @abc.abstractmethod
    def cells(self, item: int, value: str, number: str, unit: str, is_lab: bool) -> str:
        """Gives the end of an event's line."""

    @abc.abstractmethod
    def small_tables(
        self, stays: pd.DataFrame, diagnoses: pd.DataFrame
    ) -> dict[str, pd.DataFrame]:
        """Gives the other tables, with ICUSTAYS last."""

    def resources(self, stays: pd.DataFrame) -> dict[str, str]:
        database = self.database
        return {
            database.definitions: people.definitions(with_icd10=database is MIMIC4),
            database.test_list: people.split_list(stays, "test"),
            database.validation_list: people.split_list(stays, "validation"),
        }


def _patients(stays: pd.DataFrame) -> pd.DataFrame:
    last = stays.drop_duplicates("SUBJECT_ID", keep="last")
    return last.assign(DOD=last.DEATHTIME.dt.normalize())


def _admissions(stays: pd.DataFrame) -> pd.DataFrame:
    return stays[_IDS].assign(
        ADMITTIME=stays.INTIME,
        DISCHTIME=stays.OUTTIME,
        DEATHTIME=stays.DEATHTIME,
        HOSPITAL_EXPIRE_FLAG=stays.DEATHTIME.notna().astype(int),
    )


class _Mimic3(Schema):
    """One folder. Names and text are in quotes, and numbers and times are bare."""

    database = MIMIC3
    event_columns = {
        "CHARTEVENTS": "ROW_ID SUBJECT_ID HADM_ID ICUSTAY_ID ITEMID CHARTTIME "
        "STORETIME CGID VALUE VALUENUM VALUEUOM WARNING ERROR RESULTSTATUS STOPPED",
        "LABEVENTS": "ROW_ID SUBJECT_ID HADM_ID ITEMID CHARTTIME VALUE VALUENUM "
        "VALUEUOM FLAG",
    }
    event_pieces = {
        "CHARTEVENTS": ("number", "ids", "item", "time", "time", "17525", "cells"),
        "LABEVENTS": ("number", "ids", "item", "time", "cells"),
    }
    has_old_system = True

    def path(self, folder: Path, table: str) -> Path:
        return folder / f"{table}.csv"

    def header(self, columns: list[str]) -> str:
        return ",".join(map(_quoted, columns)) + "\n"

    def cells(self, item: int, value: str, number: str, unit: str, is_lab: bool) -> str:
        rest = "" if is_lab else "0,0,," if item > 220_000 else ',,,"NotStopd"'
        return f"{_quoted(value)},{number},{unit and _quoted(unit)},{rest}\n"

    def small_tables(
        self, stays: pd.DataFrame, diagnoses: pd.DataFrame
    ) -> dict[str, pd.DataFrame]:
        tables = {
            "PATIENTS": _patients(stays)[["SUBJECT_ID", "GENDER", "DOB", "DOD"]],
            "ADMISSIONS": _admissions(stays),
            "D_ICD_DIAGNOSES": pd.DataFrame(
                {"ICD9_CODE": people.codes(9), "SHORT_TITLE": "Simulated diagnosis"}
            ),
            "DIAGNOSES_ICD": diagnoses[[*_IDS, "SEQ_NUM"]].assign(
                ICD9_CODE=diagnoses.icd9.to_numpy()
            ),
            "ICUSTAYS": stays[[*_IDS, "ICUSTAY_ID"]].assign(
                DBSOURCE=SIMULATED,
                FIRST_CAREUNIT="MICU",
                LAST_CAREUNIT=np.where(stays.moved, "SICU", "MICU"),
                FIRST_WARDID=52,
                LAST_WARDID=np.where(stays.moved, 33, 52),
                INTIME=stays.INTIME,
                OUTTIME=stays.OUTTIME,
                LOS=stays.LOS.round(4),
            ),
        }
        for table in tables.values():
            table.insert(0, "ROW_ID", np.arange(len(table)) + 1)
        return tables


class _Mimic4(Schema):
    """Two folders, lower-case names, and quotes only where they are needed."""

    database = MIMIC4
    event_columns = {
        "CHARTEVENTS": "subject_id hadm_id stay_id caregiver_id charttime storetime "
        "itemid value valuenum valueuom warning",
        "LABEVENTS": "labevent_id subject_id hadm_id specimen_id itemid "
        "order_provider_id charttime storetime value valuenum valueuom ref_range_lower "
        "ref_range_upper flag priority comments",
    }
    event_pieces = {
        "CHARTEVENTS": ("ids", "17525", "time", "time", "item", "cells"),
        "LABEVENTS": ("number", "ids", "number", "item", "", "time", "time", "cells"),
    }
    has_old_system = False

    def path(self, folder: Path, table: str) -> Path:
        module = "icu" if table in ("ICUSTAYS", "CHARTEVENTS") else "hosp"
        return folder / module / f"{table.lower()}.csv"

    def header(self, columns: list[str]) -> str:
        return ",".join(columns).lower() + "\n"

    def cells(self, item: int, value: str, number: str, unit: str, is_lab: bool) -> str:
        value = _quoted(value) if "," in value or '"' in value else value
        rest = '1,100,abnormal,ROUTINE,"Simulated, no patient\'s."' if is_lab else "0"
        return f"{value},{number},{unit},{rest}\n"

    def small_tables(
        self, stays: pd.DataFrame, diagnoses: pd.DataFrame
    ) -> dict[str, pd.DataFrame]:
        patients = _patients(stays)
        versions = np.repeat([9, 10], len(people.codes(9)))
        return {
            "PATIENTS": patients[["SUBJECT_ID", "GENDER"]].assign(
                ANCHOR_AGE=patients.age.clip(upper=91).astype(int),
                DOD=patients.DOD.dt.strftime("%Y-%m-%d"),
            ),
            "ADMISSIONS": _admissions(stays),
            "D_ICD_DIAGNOSES": pd.DataFrame(
                {
                    "ICD_CODE": np.append(people.codes(9), people.codes(10)),
                    "ICD_VERSION": versions,
                    "LONG_TITLE": "Simulated diagnosis",
                }
            ),
            "DIAGNOSES_ICD": diagnoses[[*_IDS, "SEQ_NUM"]].assign(
                ICD_CODE=np.where(
                    diagnoses.new_system, diagnoses.icd10, diagnoses.icd9
                ),
                ICD_VERSION=np.where(diagnoses.new_system, 10, 9),
            ),
            "ICUSTAYS": stays[_IDS].assign(
                STAY_ID=stays.ICUSTAY_ID,
                FIRST_CAREUNIT=SIMULATED,
                LAST_CAREUNIT=np.where(stays.moved, "elsewhere", SIMULATED),
                INTIME=stays.INTIME,
                OUTTIME=stays.OUTTIME,
                LOS=stays.LOS,
            ),
        }

    def resources(self, stays: pd.DataFrame) -> dict[str, str]:
        return super().resources(stays) | {
            resources.ICD10_EXTRACT: people.icd10_groups()
        }


SCHEMAS = {schema.database: schema for schema in (_Mimic3(), _Mimic4())}
