"""Two tests beyond the paper's, on which capsules might be ahead of plain networks.

Each trains on some of the training and validation stays, and scores the test split.
"""

import copy
import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from keras_caps.experiments.clinical.data.cohort import Cohort, Split
from keras_caps.experiments.clinical.data.splitting import SMALLEST_GROUP, patients_in
from keras_caps.experiments.clinical.data.windows import pick
from keras_caps.experiments.clinical.report import bootstrap, scores
from keras_caps.experiments.clinical.study.analysis import over_seeds
from keras_caps.experiments.clinical.study.runs import Run
from keras_caps.experiments.runs.errors import InputError
from keras_caps.settings import HARD_CASES

COMBINATIONS, TENTH = HARD_CASES
# How many times the usual epochs each may train for. A tenth gets as many batches.
EPOCH_FACTORS = {COMBINATIONS: 1, TENTH: 10}
_COLUMNS = ["case", "model", "target", "metric", "value", "low", "high"]
_LEAD = ["lead", "lead_low", "lead_high"]


def reduced(cohort: Cohort, case: str, seed: int) -> Cohort:
    """The cohort with only the training and validation stays that `case` allows."""
    smaller, generator = copy.copy(cohort), np.random.default_rng(seed)
    stays = dict(iter(cohort.stays.groupby("split")))
    for name in "train", "validation":
        series, labels = getattr(cohort, name)
        if case == TENTH:
            rows = np.sort(generator.permutation(len(labels))[: len(labels) // 10])
        else:
            # An unknown label might be a second one.
            rows = np.flatnonzero((labels != 0).sum(axis=1) <= 1)
        if not (labels[rows] >= 0).any():
            raise InputError(f"The hard case {case!r} leaves no {name} stay.")
        setattr(smaller, name, Split(pick(series, rows), labels[rows]))
        stays[name] = stays[name].iloc[rows]
    smaller.stays = pd.concat([stays[name] for name in ("train", "validation", "test")])
    return smaller


def scored_labels(cohort: Cohort, case: str) -> np.ndarray:
    """The test labels. For combinations, a stay's only positive counts as unknown."""
    labels = cohort.test.labels
    if case == TENTH:
        return labels
    is_alone = (labels > 0).sum(axis=1, keepdims=True) == 1
    return np.where(is_alone & (labels > 0), -1, labels)


def check(cohort: Cohort, cases: Sequence[str], seeds: Sequence[int]) -> None:
    if isinstance(cases, str) or set(cases) - set(HARD_CASES):
        raise InputError(
            f"`hard_cases` must be among {list(HARD_CASES)}. "
            f"Received: hard_cases={cases!r}"
        )
    several = ((cohort.test.labels > 0).sum(axis=1) > 1).sum()
    if COMBINATIONS in cases and several < SMALLEST_GROUP:
        raise InputError(
            f"The hard case {COMBINATIONS!r} needs {SMALLEST_GROUP} test stays with "
            f"two or more labels, and there are {several}."
        )
    for case, seed in itertools.product(cases, seeds):
        reduced(cohort, case, seed)


def table(
    cohort: Cohort, trained: Mapping[str, Mapping[str, list[Run]]], resamples: int
) -> pd.DataFrame:
    """Each model's scores, and the paired `lead` of spectral capsules over it."""
    targets = [*scores.AVERAGES, *cohort.label_names]
    counts = bootstrap.draw_patients(patients_in(cohort.stays, "test"), resamples)
    rows = []
    for case, by_arm in trained.items():
        labels = scored_labels(cohort, case)
        # A seed's tenth is the same for all models, so they draw their seeds together.
        found = {
            arm: over_seeds(
                case if case == TENTH else arm,
                [scores.all_metrics(labels, run.final, counts) for run in runs],
            )
            for arm, runs in by_arm.items()
        }
        for arm, (i, target), (j, metric) in itertools.product(
            found, enumerate(targets), enumerate(scores.METRICS)
        ):
            own = bootstrap.interval(found[arm][i, j])
            lead = bootstrap.interval(found["spectral"][i, j] - found[arm][i, j])
            rows.append((case, arm, target, metric, *own.values(), *lead.values()))
    return pd.DataFrame(rows, columns=[*_COLUMNS, *_LEAD])
