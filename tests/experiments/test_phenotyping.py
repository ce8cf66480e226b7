import json

import keras
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from keras_caps.experiments import (
    InputError,
    predict_labels,
    predict_poses,
    train_phenotyping,
)
from keras_caps.experiments.clinical.encoded_cohort import EncodedCohort
from keras_caps.experiments.clinical.phenotyping_fit import compile_core
from keras_caps.experiments.clinical.phenotyping_settings import complete
from keras_caps.experiments.clinical.report.scores import cross_entropy
from keras_caps.experiments.runs import training
from tests import oracles
from tests.toy_stays import ODD_LABEL, SMALL, toy_cohort, toy_tables

SETTINGS = SMALL | {"epochs": 4}


@pytest.fixture(scope="module")
def cohort():
    return toy_cohort(primary_label="fever")


@pytest.fixture(scope="module")
def result(cohort, tmp_path_factory):
    return train_phenotyping(cohort, tmp_path_factory.mktemp("run"), **SETTINGS)


def test_learns_and_the_saved_model_gives_the_reported_scores(cohort, result):
    metrics = json.loads((result.folder / "metrics.json").read_text())
    assert metrics == result.metrics
    scores = predict_labels(result.folder, cohort.test.series)
    assert list(scores) == ["fever", ODD_LABEL, "never"]
    micro = roc_auc_score(cohort.test.labels.ravel(), scores.to_numpy().ravel())
    assert metrics["test"]["micro"]["auroc"] == pytest.approx(micro)
    assert metrics["test"]["labels"]["fever"]["auroc"] > 0.9
    assert metrics["label_frequency_baseline"]["macro"]["auroc"] == 0.5


def test_the_spread_loss_learns_and_picks_its_epoch_at_the_last_margin(
    cohort, tmp_path
):
    result = train_phenotyping(
        cohort, tmp_path, loss="spread", hand_over="network", **SETTINGS
    )
    assert result.metrics["test"]["labels"]["fever"]["auroc"] > 0.9
    # The core's scores, which are not recalibrated.
    scores = EncodedCohort(cohort, 6).predict(result.model, "validation")
    pairs = zip(cohort.validation.labels, scores, strict=True)
    loss = np.mean([oracles.spread_loss(*x, 0.9, multi_label=True) for x in pairs])
    best = min(row["val_loss"] for row in result.metrics["history"])
    assert best == pytest.approx(loss, rel=1e-4)


def test_label_without_a_positive_is_undefined_and_left_out(result):
    test = result.metrics["test"]
    *defined, never = (row["auroc"] for row in test["labels"].values())
    assert never is None
    assert test["macro"]["auroc"] == pytest.approx(np.mean(defined))
    assert "undefined" in next(x for x in str(result).split("\n") if "never" in x)
    assert "simulated" in str(result)
    assert result.metrics["data"]["simulated"]


@pytest.mark.integration
def test_killed_run_resumes_to_the_same_model(cohort, result, tmp_path, monkeypatch):
    def kill(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(training, "_log", kill)
        train_phenotyping(cohort, tmp_path, **SETTINGS)
    with pytest.raises(InputError, match="other settings: data was"):
        train_phenotyping(toy_cohort(seed=1), tmp_path, **SETTINGS)
    resumed = train_phenotyping(cohort, tmp_path, **SETTINGS)
    np.testing.assert_equal(resumed.model.get_weights(), result.model.get_weights())
    capsules = resumed.model.get_layer("core").get_layer("label_capsules")
    assert int(capsules.step.numpy()) == 7 * resumed.metrics["best_epoch"]


def test_poses_are_unit_vectors_for_each_stay_of_a_table(result):
    events = toy_tables(5)[0]
    poses = predict_poses(result.folder / "model.keras", events)
    assert poses.shape == (5, 3, 3)
    np.testing.assert_allclose(np.linalg.norm(poses, axis=-1), 1, atol=1e-4)
    with pytest.raises(InputError, match="none of those the model knows"):
        predict_labels(result.model, events.replace("temp", "Temp"))


def test_logistic_regression_learns_and_has_no_poses(cohort, tmp_path):
    result = train_phenotyping(cohort, tmp_path, model="logistic", steps=6)
    assert result.metrics["test"]["macro"]["auroc"] > 0.95
    with pytest.raises(InputError, match="no capsules"):
        predict_poses(result.model, cohort.test.series)


def test_loss_weighs_the_primary_label_and_skips_unknown_ones(cohort):
    settings = complete(SMALL | {"model": "conv", "primary_weight": 4})
    model = EncodedCohort(cohort, 6).network(settings)
    loss = compile_core(model, cohort, settings).loss
    labels = np.array([[1, 0, -1]], "float32")
    scores = np.array([[0.2, 0.3, 0.9]], "float32")
    costs = -np.log([0.2, 0.7, 1])
    np.testing.assert_allclose(cross_entropy(labels, scores)[0], costs, rtol=1e-6)
    found = keras.ops.convert_to_numpy(loss(labels, scores))
    np.testing.assert_allclose(found, np.average(costs, weights=[4, 1, 1]), rtol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epoch": 3}, "no setting 'epoch'"),
        ({"epochs": 2.5}, "`epochs` must be a whole number above 0"),
        ({"dropout": 1}, "from 0 to below 1"),
        ({"weight_decay": float("nan")}, "`weight_decay` must be"),
        ({"model": "lstm"}, "`model` must be one of"),
        ({"model": "logistic", "loss": "spread"}, "no spread loss"),
        ({"transform": "matrix", "steps": 6}, "cannot be built"),
    ],
)
def test_bad_settings_are_named(cohort, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        train_phenotyping(cohort, tmp_path, **settings)


def test_files_that_are_not_our_models_are_named(result, tmp_path):
    path = tmp_path / "model.keras"
    with pytest.raises(InputError, match="does not exist"):
        predict_labels(tmp_path, [])
    path.write_bytes((result.folder / "model.keras").read_bytes()[:5000])
    with pytest.raises(InputError, match="not a whole .keras file"):
        predict_labels(path, [])
    keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]).save(path)
    with pytest.raises(InputError, match="not a keras-caps phenotyping model"):
        predict_labels(path, [])
