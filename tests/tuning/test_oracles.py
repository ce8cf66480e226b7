"""The command's oracles, with made-up scores in place of training."""

import json
import shutil

import keras_tuner
import pytest

from keras_caps import tuning
from keras_caps.experiments import InputError
from keras_caps.settings import IMAGES, PHENOTYPING, SHAPES
from keras_caps.tuning.leaderboard import read_trials
from keras_caps.tuning.worker import Job
from tests.test_stored_tasks import STORED
from tests.tuning.test_hypermodels import tiny_cohort

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def opened(folder, tuner, trials, epochs=9, hypermodel=None):
    hypermodel = hypermodel or tuning.ImageHyperModel({})
    oracle = Job(hypermodel, tuner, trials, epochs, 0, folder).make_oracle()
    oracle._set_project_dir(folder.parent, folder.name)
    oracle.verbose, space = 0, keras_tuner.HyperParameters()
    hypermodel.declare_hyperparameters(space)
    oracle.open(space)
    return oracle


def play(oracle, fails=(), most=99):
    """Each trial's values. A later trial scores higher."""
    played = []
    while len(played) < most:
        trial = oracle.create_trial("tuner0")
        if trial.status == "STOPPED":
            break
        if trial.status == "RUNNING":
            number = int(trial.trial_id)
            oracle.update_trial(trial.trial_id, {oracle.objective.name: number})
            trial.status = "FAILED" if number in fails else "COMPLETED"
            oracle.end_trial(trial)
            played.append(trial.hyperparameters.values)
    return played


def epochs_of(played):
    return [values["tuner/epochs"] for values in played]


@pytest.mark.parametrize(
    "trials, epochs, expected",
    [
        (4, 9, [9, 3, 3, 9]),
        (4, 2, [2, 1, 1, 2]),
        (10, 9, [9, *[1] * 6, 3, 3, 9]),
        (16, 9, [9, *[1] * 9, 3, 3, 3, 9, 9, 9]),
        (99, 9, [9, *[1] * 9, 3, 3, 3, 9, *[3] * 5, 9, 9, 9, 9, 9]),  # all stock sizes
    ],
)
def test_hyperband_halves_within_the_limit(trials, epochs, expected, tmp_path):
    oracle = opened(tmp_path, "hyperband", trials, epochs)
    oracle.check_it_halves()
    assert epochs_of(play(oracle)) == expected


@pytest.mark.parametrize(
    "trials, epochs, message", [(3, 9, "--max-trials 3 is too low"), (9, 1, "--epochs")]
)
def test_a_hyperband_that_cannot_halve_is_refused(trials, epochs, message, tmp_path):
    with pytest.raises(InputError, match=message):
        opened(tmp_path, "hyperband", trials, epochs).check_it_halves()


def test_the_winner_has_the_best_score_of_the_trials_that_completed(tmp_path):
    oracle = opened(tmp_path, "random", 4)
    play(oracle, fails=[3])
    assert list(read_trials(tmp_path).trial) == ["2", "1", "0", "3"]
    assert oracle.get_best_trials()[0].trial_id == "2"


def test_hyperband_promotes_the_best_though_a_trial_failed(tmp_path):
    played = play(opened(tmp_path, "hyperband", 10), fails=[6])
    promoted = [values.get("tuner/trial_id") for values in played[7:]]
    assert promoted == ["05", "04", "08"]


@pytest.mark.parametrize("tuner", ["random", "hyperband", "bayesian"])
@pytest.mark.parametrize(
    "task, fixed",
    [
        (PHENOTYPING, {}),
        (PHENOTYPING, {"preset": "physionet2012"}),
        (IMAGES, {}),
        (IMAGES, {"network": "matrix"}),
        (IMAGES, {"routing": "agglomerative", "network": "capsnet"}),
        (SHAPES, {}),
    ],
)
def test_the_first_trial_is_the_tasks_defaults(task, fixed, tuner, tmp_path):
    fixed = fixed | {"epochs": 9}
    if task is PHENOTYPING:
        hypermodel = tuning.PhenotypingHyperModel(tiny_cohort(), **fixed)
    else:
        kind = tuning.ImageHyperModel if task is IMAGES else tuning.GroupingHyperModel
        hypermodel = kind({}, **fixed)
    hp = opened(tmp_path, tuner, 5, 9, hypermodel).create_trial("a").hyperparameters
    assert task.in_effect(hypermodel.settings(hp)) == task.in_effect(fixed)
    for found in hp.space:
        if hasattr(found, "min_value"):
            assert found.min_value <= found.default <= found.max_value


def test_the_image_search_holds_the_temperature_of_images():
    hp = keras_tuner.HyperParameters()
    tuning.ImageHyperModel({}).declare_hyperparameters(hp)
    (temperature,) = (found for found in hp.space if found.name == "temperature")
    assert temperature.min_value < temperature.default == 3 < temperature.max_value


@pytest.mark.parametrize("tuner", ["random", "hyperband"])
@pytest.mark.parametrize("cut", [None, "oracle.json", "trial_07/trial.json"])
def test_finished_trials_outlive_a_file_that_was_cut_short(tuner, cut, tmp_path):
    first = play(opened(tmp_path, tuner, 10), most=8)
    if cut:
        (tmp_path / cut).write_bytes((tmp_path / cut).read_bytes()[:50])
    oracle = opened(tmp_path, tuner, 10)
    rest = play(oracle)
    assert len(rest) == (3 if cut and "trial" in cut else 2)
    kept = [oracle.trials[f"0{n}"].hyperparameters.values for n in range(7)]
    assert kept == first[:7]
    if tuner == "hyperband":
        assert epochs_of(rest)[-2:] == [3, 9]


def test_a_stored_hyperband_keeps_its_brackets_and_its_space(tmp_path):
    folder = tmp_path / "tuner"
    shutil.copytree(STORED / "unfinished-hyperband" / "tuner", folder)
    hypermodel = tuning.PhenotypingHyperModel(tiny_cohort())
    expected = json.loads((STORED / "unfinished-hyperband.json").read_text())
    oracle = opened(folder, "hyperband", 4, 3, hypermodel)
    assert play(oracle) == expected["draws"][3:]
    assert oracle.get_space().get_config()["space"] == expected["space"]
