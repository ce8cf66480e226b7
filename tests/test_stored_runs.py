"""Run folders written by a released version, which every later version must open.

`python -m tests.test_stored_runs` writes those that are missing. It replaces none.
"""

import contextlib
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from keras_caps.experiments import InputError, predict_labels, train_phenotyping
from tests.toy_stays import SMALL, toy_cohort

STORED = Path(__file__).parent / "stored" / "runs"


def risks(run):
    stays = dict(enumerate(toy_cohort().test.series[:4]))
    return predict_labels(run, stays).to_numpy()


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


if __name__ == "__main__":
    if not (STORED / "finished").exists():
        train_phenotyping(toy_cohort(), STORED / "finished", **SMALL)
        shutil.rmtree(STORED / "finished" / "tensorboard")
        np.save(STORED / "risks.npy", risks(STORED / "finished"))
    if not (STORED / "interrupted").exists():
        # The logs are written just after an epoch's checkpoint.
        with (
            mock.patch("keras_caps.experiments.training._log", side_effect=EOFError),
            contextlib.suppress(EOFError),
        ):
            train_phenotyping(toy_cohort(), STORED / "interrupted", **SMALL)
