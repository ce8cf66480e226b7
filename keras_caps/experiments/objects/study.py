"""Every head with the same budget: their tuning, their table and paired intervals."""

import contextlib
import dataclasses
import functools
import os
import timeit
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from keras_caps.experiments.images.classification import ImageSplits
from keras_caps.experiments.objects.recognition import (
    ANSWERS,
    count_classes,
    run_several_objects,
)
from keras_caps.experiments.objects.scenes import PAIRS, make_scenes
from keras_caps.experiments.objects.scores import MEASURES
from keras_caps.experiments.runs.errors import Diverged
from keras_caps.experiments.runs.study import Study, study_in_parts
from keras_caps.models import several_objects_network
from keras_caps.settings import OBJECTS

# Where tuning starts. These are not the defaults, which are where it ended.
_SHARPNESS = {"spectral": 15.0} | dict.fromkeys(
    ("em", "average", "evidence", "vote"), 2.5
)
_FACTOR = 2.5
# The headline is the mean over the kinds of scene with several objects, with their
# number given and not given.
MEAN, BOTH = "mean", "both"
_TIMED, _TIMED_BATCH = ("column-2", "column-4", "scattered-3"), 16


def trials(head: str) -> dict[str, dict[str, Any]]:
    """By name: a start, and three that each change one of its settings."""
    start = {"sharpness": (sharpness := _SHARPNESS.get(head, 1.0)), "loss": "margin"}
    changes = [
        ("loss", "bce"),
        ("sharpness", sharpness / _FACTOR),
        ("sharpness", sharpness * _FACTOR),
    ]
    return {"start": start} | {
        f"{name}-{value}": start | {name: value} for name, value in changes
    }


def best_settings(tuning: pd.DataFrame) -> dict[str, dict[str, Any]]:
    """For each head, each setting's best value while the others were at the start."""
    chosen: dict[str, dict[str, Any]] = {}
    for head, rows in tuning.groupby("head", sort=False):
        start = trials(str(head))["start"]
        chosen[str(head)] = {}
        for name in start:
            own = rows[rows.trial.str.startswith((name, "start"))]
            chosen[str(head)][name] = own[name].tolist()[own.score.argmax()]
    return chosen


def paired_interval(differences: np.ndarray) -> tuple[float, float, float]:
    """The mean of `[seeds, scenes]`, and its 95% interval over both.

    The two variances add up, with Satterthwaite's degrees of freedom. With one seed the
    interval is over the scenes alone.
    """
    mean = float(differences.mean())
    means = [x for x in (differences.mean(1), differences.mean(0)) if len(x) > 1]
    variances = np.array([x.var(ddof=1) / len(x) for x in means])
    if not variances.any():
        return mean, mean, mean
    freedom = variances.sum() ** 2 / (variances**2 / [len(x) - 1 for x in means]).sum()
    half = float(stats.t.ppf(0.975, freedom) * np.sqrt(variances.sum()))
    return mean, mean - half, mean + half


@dataclasses.dataclass(frozen=True)
class ObjectsStudy:
    """Each run has a folder under `out`, and one that has finished is not repeated."""

    splits: ImageSplits
    out: str | os.PathLike[str]
    settings: Mapping[str, Any]
    overwrite: bool = False

    def _open(self, *outputs: str) -> contextlib.AbstractContextManager[Study]:
        title = "the study of several objects"
        return study_in_parts(self.out, title, OBJECTS, outputs, self.overwrite)

    def _run(
        self, study: Study, name: str, *, test: bool, **settings: Any
    ) -> dict[str, Any]:
        job = functools.partial(
            run_several_objects,
            self.splits,
            settings={**self.settings, **settings},
            test=test,
            study_defaults=study.folder.defaults,
        )
        return study.run(name, job)

    def _trial(
        self, study: Study, head: str, name: str, epochs: int
    ) -> dict[str, float]:
        """The shares of validation pairs that are right, or 0 if training diverges."""
        settings = trials(head)[name] | {"head": head, "epochs": epochs}
        try:
            metrics = self._run(study, f"tuning-{head}-{name}", test=False, **settings)
        except Diverged:
            return dict.fromkeys(MEASURES, 0.0)
        return {key: metrics["validation"][PAIRS][key] for key in MEASURES}

    def _answers(
        self, study: Study, head: str, seed: int, settings: Mapping[str, Any]
    ) -> dict[str, np.ndarray]:
        """Which test scenes of each kind one run got right."""
        name = f"{head}-seed{seed}"
        self._run(study, name, test=True, head=head, seed=seed, **settings)
        with np.load(Path(self.out, name, ANSWERS)) as saved:
            return dict(saved)

    def tune(self, heads: Sequence[str], epochs: int) -> pd.DataFrame:
        """A row for each trial. Its `score` is the mean of the four measures."""
        with self._open("tuning.csv") as study:
            table = pd.DataFrame(
                {"head": head, "trial": name, **settings}
                | self._trial(study, head, name, epochs)
                for head in heads
                for name, settings in trials(head).items()
            )
            table["score"] = table[list(MEASURES)].mean(axis=1)
            return study.write_table("tuning.csv", table)

    def table(
        self, heads: Mapping[str, Mapping[str, Any]], seeds: Sequence[int]
    ) -> pd.DataFrame:
        """Test scores of `heads`, each with its own settings, and the first's leads."""
        with self._open("table.csv") as study:
            right = {
                head: [self._answers(study, head, seed, own) for seed in seeds]
                for head, own in heads.items()
            }
            return study.write_table("table.csv", _compared(right))

    def times(self, heads: Sequence[str]) -> pd.DataFrame:
        """Milliseconds a scene, the lowest of three. Training would not change them."""
        images, labels = self.splits["validation"]
        classes, rows = count_classes(self.splits), []
        with self._open("times.csv") as study:
            for head in heads:
                network = several_objects_network(images.shape[1:], classes, head=head)
                row: dict[str, Any] = {"head": head}
                for name in _TIMED:
                    batch = make_scenes(name, images, labels, classes, _TIMED_BATCH)[0]
                    if len(batch):
                        predict = functools.partial(network.predict_on_batch, batch)
                        predict()  # The first call also traces the network.
                        seconds = min(timeit.repeat(predict, repeat=3, number=3)) / 3
                        row[name] = 1000 * seconds / len(batch)
                rows.append(row)
            return study.write_table("times.csv", pd.DataFrame(rows))


def _of_equal_weight(kinds: Sequence[np.ndarray]) -> np.ndarray:
    """Joins arrays `[seeds, scenes]` into one with the mean of their means.

    Its mean over scenes also has the variance that the mean of the means has.
    """
    total = sum(kind.shape[1] for kind in kinds)
    mean = np.mean([kind.mean() for kind in kinds])
    spreads = [(x - x.mean()) * total / (len(kinds) * x.shape[1]) for x in kinds]
    return mean + np.concatenate(spreads, axis=1)


def _by_scene_and_measure(
    runs: Sequence[Mapping[str, np.ndarray]],
) -> dict[tuple[str, str], np.ndarray]:
    """One head's answers as `[seeds, scenes]`, and their means over the kinds."""
    found = {
        (scene, measure): np.array([run[scene][index] for run in runs], float)
        for scene in runs[0]
        for index, measure in enumerate(MEASURES)
    }
    several = [scene for scene in runs[0] if not scene.endswith("-1")]
    for measure in MEASURES:
        found[MEAN, measure] = _of_equal_weight([found[s, measure] for s in several])
    found[MEAN, BOTH] = (found[MEAN, "given"] + found[MEAN, "not_given"]) / 2
    return found


def _compared(right: Mapping[str, list[dict[str, np.ndarray]]]) -> pd.DataFrame:
    """Each head's share of right scenes, and the paired lead of the first head."""
    answers = {head: _by_scene_and_measure(runs) for head, runs in right.items()}
    rows = []
    for key, first in next(iter(answers.values())).items():
        for head, own in answers.items():
            by_seed = own[key].mean(axis=1)
            spread = by_seed.mean(), by_seed.min(), by_seed.max()
            lead = paired_interval(first - own[key])
            rows.append((*key, head, first.shape[1], *spread, *lead))
    columns = ["scene", "measure", "head", "scenes", "right", "lowest", "highest"]
    columns += ["lead", "lead_from", "lead_to"]
    return pd.DataFrame(rows, columns=columns)
