"""Simulated patients, admissions, stays, diagnoses and the resource files for them."""

import numpy as np
import pandas as pd
import yaml

from tfds_builders.mimic3_phenotyping.cohort import SIMULATED
from tfds_builders.mimic3_phenotyping.variables import LABEL_NAMES

_CODES_PER_GROUP = 3
# The last group is no label. Some codes start with a zero, as real ones do.
_CODES = np.array(
    [
        [f"{37 * group + 5:03}{digit}" for digit in range(_CODES_PER_GROUP)]
        for group in range(len(LABEL_NAMES) + 1)
    ]
)
_SPLITS = ("train", "test", "train", "validation", "train", "train", "train")
_DAY = 86_400


def draw_stays(count: int, random: np.random.Generator) -> pd.DataFrame:
    """Gives `count` stays of the cohort, then a few that its rules remove."""
    total = count + count // 25
    number = np.arange(total)
    is_extra = number >= count
    is_return = (random.random(total) < 0.15) & (number >= len(_SPLITS)) & ~is_extra
    subject = np.cumsum(~is_return) - 1
    visit = number - np.flatnonzero(~is_return)[subject]
    first_seen = random.integers(0, 100 * 365 * _DAY, total)[subject]
    seconds = (np.clip(random.lognormal(4.1, 0.5, total), 8, 700) * 3600).astype(int)
    intime = np.datetime64("2100-01-01", "s") + first_seen + visit * 100 * _DAY
    age = np.clip(random.normal(64, 16, total), 19, 95)[subject]
    # MIMIC-III hides the age of those over 89 by making it 300.
    age = np.where(age > 89, 300, age)
    age = np.where(is_extra & (number % 2 == 0), 16, age)
    born = (
        np.datetime64("2100-01-01", "s") + first_seen - (age * 365 * _DAY).astype(int)
    )
    return pd.DataFrame(
        {
            "SUBJECT_ID": subject + 1,
            "HADM_ID": 100_001 + random.permutation(total),
            "ICUSTAY_ID": 200_001 + random.permutation(total),
            "INTIME": intime,
            "OUTTIME": intime + seconds,
            "LOS": np.round(seconds / _DAY, 4),
            "DOB": born.astype("datetime64[D]").astype("datetime64[s]"),
            "GENDER": random.choice(["F", "M"], total)[subject],
            "hours": seconds // 3600,
            "moved": is_extra & (number % 2 == 1),
            "new_system": random.random(total) < 0.45,
        }
    )


def small_tables(
    stays: pd.DataFrame, severity: np.ndarray, random: np.random.Generator
) -> dict[str, pd.DataFrame]:
    ids = stays[["SUBJECT_ID", "HADM_ID"]]
    stay, group = np.nonzero(np.c_[severity > 0, np.ones(len(stays), bool)])
    codes = _CODES[group, random.integers(_CODES_PER_GROUP, size=len(group))]
    diagnoses = ids.iloc[stay].reset_index(drop=True)
    return {
        "PATIENTS": stays[["SUBJECT_ID", "GENDER", "DOB"]].drop_duplicates(
            "SUBJECT_ID"
        ),
        "ADMISSIONS": ids.assign(ADMITTIME=stays.INTIME, DISCHTIME=stays.OUTTIME),
        "D_ICD_DIAGNOSES": pd.DataFrame(
            {"ICD9_CODE": _CODES.ravel(), "SHORT_TITLE": "Simulated diagnosis"}
        ),
        "DIAGNOSES_ICD": diagnoses.assign(
            SEQ_NUM=diagnoses.groupby("HADM_ID").cumcount() + 1, ICD9_CODE=codes
        ),
        "ICUSTAYS": ids.assign(
            ICUSTAY_ID=stays.ICUSTAY_ID,
            DBSOURCE=SIMULATED,
            FIRST_CAREUNIT="MICU",
            LAST_CAREUNIT=np.where(stays.moved, "SICU", "MICU"),
            FIRST_WARDID=52,
            LAST_WARDID=np.where(stays.moved, 33, 52),
            INTIME=stays.INTIME,
            OUTTIME=stays.OUTTIME,
            LOS=stays.LOS,
        ),
    }


def split_list(stays: pd.DataFrame, split: str) -> str:
    return "".join(
        f"{subject},{int(_SPLITS[(subject - 1) % len(_SPLITS)] == split)}\n"
        for subject in stays.SUBJECT_ID.unique()
    )


def definitions() -> str:
    return yaml.safe_dump(
        {
            name: {"use_in_benchmark": name in LABEL_NAMES, "codes": codes.tolist()}
            for name, codes in zip([*LABEL_NAMES, "Other"], _CODES, strict=True)
        },
        default_flow_style=None,
    )
