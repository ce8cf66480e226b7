"""Finds the raw tables, or the benchmark's output, at or under a folder."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

from tfds_builders.errors import DataError
from tfds_builders.reading import files
from tfds_builders.reading.files import File
from tfds_builders.reading.table import Table, has_column

_EVENT = ("SUBJECT_ID", "HADM_ID", "ITEMID", "CHARTTIME", "VALUE", "VALUEUOM")
# OUTPUTEVENTS holds none of the benchmark's items, so it is not read.
COLUMNS = {
    "PATIENTS": ("SUBJECT_ID", "DOB"),
    "ADMISSIONS": ("SUBJECT_ID", "HADM_ID"),
    "ICUSTAYS": (
        *("SUBJECT_ID", "HADM_ID", "ICUSTAY_ID", "FIRST_CAREUNIT", "LAST_CAREUNIT"),
        *("FIRST_WARDID", "LAST_WARDID", "INTIME", "OUTTIME", "LOS"),
    ),
    "DIAGNOSES_ICD": ("SUBJECT_ID", "HADM_ID", "ICD9_CODE"),
    "D_ICD_DIAGNOSES": ("ICD9_CODE",),
    "CHARTEVENTS": (*_EVENT, "ICUSTAY_ID"),
    "LABEVENTS": _EVENT,
}
EVENT_TABLES = ("CHARTEVENTS", "LABEVENTS")
UNLABELLED_TABLES = ("PATIENTS", "ADMISSIONS", "ICUSTAYS", *EVENT_TABLES)
_SIGNS_OF_MIMIC_IV = {
    "patients": "anchor_age",
    "icustays": "stay_id",
    "chartevents": "stay_id",
    "diagnoses_icd": "icd_version",
}


@dataclasses.dataclass(frozen=True)
class RawTables:
    """Each table's files: one, or several for an event table in numbered parts."""

    folder: Path
    paths: dict[str, list[Path]]

    def parts(self, name: str) -> list[Table]:
        optional = ["DBSOURCE"] if name == "ICUSTAYS" else []
        return [
            Table(File(path), COLUMNS[name], optional=optional)
            for path in self.paths[name]
        ]

    def __getitem__(self, name: str) -> Table:
        return self.parts(name)[0]

    def check_headers(self) -> None:
        for name in self.paths:
            self.parts(name)


def holds_raw_tables(folder: Path) -> bool:
    return any(stem.upper() in COLUMNS for stem in files.tables_in(folder))


def subfolder(folder: Path, name: str) -> Path | None:
    named = (path for path in files.entries(folder) if path.name.lower() == name)
    return next((path for path in named if path.is_dir()), None)


def holds_benchmark_output(folder: Path) -> bool:
    if "train_listfile" in files.tables_in(folder):
        return True
    train = subfolder(folder, "train")
    return train is not None and "listfile" in files.tables_in(train)


def _refuse_mimic_iv(folder: Path) -> None:
    tables = files.tables_in(folder)
    for stem, column in _SIGNS_OF_MIMIC_IV.items():
        if stem in tables and has_column(File(tables[stem][0]), column):
            raise DataError(
                f"{tables[stem][0]} has the column {column}, so this is MIMIC-IV. The "
                "benchmark is defined on MIMIC-III (v1.4), whose tables differ."
            )


def choose_folder(found: list[Path]) -> Path:
    for folder in found:
        _refuse_mimic_iv(folder)
    # The benchmark writes its other tasks beside this one.
    named = [folder for folder in found if folder.name.lower() == "phenotyping"]
    if named and any(map(holds_raw_tables, found)):
        named = []
    return files.only_folder(named or found, "MIMIC-III data")


def find_folder(given: Path) -> Path:
    given = files.existing_folder(given)
    found = files.nearest_folders(
        given, lambda folder: holds_raw_tables(folder) or holds_benchmark_output(folder)
    )
    if not found:
        raise DataError(
            f"{given} holds neither MIMIC-III's tables ({', '.join(COLUMNS)}; as .csv, "
            ".csv.gz or .parquet) nor the benchmark's phenotyping folder."
        )
    return choose_folder(found)


def _numbered_parts(tables: dict[str, list[Path]], name: str) -> list[Path]:
    """Finds chartevents-000000000000.csv and so on, as BigQuery exports them."""
    pattern = re.compile(rf"{name.lower()}[-_]?(\d{{12}})")
    parts = {
        int(match[1]): files.one_copy(copies)
        for stem, copies in tables.items()
        if (match := pattern.fullmatch(stem))
    }
    for number in range(len(parts)):
        if number not in parts:
            folder = parts[max(parts)].parent
            raise DataError(f"{folder} lacks part {number:012} of {name}.")
    return [parts[number] for number in range(len(parts))]


def raw_tables(folder: Path, names: Sequence[str]) -> RawTables:
    tables = files.tables_in(folder)
    paths = {}
    for name in names:
        if copies := tables.get(name.lower()):
            paths[name] = [files.one_copy(copies)]
        elif name in EVENT_TABLES and (parts := _numbered_parts(tables, name)):
            paths[name] = parts
    if missing := [name for name in names if name not in paths]:
        raise DataError(
            f"{folder} has no table {', '.join(missing)} (.csv, .csv.gz or .parquet)."
        )
    return RawTables(folder, paths)
