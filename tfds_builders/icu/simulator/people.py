"""Simulated patients, stays, diagnoses and deaths, and the resource files for them."""

import numpy as np
import pandas as pd
import yaml

from tfds_builders.icu.variables import LABEL_NAMES

_CODES_PER_GROUP = 3
# The last group is no label. Some codes start with a zero, as real ones do.
_CODES = np.array(
    [
        [f"{37 * group + 5:03}{digit}" for digit in range(_CODES_PER_GROUP)]
        for group in range(len(LABEL_NAMES) + 1)
    ]
)
_ICD10_CODES = np.char.add("Z", _CODES)
# Diagnoses whose trace is a level, so that it shows from the first hour on.
_DEADLY = [0, 8, 24]
_SPLITS = ("train", "test", "train", "validation", "train", "train", "train")
_DAY = 86_400


def draw_stays(
    count: int, least_hours: float, random: np.random.Generator
) -> pd.DataFrame:
    """Gives `count` stays of the cohort, then a few that its rules remove."""
    total = count + count // 25
    number = np.arange(total)
    is_extra = number >= count
    is_return = (random.random(total) < 0.15) & (number >= len(_SPLITS)) & ~is_extra
    subject = np.cumsum(~is_return) - 1
    visit = number - np.flatnonzero(~is_return)[subject]
    first_seen = random.integers(0, 100 * 365 * _DAY, total)[subject]
    seconds = (np.clip(random.lognormal(4.1, 0.5, total), 8, 700) * 3600).astype(int)
    seconds += int(least_hours * 3600)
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
            "LOS": seconds / _DAY,
            "age": age,
            "DOB": born.astype("datetime64[D]").astype("datetime64[s]"),
            "GENDER": random.choice(["F", "M"], total)[subject],
            "hours": seconds // 3600,
            "moved": is_extra & (number % 2 == 1),
            "new_system": random.random(total) < 0.45,
        }
    )


def draw_diagnoses(
    stays: pd.DataFrame, severity: np.ndarray, random: np.random.Generator
) -> pd.DataFrame:
    """Gives each diagnosis with its code in both versions of the ICD."""
    stay, group = np.nonzero(np.c_[severity > 0, np.ones(len(stays), bool)])
    code = group, random.integers(_CODES_PER_GROUP, size=len(group))
    diagnoses = stays[["SUBJECT_ID", "HADM_ID", "new_system"]].iloc[stay]
    return diagnoses.assign(
        SEQ_NUM=diagnoses.groupby("HADM_ID").cumcount().to_numpy() + 1,
        icd9=_CODES[code],
        icd10=_ICD10_CODES[code],
    )


def draw_deaths(
    stays: pd.DataFrame, severity: np.ndarray, random: np.random.Generator
) -> pd.Series:
    """Gives the time of death, which can only be the end of a patient's last stay."""
    risk = 3 * severity[:, _DEADLY].sum(axis=1) + random.logistic(size=len(stays))
    is_last = ~stays.SUBJECT_ID.duplicated(keep="last")
    return stays.OUTTIME.where(is_last & (risk > 4.5))


def codes(version: int) -> np.ndarray:
    return (_CODES if version == 9 else _ICD10_CODES).ravel()


def split_list(stays: pd.DataFrame, split: str) -> str:
    return "".join(
        f"{subject},{int(_SPLITS[number % len(_SPLITS)] == split)}\n"
        for number, subject in enumerate(stays.SUBJECT_ID.unique())
    )


def definitions(*, with_icd10: bool) -> str:
    listed = np.hstack([_CODES, _ICD10_CODES]) if with_icd10 else _CODES
    return yaml.safe_dump(
        {
            name: {
                "use_in_benchmark": name in LABEL_NAMES,
                "id": group + 1,
                "codes": listed[group].tolist(),
            }
            for group, name in enumerate([*LABEL_NAMES, "Other"])
        },
        default_flow_style=None,
    )


def icd10_groups() -> str:
    return "icd10_code,ccs_id\n" + "".join(
        f"{code},{group + 1}\n" for (group, _), code in np.ndenumerate(_ICD10_CODES)
    )
