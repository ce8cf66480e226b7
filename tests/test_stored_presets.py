"""What began with version 0.1's defaults for PhysioNet 2012 goes on with them.

Run this file with that release on the path to write the stored study, if it is missing.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import keras_tuner
import numpy as np
import pytest

from keras_caps.experiments import predict_labels, study_phenotyping, train_phenotyping
from keras_caps.tuning import PhenotypingHyperModel
from tests.toy_stays import SMALL, toy_cohort

STORED = Path(__file__).parent / "stored" / "runs"
STUDY, RISKS = STORED / "interrupted-study", STORED / "interrupted-study.npy"
RELEASED = {"learning_rate": 0.001, "input_dropout": 0.4, "dropout": 0.4}
RELEASED |= {"capsule_dropout": 0.2, "eta_start": 10.0, "eta_end": 20.0}
SIZES = {name: value for name, value in SMALL.items() if name not in RELEASED}
PRESET = SIZES | {"preset": "physionet2012"}
DESIGN = {"models": ["spectral"], "seeds": 1, "sweep_rates": [], "resamples": 5}


def cohort():
    return toy_cohort(primary_label="fever")


def risks(run):
    return predict_labels(run, cohort().test.series[:4]).to_numpy()


def test_a_run_ends_as_in_the_release_though_it_is_stopped_again(tmp_path):
    run = shutil.copytree(STUDY / "spectral-seed0", tmp_path / "run")
    fit = "keras_caps.experiments.clinical.phenotyping.fit_network"
    with mock.patch(fit, side_effect=EOFError), pytest.raises(EOFError):
        train_phenotyping(cohort(), run, **PRESET)
    train_phenotyping(cohort(), run, **PRESET)
    np.testing.assert_allclose(risks(run), np.load(RISKS), atol=1e-3)


@pytest.mark.slow
def test_a_study_ends_as_in_the_release(tmp_path):
    out = shutil.copytree(STUDY, tmp_path / "study")
    page = study_phenotyping(cohort(), out, **DESIGN, **PRESET).read_text("utf-8")
    np.testing.assert_allclose(risks(out / "spectral-seed0"), np.load(RISKS), atol=1e-3)
    assert "is recalibrated" not in page


def test_a_search_keeps_the_settings_that_it_did_not_search():
    from keras_caps.settings import PHENOTYPING

    trial = STORED / "unfinished-random/tuner/trial_0/trial.json"
    stored = json.loads(trial.read_text())["hyperparameters"]
    hypermodel = PhenotypingHyperModel(cohort(), preset="physionet2012")
    names = "weight_decay", "average_epochs", "primary_weight", "epochs"

    def settings(hp):
        return [PHENOTYPING.complete(hypermodel.settings(hp))[name] for name in names]

    assert settings(keras_tuner.HyperParameters.from_config(stored)) == [
        0.05,
        1,
        10,
        10,
    ]
    assert settings(keras_tuner.HyperParameters()) == [1, 2, 3, 10]


def test_a_script_may_still_give_any_model_the_earlier_defaults():
    from keras_caps.settings import PHENOTYPING

    given = {"preset": "physionet2012", "model": "conv"}
    assert not PHENOTYPING.unused(given | RELEASED)
    assert PHENOTYPING.unused(given | {"eta_end": 7}) == ["eta_end"]


if __name__ == "__main__" and not STUDY.exists():
    cut = mock.patch("keras_caps.experiments.training._log", side_effect=EOFError)
    with cut, contextlib.suppress(EOFError):
        study_phenotyping(cohort(), STUDY, **DESIGN, **SIZES, **RELEASED)
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(STUDY, folder, dirs_exist_ok=True)
        study_phenotyping(cohort(), folder, **DESIGN, **SIZES, **RELEASED)
        np.save(RISKS, risks(Path(folder, "spectral-seed0")))
