"""What began with version 0.1's defaults for PhysioNet 2012 goes on with them.

Run this file with that release on the path to write the stored study, if it is missing.
"""

import contextlib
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
    from keras_caps.experiments.runs.run_record import resumed_settings
    from keras_caps.settings import PHENOTYPING

    def settings(resumed):
        hypermodel = PhenotypingHyperModel(cohort(), preset="physionet2012")
        hypermodel.begin_search(resumed)
        # As the command would read the winner's settings.json.
        found = hypermodel.settings(keras_tuner.HyperParameters())
        found = PHENOTYPING.complete(found | {"preset": "physionet2012"})
        return [found[n] for n in ("weight_decay", "primary_weight", "steps", "seed")]

    assert settings(resumed_settings(STORED / "unfinished-random")) == [0.05, 10, 6, 0]
    assert settings({}) == [1, 3, cohort().steps, 0]


if __name__ == "__main__" and not STUDY.exists():
    cut = mock.patch("keras_caps.experiments.training._log", side_effect=EOFError)
    with cut, contextlib.suppress(EOFError):
        study_phenotyping(cohort(), STUDY, **DESIGN, **SIZES, **RELEASED)
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(STUDY, folder, dirs_exist_ok=True)
        study_phenotyping(cohort(), folder, **DESIGN, **SIZES, **RELEASED)
        np.save(RISKS, risks(Path(folder, "spectral-seed0")))
