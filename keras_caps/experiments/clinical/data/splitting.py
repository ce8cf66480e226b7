"""Deals stays into splits and folds, and keeps each patient's together."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from keras_caps.experiments.clinical.data.label_kinds import LabelKinds
from keras_caps.experiments.runs.errors import InputError
from keras_caps.models.pooled_quantiles import SMALLEST_GROUP as SMALLEST_GROUP

SPLITS = ("train", "validation", "test")
# One patient in this many of a fold's training stays is for validation.
_VALIDATION_PARTS = 6


def patient_numbers(stays: pd.DataFrame) -> np.ndarray:
    """Numbers the patients from 0. Without that column, each stay is a patient."""
    if "patient" not in stays:
        return np.arange(len(stays))
    return pd.factorize(stays["patient"], sort=True)[0]


def patients_in(stays: pd.DataFrame, split: str) -> np.ndarray:
    return patient_numbers(stays[stays["split"] == split])


def split_of(stays: pd.DataFrame, seed: int) -> np.ndarray:
    """Each stay's split: that of the column `split`, or else 70 to 15 to 15.

    A split that the column lacks gets 15% of its training patients.
    """
    patients = patient_numbers(stays)
    if "split" not in stays:
        count = patients.max() + 1
        place = np.random.default_rng(seed).permutation(count)
        held_out = max(1, round(0.15 * count))
        return np.array(SPLITS)[np.maximum(2 - place // held_out, 0)][patients]
    which = checked_splits(stays["split"], len(stays))
    is_divided = pd.Series(which).groupby(patients).transform("nunique").to_numpy() > 1
    if len(divided := stays[is_divided].get("patient", pd.Series()).unique()):
        raise InputError(
            f"{len(divided):,} patient(s) are in more than one split, such as "
            f"{divided[0]!r}. Correct the column split, or leave it out."
        )
    which = which.astype(object)
    for split in ("test", "validation"):
        training = np.unique(patients[which == "train"])
        if split not in which and len(training) > 1:
            drawn = np.random.default_rng(seed).permutation(training)
            which[np.isin(patients, drawn[: max(1, round(0.15 * len(drawn)))])] = split
    return which


def checked_splits(splits: Any, stays: int) -> np.ndarray:
    which = np.asarray(splits, dtype=str)
    if which.shape != (stays,) or not np.isin(which, SPLITS).all():
        raise InputError(
            f"`splits` must give one of {SPLITS} for each of {stays} stays. "
            f"Received: {which.size} values, among them {np.unique(which)[:5]}"
        )
    return which


def strata(labels: np.ndarray, kinds: LabelKinds, column: int) -> np.ndarray:
    """What folds are balanced by: the label that `column` is, or is a class of."""
    for columns in kinds.classes.values():
        if column in columns:
            return labels[:, columns].argmax(axis=1)
    return np.nan_to_num(labels[:, column], nan=-np.inf)


def deal(patients: np.ndarray, strata: np.ndarray, parts: int, seed: int) -> np.ndarray:
    """Each stay's part. Patients are dealt in turn, by their highest stratum."""
    highest = pd.Series(strata).groupby(patients).max()
    shuffled = highest.iloc[np.random.default_rng(seed).permutation(len(highest))]
    order = shuffled.sort_values(ascending=False, kind="stable").index
    return order.get_indexer(patients) % parts


def fold_rows(
    patients: np.ndarray, strata: np.ndarray, folds: int, seed: int
) -> list[Sequence[np.ndarray]]:
    """For each fold, the rows of its training, validation and test stays."""
    count = len(np.unique(patients))
    if not isinstance(folds, int) or not 2 <= folds <= count // 2:
        raise InputError(
            f"`folds` must be from 2 to half of the {count:,} patients. "
            f"Received: folds={folds!r}"
        )
    fold = deal(patients, strata, folds, seed)
    return [
        (*for_training(patients, strata, fold != k, seed), np.flatnonzero(fold == k))
        for k in range(folds)
    ]


def for_training(
    patients: np.ndarray, strata: np.ndarray, among: np.ndarray, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Divides the marked stays into rows to train on and rows to validate on."""
    rows = np.flatnonzero(among)
    # Not the first part, which would take a rare label's only case from training.
    is_held = deal(patients[rows], strata[rows], _VALIDATION_PARTS, seed) == 1
    return rows[~is_held], rows[is_held]
