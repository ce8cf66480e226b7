"""Trains one run of a study, or reads it back if it is finished."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from keras_caps.experiments.clinical import phenotyping
from keras_caps.experiments.clinical.encoded_cohort import EncodedCohort
from keras_caps.experiments.clinical.phenotyping_fit import (
    fit_network,
    recalibrate,
    risks_of,
)
from keras_caps.experiments.clinical.prediction import pose_core
from keras_caps.experiments.clinical.report import scores
from keras_caps.experiments.runs.errors import Diverged
from keras_caps.experiments.runs.run_folder import RunFolder
from keras_caps.experiments.runs.training import History
from keras_caps.settings import PHENOTYPING

_OUTCOME = "outcome.json"
POSE_STAGES = ("untrained", "trained")


@dataclasses.dataclass(frozen=True)
class Run:
    """`scores` has, for each epoch, the predictions of the best model by then.

    Those are the network's own, before the recalibration that ends a run.
    A run that diverged in its first epoch has no history, and predicts the label
    frequencies.
    """

    seed: int
    parameters: int
    history: History
    scores: list[np.ndarray]
    poses: dict[str, np.ndarray]
    recalibrated: np.ndarray | None = None

    @property
    def final(self) -> np.ndarray:
        """The predictions of the saved model."""
        return self.scores[-1] if self.recalibrated is None else self.recalibrated


def run_once(
    data: EncodedCohort,
    out: Path,
    *,
    settings: dict[str, Any],
    split: str,
    with_poses: bool = False,
    verbose: bool = True,
    **folder_options: Any,
) -> Run:
    """The run in `out`. Only a run whose `split` is `"test"` sees the test split."""
    with RunFolder(out, settings, **folder_options) as folder:
        if not folder.finished:
            _train(data, folder, split, with_poses, verbose)
        elif verbose:
            print("Finished earlier.", file=sys.stderr)

    def load(name: str) -> np.ndarray:
        with folder.reading(f"{name}.npy") as path:
            return np.load(path)

    with folder.reading(_OUTCOME) as path:
        outcome = json.loads(path.read_bytes())
        parameters = outcome["parameters"]
        history = [
            {key: np.nan if value is None else value for key, value in row.items()}
            for row in map(dict, outcome["history"])
        ]
        best = [row["best_epoch"] for row in history]
    saved = {epoch: load(f"{split}-{epoch}") for epoch in set(best)}
    stays = len(getattr(data.cohort, split).labels)
    fallback = scores.label_frequencies(data.cohort.train.labels, stays)
    stages = POSE_STAGES if with_poses and history else ()
    return Run(
        settings["seed"],
        parameters,
        history,
        [saved[epoch] for epoch in best] or [fallback],
        {stage: load(f"poses-{stage}") for stage in stages},
        load("recalibrated") if history and _recalibrates(folder, split) else None,
    )


def _recalibrates(folder: RunFolder, split: str) -> bool:
    return split == "test" and folder.settings["recalibrated"]


def _train(
    data: EncodedCohort,
    folder: RunFolder,
    split: str,
    with_poses: bool,
    verbose: bool,
) -> None:
    settings = {name: folder.settings[name] for name in PHENOTYPING.settings}
    model = data.network(settings)
    poses = pose_core(model) if with_poses else None

    def save(name: str, array: np.ndarray) -> None:
        with folder.writing(f"{name}.npy") as path:
            np.save(path, array)

    if poses:
        save("poses-untrained", data.apply(poses, split))
    try:
        history = fit_network(
            model,
            data,
            settings,
            folder=folder,
            on_best=lambda epoch: save(f"{split}-{epoch}", data.predict(model, split)),
            verbose=verbose,
        )
    except Diverged as error:
        history = []
        if verbose:
            print(error, file=sys.stderr)
    if history and _recalibrates(folder, split):
        model = recalibrate(model, data)
        save("recalibrated", risks_of(model, data, split))
    if history and split == "test":
        phenotyping.save_results(model, data, history, folder)
    if history and poses:
        save("poses-trained", data.apply(poses, split))
    parameters = phenotyping.count_parameters(model)
    folder.write_json(_OUTCOME, {"parameters": parameters, "history": history})
