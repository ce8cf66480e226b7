"""Run and tuner folders of a released version, which every later version must open.

`python -m tests.test_stored_runs` writes those that are missing. It replaces none.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from keras_caps.experiments import InputError, predict_labels, train_phenotyping
from keras_caps.tuning import PhenotypingHyperModel
from keras_caps.tuning.search import search
from tests.toy_stays import SMALL, toy_cohort

STORED = Path(__file__).parent / "stored" / "runs"


def risks(run):
    stays = dict(enumerate(toy_cohort().test.series[:4]))
    return predict_labels(run, stays).to_numpy()


def search_in(out):
    fixed = {name: SMALL[name] for name in ("steps", "filters", "features", "epochs")}
    hypermodel = PhenotypingHyperModel(toy_cohort(), **fixed)
    search(hypermodel, out, data="toy stays", tuner="random", max_trials=1)


def test_a_stored_run_gives_its_stored_risks_and_is_not_replaced(tmp_path):
    run = shutil.copytree(STORED / "finished", tmp_path / "run")
    np.testing.assert_allclose(risks(run), np.load(STORED / "risks.npy"), atol=1e-4)
    with pytest.raises(InputError, match="holds a finished run"):
        train_phenotyping(toy_cohort(), run, **SMALL)


def test_a_stored_interrupted_run_resumes(tmp_path):
    run = shutil.copytree(STORED / "interrupted", tmp_path / "run")
    with np.load(run / "checkpoint.npz") as checkpoint:
        (first,) = json.loads(checkpoint["history"].item())
    history = train_phenotyping(toy_cohort(), run, **SMALL).metrics["history"]
    assert [history[0]["seconds"], len(history)] == [first["seconds"], 2]
    assert history[1]["loss"] < first["loss"]


@pytest.mark.usefixtures("without_workers", "untraced")
def test_a_stored_search_gives_its_winner_without_training_it_again(tmp_path):
    out = shutil.copytree(STORED / "search", tmp_path / "search")
    weights = out / "tuner" / "trial_0" / "checkpoint.weights.h5"
    written = weights.stat().st_mtime_ns
    search_in(out)
    assert weights.stat().st_mtime_ns == written
    np.testing.assert_allclose(risks(out), np.load(STORED / "winner.npy"), atol=1e-4)


if __name__ == "__main__":
    if not (STORED / "finished").exists():
        train_phenotyping(toy_cohort(), STORED / "finished", **SMALL)
        shutil.rmtree(STORED / "finished" / "tensorboard")
        np.save(STORED / "risks.npy", risks(STORED / "finished"))
    if not (STORED / "interrupted").exists():
        # The logs are written just after an epoch's checkpoint.
        with (
            mock.patch(
                "keras_caps.experiments.runs.training._log", side_effect=EOFError
            ),
            contextlib.suppress(EOFError),
        ):
            train_phenotyping(toy_cohort(), STORED / "interrupted", **SMALL)
    if not (STORED / "search").exists():
        # Stopped after its last trial, before the winner is saved.
        with (
            mock.patch("keras_caps.tuning.search._save_winner", side_effect=EOFError),
            contextlib.suppress(EOFError),
        ):
            search_in(STORED / "search")
        (STORED / "search" / "tuner" / "tuner0.log").unlink()
        with tempfile.TemporaryDirectory() as folder:
            search_in(shutil.copytree(STORED / "search", folder, dirs_exist_ok=True))
            np.save(STORED / "winner.npy", risks(folder))
