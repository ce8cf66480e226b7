"""KerasTuner's own options, on a hypermodel."""

import keras
import keras_tuner
import numpy as np
import pytest

import keras_caps as kc
from keras_caps import experiments, tuning
from tests.images import bar_splits
from tests.tuning.test_hypermodels import TASKS

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
QUICK = {"iterations": 1, "transform": "linear", "batch_size": 16, "capsule_types": 2}


class Watcher(keras.callbacks.Callback):
    """Notes each training's logs, and adds a score of its own to them."""

    def __init__(self):
        self.trainings = []

    def __deepcopy__(self, _):
        return self

    def on_train_begin(self, logs=None):
        self.trainings.append({})

    def on_epoch_end(self, epoch, logs=None):
        logs["own"] = -logs["loss"]
        routing = self.model.get_layer("class_capsules")
        seen = {"dtype": routing.compute_dtype, "step": int(routing.step.numpy())}
        self.trainings[-1][epoch] = logs | seen


def annealed(**fixed):
    fixed = {"routing": "agglomerative", "temperature_start": 9.0} | QUICK | fixed
    return tuning.ImageHyperModel(bar_splits(), **fixed)


@pytest.mark.usefixtures("untraced")
@pytest.mark.integration
def test_executions_differ_and_callbacks_and_an_own_objective_work(tmp_path):
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        hypermodel, watcher = annealed(epochs=5), Watcher()
        objectives = [keras_tuner.Objective("own", "max"), "val_loss"]
        tuner = keras_tuner.RandomSearch(
            hypermodel, objectives, 1, executions_per_trial=2, directory=tmp_path
        )
        stop = keras.callbacks.EarlyStopping("val_loss", min_delta=9, patience=1)
        tuner.search(callbacks=[watcher, stop], verbose=0)
    finally:
        keras.config.set_dtype_policy("float32")
    first, second = watcher.trainings
    assert list(first) == list(second) == [0, 1]
    assert first[0]["loss"] != second[0]["loss"]
    assert first[0]["dtype"] == second[0]["dtype"] == "bfloat16"
    kept = [max(t.values(), key=lambda x: x["val_accuracy"]) for t in (first, second)]
    expected = np.mean([logs["val_loss"] - logs["own"] for logs in kept])
    assert tuner.oracle.get_best_trials()[0].score == pytest.approx(expected)


@pytest.mark.usefixtures("untraced")
@pytest.mark.integration
def test_a_promoted_trial_goes_on_from_its_earlier_epochs(tmp_path):
    hypermodel, watcher = annealed(epochs=2), Watcher()
    tuner = keras_tuner.Hyperband(
        hypermodel, hypermodel.objective, 2, factor=2, seed=1, directory=tmp_path
    )
    tuner.oracle.max_trials = 3
    tuner.search(callbacks=[watcher], verbose=0)
    assert [list(training) for training in watcher.trainings] == [[0], [0], [1]]
    assert watcher.trainings[2][1]["step"] == 6


@pytest.mark.slow
def test_hyperband_trains_each_round_on_from_the_last(tmp_path):
    hypermodel, watcher = annealed(epochs=3), Watcher()
    tuner = keras_tuner.Hyperband(
        hypermodel, hypermodel.objective, max_epochs=3, seed=1, directory=tmp_path
    )
    tuner.search(callbacks=[watcher], verbose=0)
    epochs = [list(training) for training in watcher.trainings]
    assert epochs == [[0], [0], [0], [1, 2], [0, 1, 2], [0, 1, 2]]
    assert [logs["step"] for logs in watcher.trainings[3].values()] == [6, 9]

    # A short trial and a promoted one are each what their settings train.
    for number in 0, 3:
        trial = list(tuner.oracle.trials.values())[number]
        settings = hypermodel.settings(trial.hyperparameters)
        out = tmp_path / f"again{number}"
        metrics = experiments.train_image_classifier(bar_splits(), out, **settings)
        assert metrics["validation_accuracy"] == trial.score
        assert len(metrics["history"]) == epochs[number][-1] + 1
        for epoch, logs in watcher.trainings[number].items():
            assert metrics["history"][epoch]["val_loss"] == logs["val_loss"]


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_a_grid_starts_at_the_defaults_and_retries_a_trial(task, tmp_path):
    class FailsOnce(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            attempts.append(1)
            if len(attempts) == 1:
                raise RuntimeError

    hypermodel, attempts = TASKS[task](), []
    tuner = keras_tuner.GridSearch(
        hypermodel, "val_loss", 2, max_retries_per_trial=1, directory=tmp_path
    )
    board = keras.callbacks.TensorBoard(tmp_path / "logs")
    tuner.search(callbacks=[FailsOnce(), board], verbose=0)
    first, second = tuner.oracle.trials.values()
    assert (first.status, second.status, len(attempts)) == ("COMPLETED", "COMPLETED", 3)
    defaults = hypermodel.settings(keras_tuner.HyperParameters())
    assert hypermodel.settings(first.hyperparameters) == defaults
    assert len(list(tmp_path.glob("logs/*/execution0/validation/*"))) == 2


@pytest.mark.parametrize("option", [{"optimizer": "sgd"}, {"loss": "mse"}])
@pytest.mark.sampled("option1")
def test_a_tuners_way_to_compile_is_refused_by_name(option, tmp_path):
    tuner = keras_tuner.RandomSearch(
        annealed(), "loss", 1, directory=tmp_path, **option
    )
    with pytest.raises(ValueError, match=f"`{[*option][0]}` cannot be used"):
        tuner.search(verbose=0)


@pytest.mark.parametrize("routing", kc.layers.ROUTINGS)
def test_an_argument_reaches_the_routings_that_have_it(routing):
    hp = keras_tuner.HyperParameters()
    hp.Fixed("routing", routing)
    layer = tuning.searchable_routing(hp, 3, 4, iterations=7, eta=2.0, name="mine")
    assert type(layer) is kc.layers.ROUTINGS[routing]
    config = layer.get_config()
    assert (config.get("iterations", 7), config.get("eta", 2)) == (7, 2)
    assert layer.name == "mine"
    assert not {"iterations", "eta_start"} & {found.name for found in hp.space}
    with pytest.raises(ValueError, match="iteration"):
        tuning.searchable_routing(hp, 3, 4, iteration=7)


def test_any_setting_can_be_a_hyperparameter_but_is_set_once():
    hp = keras_tuner.HyperParameters()
    hp.Choice("shift", [2, 1])
    assert annealed().settings(hp)["shift"] == 2
    with pytest.raises(ValueError, match="shift for both"):
        annealed(shift=1).settings(hp)
    with pytest.raises(ValueError, match="A search needs capsules"):
        tuning.ImageHyperModel({}, network="plain")
