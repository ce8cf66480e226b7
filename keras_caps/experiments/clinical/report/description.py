"""The tables that say who is in a cohort, what is missing and what has shifted."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from keras_caps.experiments.clinical.data import splitting
from keras_caps.experiments.clinical.data.splitting import SMALLEST_GROUP
from keras_caps.experiments.clinical.report.sample import Sample

FEW = f"under {SMALLEST_GROUP}"
# In standard deviations. A shift must also pass three standard errors.
NOTABLE_SHIFT = 0.25


def cutoff(source: Mapping[str, Any]) -> str:
    """Which events were kept from the model, in a sentence."""
    limits = ["its prediction time"] if source.get("prediction_time") else []
    if window := source.get("window"):
        limits.append(f"the first {window:g} hours")
    if limits:
        return f"It sees no event of a stay from after {' or '.join(limits)}."
    uncut = "No window or prediction time was set, so it may read up to a stay's end."
    return uncut if "variables" in source else ""


def characteristics(sample: Sample) -> pd.DataFrame:
    """The usual first table of a clinical paper, in all and by split."""
    parts = {"All": np.ones(len(sample.labels), bool)}
    if "split" in sample.stays:
        which = sample.stays["split"].to_numpy(object)
        parts |= {split.capitalize(): which == split for split in splitting.SPLITS}
    rows = [["Stays", *(f"{part.sum():,}" for part in parts.values())]]
    if "patient" in sample.stays:
        patients = sample.stays["patient"]
        rows += [["Patients", *(f"{patients[p].nunique():,}" for p in parts.values())]]
    for name, values in _facts(sample):
        show = _count if values.dtype == bool else _quartiles
        rows.append([name, *(show(values[part]) for part in parts.values())])
    return pd.DataFrame(rows, columns=["Characteristic", *parts])


def _facts(sample: Sample) -> Iterator[tuple[str, np.ndarray]]:
    if "age" in sample.demographics:
        yield "Age", sample.latest()[:, sample.demographics["age"]]
    yield from sample.groups().items()
    kinds = sample.kinds
    label_of = {i: name for name, columns in kinds.classes.items() for i in columns}
    is_known, unknown = kinds.is_known(sample.labels), {}
    for i in sample.columns:
        values = sample.labels[:, i]
        yield f"Label: {kinds.names[i]}", values if kinds.is_number[i] else values > 0
        if not is_known[:, i].all():
            unknown[f"Unknown: {label_of.get(i, kinds.names[i])}"] = ~is_known[:, i]
    yield from unknown.items()


def _count(members: np.ndarray) -> str:
    count = members.sum()
    return FEW if 0 < count < SMALLEST_GROUP else f"{count:,} ({members.mean():.1%})"


def _quartiles(values: np.ndarray) -> str:
    if len(values := values[~np.isnan(values)]) < SMALLEST_GROUP:
        return "too few"
    return "{} ({} to {})".format(*map(number, np.percentile(values, [50, 25, 75])))


def number(value: float) -> str:
    if np.isnan(value):
        return ""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def variables(sample: Sample, means: np.ndarray) -> pd.DataFrame:
    """How many stays lack each variable, and the quartiles of the others' means."""
    found = pd.DataFrame(means, columns=list(sample.continuous))
    quartiles = found.quantile([0.5, 0.25, 0.75]).T
    quartiles.columns = ["median", "lower_quartile", "upper_quartile"]
    quartiles[_is_category(sample)] = np.nan
    table = quartiles.assign(missing=found.isna().mean())[["missing", *quartiles]]
    return table[found.count() >= SMALLEST_GROUP].reset_index(names="variable")


def shifts(sample: Sample, here: pd.DataFrame, before: pd.DataFrame) -> pd.DataFrame:
    """Compares two profiles, with the largest shift first."""
    stays = len(sample.labels)
    having = (here["measured"] * stays).round()
    has_values = (having >= SMALLEST_GROUP) & ~_is_category(sample)
    spread = np.sqrt((here["spread"] ** 2 + before["spread"] ** 2) / 2)
    # The floor is for a variable that is constant in both.
    of_values = ((here["score"] - before["score"]) / spread.clip(0.05)).where(
        has_values
    )
    angles = (2 * np.arcsin(np.sqrt(p["measured"])) for p in (here, before))
    of_presence = next(angles) - next(angles)  # Cohen's h
    table = pd.DataFrame(
        {
            "variable": list(sample.continuous),
            "measured_in_training": before["measured"],
            "measured": here["measured"].where(~having.between(1, SMALLEST_GROUP - 1)),
            "median_in_training": before["median"].where(has_values),
            "median": here["median"].where(has_values),
            "shift_in_values": of_values,
            "shift_in_measuring": of_presence,
        }
    )
    table["has_shifted"] = False
    for shift, count in (of_values, having.clip(1)), (of_presence, stays):
        table["has_shifted"] |= shift.abs() > np.maximum(NOTABLE_SHIFT, 3 / count**0.5)
    table = table[table["has_shifted"] | (having >= SMALLEST_GROUP)]
    size = np.fmax(of_values.abs(), of_presence.abs())[table.index]
    return table.loc[size.sort_values(ascending=False, kind="stable").index]


def _is_category(sample: Sample) -> np.ndarray:
    """Marks the variables that are 1 wherever they are."""
    values = sample.latest()[:, [value for value, _ in sample.continuous.values()]]
    return (np.isnan(values) | (values == 1)).all(axis=0)
