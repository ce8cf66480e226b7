"""All the stays that a report is about, and the subgroups among them."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from keras_caps.experiments.clinical.data.cohort import SPLITS, Cohort
from keras_caps.experiments.clinical.data.label_kinds import LabelKinds
from keras_caps.experiments.clinical.data.label_tables import SUBGROUP
from keras_caps.experiments.clinical.data.splitting import (
    SMALLEST_GROUP,
    patient_numbers,
)
from keras_caps.experiments.clinical.data.windows import joined, last_windows

SIMULATED = "These stays are simulated: the scores say nothing about real patients."
_MOST_LEADING = 6
_MOST_CATEGORIES = 12
_AGE_BANDS = {
    "under 45": (0, 45),
    "45 to 64": (45, 65),
    "65 to 79": (65, 80),
    "80 and over": (80, np.inf),
}


def are_many(patients: np.ndarray) -> bool:
    """Whether the stays of these `patients` are enough for a figure to be shared."""
    # The first few usually settle it, which spares sorting them all.
    parts = patients[: 4 * SMALLEST_GROUP], patients
    return any(len(np.unique(part)) >= SMALLEST_GROUP for part in parts)


def equal_bins(patients: np.ndarray, most: int) -> int:
    """Into how many equal runs sorted stays divide, if each needs many `patients`."""
    counts = range(most, 0, -1)
    return next(
        (n for n in counts if all(map(are_many, np.array_split(patients, n)))), 0
    )


@dataclasses.dataclass(frozen=True)
class Sample:
    """The fields are those of a `Cohort`, with its three splits joined."""

    name: str
    simulated: bool
    series: Sequence[np.ndarray]
    labels: np.ndarray
    kinds: LabelKinds
    stays: pd.DataFrame
    continuous: Mapping[str, tuple[int, int]]
    demographics: Mapping[str, int]
    source: Mapping[str, Any]
    account: Mapping[str, int]
    primary_label: str | None
    notes: Sequence[str] = ()

    @classmethod
    def of(cls, cohort: Cohort) -> Self:
        series, labels = zip(*(getattr(cohort, split) for split in SPLITS), strict=True)
        pooled: Any = {"series": joined(series), "labels": np.concatenate(labels)}
        names = {field.name for field in dataclasses.fields(cls)} - pooled.keys()
        return cls(**pooled, **{name: getattr(cohort, name) for name in names})

    @functools.cached_property
    def patients(self) -> np.ndarray:
        """The number of each stay's patient."""
        return patient_numbers(self.stays)

    @property
    def columns(self) -> list[int]:
        """The labels that some stay has, with the primary one first."""
        known = np.flatnonzero(self.kinds.is_known(self.labels).any(axis=0)).tolist()
        return sorted(known, key=lambda i: self.kinds.names[i] != self.primary_label)

    @property
    def leading(self) -> list[int]:
        """The labels that get figures and subgroups."""
        return self.columns[:_MOST_LEADING]

    def latest(self) -> np.ndarray:
        """Each channel's latest value, `[stays, channels]`; NaN if it has none."""
        pairs = list(self.continuous.values())
        last = last_windows(self.series, 1, pairs)[:, 0]
        latest = np.where(last.any(axis=1, keepdims=True), last, np.nan)
        for value, mask in pairs:
            latest[last[:, mask] <= 0, value] = np.nan
        return latest

    def groups(self) -> dict[str, np.ndarray]:
        """Who is in each subgroup that is large enough to be named."""
        latest, groups = self.latest(), {}
        if "age" in self.demographics:
            age = latest[:, self.demographics["age"]]
            for band, (low, high) in _AGE_BANDS.items():
                groups[f"Age {band}"] = (age >= low) & (age < high)
        if "sex" in self.demographics:
            sex = latest[:, self.demographics["sex"]]
            if np.isin(sex[~np.isnan(sex)], (0, 1)).all():
                groups |= {"Female": sex == 0, "Male": sex == 1}
        for names in self.source.get("categories", {}).values():
            has = latest[:, [self.continuous[name][0] for name in names]] > 0
            # A category that changes within stays does not divide them.
            if len(names) <= _MOST_CATEGORIES and has.sum(axis=1).max() <= 1:
                groups |= dict(zip(names, has.T, strict=True))
        for column, cells in self.stays.items():
            if column.startswith(SUBGROUP):
                for value in sorted(cells.dropna().unique()):
                    name = f"{column.removeprefix(SUBGROUP)}={value}"
                    groups[name] = cells.isin([value]).to_numpy()
        return {name: g for name, g in groups.items() if are_many(self.patients[g])}
