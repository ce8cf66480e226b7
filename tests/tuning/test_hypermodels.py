import keras
import keras_tuner
import numpy as np
import pytest

import keras_caps as kc
from keras_caps import tuning
from keras_caps.experiments import Cohort
from keras_caps.experiments.images import classification as images
from tests.images import bar_splits, shape_splits


def tiny_cohort():
    random = np.random.default_rng(0)

    def split(count):
        labels = np.float32(random.random((count, 2)) > 0.5)
        return random.normal(size=(count, 6, 2)) + labels[:, None], labels

    return Cohort(split(32), split(16), split(16))


TASKS = {
    "phenotyping": lambda: tuning.PhenotypingHyperModel(
        tiny_cohort(), steps=6, epochs=1
    ),
    "shapes": lambda: tuning.GroupingHyperModel(shape_splits(32), epochs=1),
    "images": lambda: tuning.ImageHyperModel(bar_splits(), epochs=1, batch_size=16),
}


def narrowed():
    hp = keras_tuner.HyperParameters()
    hp.Choice("routing", ["dynamic", "agglomerative"])
    hp.Fixed("iterations", 1)
    hp.Fixed("transform", "linear")
    return hp


def make_tuner(kind, hypermodel, folder, **options):
    return kind(
        hypermodel,
        objective=hypermodel.objective,
        hyperparameters=narrowed(),
        directory=folder,
        seed=1,
        **options,
    )


@pytest.mark.parametrize(
    "task, kind, options",
    [
        ("phenotyping", keras_tuner.RandomSearch, {"max_trials": 2}),
        (
            "shapes",
            keras_tuner.BayesianOptimization,
            {"max_trials": 3, "num_initial_points": 2},
        ),
        pytest.param(
            "images",
            keras_tuner.Hyperband,
            {"max_epochs": 2, "factor": 2},
            marks=pytest.mark.slow,
        ),
    ],
)
@pytest.mark.sampled("shapes-BayesianOptimization-options1")
@pytest.mark.usefixtures("untraced")
@pytest.mark.integration
def test_a_stock_tuner_searches_a_narrowed_space(task, kind, options, tmp_path):
    hypermodel = TASKS[task]()
    tuner = make_tuner(kind, hypermodel, tmp_path, **options)
    tuner.search(verbose=0)
    trials = list(tuner.oracle.trials.values())
    assert len(trials) >= 2
    for trial in trials:
        assert trial.status == "COMPLETED", trial.message
        settings = hypermodel.settings(trial.hyperparameters)
        routing = settings.get("routing") or settings["model"]
        assert settings["iterations"] == 1
        assert routing in ("dynamic", "agglomerative")
        assert ("temperature" in settings) == (routing == "agglomerative")
    if task == "images":
        assert any("tuner/trial_id" in trial.hyperparameters.values for trial in trials)
        score = images.accuracy(
            tuner.get_best_models()[0], *hypermodel.splits["validation"]
        )
        assert score == pytest.approx(max(trial.score for trial in trials))


def test_a_trial_that_diverges_is_failed():
    hypermodel, hp = TASKS["images"](), narrowed()
    hp.Fixed("learning_rate", 1e30)
    with pytest.raises(keras_tuner.errors.FailedTrialError, match="diverged"):
        hypermodel.fit(hp, hypermodel.build(hp), verbose=0)


def test_a_searchable_layer_in_a_users_own_build_function(tmp_path):
    def build(hp):
        layers = [
            tuning.searchable_routing(hp, 3, 4, prefix="low_"),
            tuning.searchable_routing(hp, 2, 4, routings=["em"], name="top"),
        ]
        return keras.Sequential([keras.Input((5, 4)), *layers, kc.CapsuleActivation()])

    tuner = keras_tuner.RandomSearch(build, "val_loss", directory=tmp_path)
    conditions = {
        hp.name: [value for condition in hp.conditions for value in condition.values]
        for hp in tuner.oracle.get_space().space
    }
    assert conditions["low_temperature"] == ["agglomerative"]
    assert conditions["low_eta_end"] == ["spectral"]
    assert conditions["iterations"] == ["em"]
    assert "temperature" not in conditions

    hp = keras_tuner.HyperParameters()
    hp.Fixed("low_routing", "agglomerative")
    hp.Fixed("low_temperature", 0.25)
    assert build(hp).layers[0].temperature == 0.25
