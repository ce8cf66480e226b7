"""The tables that say who is in a cohort, what is missing and what has shifted."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from keras_caps.experiments.clinical.data import splitting
from keras_caps.experiments.clinical.data.own_tables import WHOLE_STAYS
from keras_caps.experiments.clinical.data.splitting import SMALLEST_GROUP
from keras_caps.experiments.clinical.report.sample import Sample, are_many
from keras_caps.models.pooled_quantiles import pooled_quantile

FEW, NOT_SHOWN = f"under {SMALLEST_GROUP}", "not shown"
# In standard deviations. A shift must also pass three standard errors.
NOTABLE_SHIFT = 0.25


def cutoff(source: Mapping[str, Any]) -> str:
    """Which events were kept from the model, in a sentence."""
    limits = ["its prediction time"] if source.get("prediction_time") else []
    if window := source.get("window"):
        limits.append(f"the first {window:g} hours")
    if limits:
        return f"It sees no event of a stay from after {' or '.join(limits)}."
    return ""


def leak_warnings(source: Mapping[str, Any]) -> list[str]:
    """Says that whole stays were read, if `source` keeps no later event out."""
    is_cut = source.get("prediction_time") or source.get("window")
    return [WHOLE_STAYS] if "variables" in source and not is_cut else []


def count(patients: np.ndarray) -> str:
    """The number of some stays, given their `patients`, unless those are few."""
    return f"{len(patients):,}" if not len(patients) or are_many(patients) else FEW


def flow(sample: Sample) -> pd.DataFrame:
    """How many stays there were, how many each rule left out, and what else it did."""
    of_stays = {k: n for k, n in sample.account.items() if k.startswith("Stays")}
    hidden = sum(n < SMALLEST_GROUP for n in [*of_stays.values(), len(sample.labels)])
    shown = sum(
        n for n in [*of_stays.values(), len(sample.labels)] if n >= SMALLEST_GROUP
    )
    # An exact total would give away the counts that are hidden.
    total = f"{shown + hidden:,}" + f" to {shown + hidden * (SMALLEST_GROUP - 1):,}" * (
        hidden > 0
    )

    def left_out(counts: Mapping[str, int]) -> list[tuple[str, str]]:
        return [
            (
                f"Left out: {cause[0].lower()}{cause[1:]}",
                f"{n:,}" if n >= SMALLEST_GROUP else FEW,
            )
            for cause, n in counts.items()
        ]

    others = {k: n for k, n in sample.account.items() if k not in of_stays}
    rows = [("Stays in the data", total), *left_out(of_stays)]
    rows += [("Stays in the cohort", count(sample.patients)), *left_out(others)]
    return pd.DataFrame(rows, columns=["Step", "Number"])


def characteristics(sample: Sample) -> pd.DataFrame:
    """The usual first table of a clinical paper, in all and by split."""
    parts = {"All": np.ones(len(sample.labels), bool)}
    if "split" in sample.stays:
        which = sample.stays["split"].to_numpy(object)
        parts |= {split.capitalize(): which == split for split in splitting.SPLITS}
    patients = sample.patients
    rows = [["Stays", *(count(patients[part]) for part in parts.values())]]
    if "patient" in sample.stays:
        rows += [["Patients", *(count(np.unique(patients[p])) for p in parts.values())]]
    for name, values in _facts(sample):
        show = _count_and_share if values.dtype == bool else _quartiles
        cells = [show(values[part], patients[part]) for part in parts.values()]
        rows.append([name, *cells])
    for row in rows:
        # The other splits' counts would give away one that is hidden.
        if any(FEW in cell for cell in row[2:]):
            row[2:] = [NOT_SHOWN] * len(row[2:])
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


def _count_and_share(members: np.ndarray, patients: np.ndarray) -> str:
    if count(patients[members]) == FEW:
        return FEW
    if count(patients[~members]) == FEW:
        return f"all but {FEW}"
    return f"{members.sum():,} ({members.mean():.1%})"


def _median_and_quartiles(values: np.ndarray, patients: np.ndarray) -> list[float]:
    """Each is a mean over a group, since an exact quantile is one patient's value."""
    known = ~np.isnan(values)
    return [
        pooled_quantile(values[known], patients[known], p) for p in (0.5, 0.25, 0.75)
    ]


def _quartiles(values: np.ndarray, patients: np.ndarray) -> str:
    found = _median_and_quartiles(values, patients)
    return (
        "too few" if np.isnan(found[0]) else "{} ({} to {})".format(*map(number, found))
    )


def number(value: float) -> str:
    if np.isnan(value):
        return ""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def variables(sample: Sample, means: np.ndarray) -> pd.DataFrame:
    """How many stays lack each variable, and the quartiles of the others' means."""
    rows, patients = [], sample.patients
    columns = zip(sample.continuous, means.T, _is_category(sample), strict=True)
    for name, values, is_category in columns:
        is_missing = np.isnan(values)
        if are_many(patients[~is_missing]):
            missing = (
                np.nan if count(patients[is_missing]) == FEW else is_missing.mean()
            )
            found = (
                [np.nan] * 3 if is_category else _median_and_quartiles(values, patients)
            )
            rows.append((name, missing, *found))
    names = ["variable", "missing", "median", "lower_quartile", "upper_quartile"]
    return pd.DataFrame(rows, columns=names)


def shifts(
    sample: Sample, means: np.ndarray, here: pd.DataFrame, before: pd.DataFrame
) -> pd.DataFrame:
    """Compares the profile of the stays' `means` with an earlier one, largest first."""
    stays = len(sample.labels)
    having = (here["measured"] * stays).round()
    is_common = np.array([are_many(sample.patients[np.isfinite(x)]) for x in means.T])
    has_values, is_shown = is_common & ~_is_category(sample), is_common | (having == 0)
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
            "measured": here["measured"].where(is_shown),
            "median_in_training": before["median"].where(has_values),
            "median": here["median"].where(has_values),
            "shift_in_values": of_values,
            "shift_in_measuring": of_presence.where(is_shown),
        }
    )
    table["has_shifted"] = False
    for shift, number_of_stays in (of_values, having.clip(1)), (of_presence, stays):
        least = np.maximum(NOTABLE_SHIFT, 3 / number_of_stays**0.5)
        table["has_shifted"] |= shift.abs() > least
    table = table[table["has_shifted"] | is_common]
    size = np.fmax(of_values.abs(), of_presence.abs())[table.index]
    return table.loc[size.sort_values(ascending=False, kind="stable").index]


def _is_category(sample: Sample) -> np.ndarray:
    """Marks the variables that are 1 wherever they are."""
    values = sample.latest()[:, [value for value, _ in sample.continuous.values()]]
    return (np.isnan(values) | (values == 1)).all(axis=0)
