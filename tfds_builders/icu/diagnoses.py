"""Reads the diagnoses of the stays, and turns them into the 25 labels."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pandas as pd

from tfds_builders.account import Account
from tfds_builders.icu.cohort import ADMISSION
from tfds_builders.icu.sources import RawTables
from tfds_builders.icu.variables import LABEL_NAMES
from tfds_builders.reading.rows import MISSING, Rows

_ADVICE = "Use the original file, or export this column as text"


class Groups(NamedTuple):
    """Each code's label, or None if its group is not a label."""

    label_of: dict[str, int | None]
    # Where this is given, it takes the place of `label_of` for ICD-10 codes.
    label_of_icd10: dict[str, int | None] | None = None


def _codes(rows: Rows, column: str, known: Collection[str]) -> pd.Series:
    """Gives the ICD codes, and stops if something has treated them as numbers."""
    codes = pd.Series(rows.trimmed(column).to_pylist(), dtype=object)
    codes = codes.mask(codes.isin(MISSING | {r"\N"}), "")
    distinct = set(codes.unique())

    def refuse(bad: Collection[str], cause: str) -> None:
        rows.refuse(codes.isin(bad).to_numpy(), column, f"{cause}. {_ADVICE}")

    refuse(
        [code for code in distinct if "." in code or "," in code],
        "the code has a decimal point, so it may have lost its leading zeros",
    )
    # A code without its zeros may be another valid code, so they cannot be put back.
    any_zero_is_left = any(code.startswith("0") for code in distinct)

    def lost_zeros(code: str) -> bool:
        if not code.isdigit() or code in known:
            return False
        fits_with_zeros = f"0{code}" in known or f"00{code}" in known
        return len(code) < 3 or (fits_with_zeros and not any_zero_is_left)

    refuse(
        list(filter(lost_zeros, distinct)),
        "the ICD-9 codes have lost their leading zeros, as in a spreadsheet",
    )
    return codes


def read_labels(
    tables: RawTables,
    stays: pd.DataFrame,
    groups: Groups,
    account: Account,
    *,
    clean: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Gives `[stays, 25]` labels, and which stays have any diagnosis."""
    dictionary = tables["D_ICD_DIAGNOSES"].read()
    rows = tables["DIAGNOSES_ICD"].read()
    account.rows.update(DIAGNOSES_ICD=len(rows), D_ICD_DIAGNOSES=len(dictionary))
    column, label_of = tables.database.icd_code, groups.label_of
    listed = set(_codes(dictionary, column, label_of)) - {""}
    codes = _codes(rows, column, listed | label_of.keys())
    label = codes.map(label_of).to_numpy(float, na_value=np.nan)
    if groups.label_of_icd10 is not None:
        version = rows.ids("ICD_VERSION")
        rows.refuse(~np.isin(version, (9, 10)), "ICD_VERSION", "expected 9 or 10")
        newer = codes.map(groups.label_of_icd10).to_numpy(float, na_value=np.nan)
        label = np.where(version == 10, newer, label)
    diagnoses = pd.DataFrame(
        {
            "subject": rows.ids("SUBJECT_ID"),
            "admission": rows.ids("HADM_ID"),
            "label": label,
        }
    )
    # The benchmark ignores the codes that its dictionary lacks, label codes included.
    counted = codes != "" if clean else codes.isin(listed)
    diagnoses = diagnoses[counted].merge(stays[ADMISSION].reset_index(), on=ADMISSION)
    stay, label = diagnoses["index"].to_numpy(), diagnoses.label.to_numpy()
    labels = np.zeros((len(stays), len(LABEL_NAMES)), np.float32)
    is_label = ~np.isnan(label)
    labels[stay[is_label], label[is_label].astype(int)] = 1
    return labels, np.isin(stays.index, stay)
