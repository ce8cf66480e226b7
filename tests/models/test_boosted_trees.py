"""The layers that save trees and averages, against scikit-learn and NumPy."""

import keras
import numpy as np
import pytest
from scipy.special import expit, logit

from keras_caps.experiments.clinical import baselines
from keras_caps.models.recalibration import LogitAverage, fit_average

pytestmark = pytest.mark.usefixtures("few_trees")


def stays(count, seed, patients=None):
    """Three summaries as ramps, a label that is yes or no, and a rank."""
    generator = np.random.default_rng(seed)
    z = generator.normal(size=(count, 3)).astype("float32")
    ramps = np.maximum(np.concatenate([z, z - 1, -z, -z - 1], axis=1), 0)
    cases = generator.logistic(size=count) < 3 * z[:, 0] * np.sign(z[:, 1])
    targets = np.stack([cases, expit(z[:, 2])], axis=1)
    return z, baselines.Stays(
        ramps, targets, np.arange(count) if patients is None else patients
    )


def applied(layer, *inputs):
    return keras.ops.convert_to_numpy(layer(*inputs))


def test_the_layer_gives_what_scikit_learns_trees_give(monkeypatch, tmp_path):
    fitted = []

    def watched(kind):
        return lambda **options: fitted.append(kind(**options)) or fitted[-1]

    for name in "HistGradientBoostingClassifier", "HistGradientBoostingRegressor":
        monkeypatch.setattr(baselines, name, watched(getattr(baselines, name)))
    monkeypatch.setattr(baselines, "_LEAVES", (8,))
    layer = baselines.fit_trees(stays(600, 0)[1], stays(200, 1)[1])
    z, new = stays(300, 2)
    found = applied(layer, new.summaries)
    rounds = np.bincount(layer.get_weights()[-1].astype(int)) - 1
    risks = list(fitted[0].staged_predict_proba(np.round(32 * z)))[rounds[0] - 1]
    ranks = list(fitted[1].staged_predict(np.round(32 * z)))[rounds[1] - 1]
    np.testing.assert_allclose(found.T, [risks[:, 1], expit(ranks)], atol=1e-5)
    assert layer.depth > 2 and found.std(axis=0).min() > 0.1

    keras.Sequential([keras.Input((12,)), layer]).save(tmp_path / "trees.keras")
    loaded = keras.saving.load_model(tmp_path / "trees.keras")
    np.testing.assert_allclose(loaded.predict_on_batch(new.summaries), found, atol=1e-6)


@pytest.mark.parametrize("patients, is_set_apart", [(9, False), (30, True)])
def test_no_leaf_holds_fewer_than_ten_patients(patients, is_set_apart):
    def with_regulars(seed):
        """60 stays of a few patients are cases, and only they have a last summary."""
        who = np.where(np.arange(400) < 60, np.arange(400) % patients, np.arange(400))
        _, found = stays(400, seed, who)
        found.summaries[:] = 0
        found.summaries[:60, 2] = found.targets[:60, 0] = 1
        return found._replace(targets=found.targets[:, :1])

    train = with_regulars(0)
    risks = applied(baselines.fit_trees(train, with_regulars(1)), train.summaries)
    assert (risks[0] != risks[-1]) == is_set_apart


def test_an_average_is_of_recalibrated_logits_and_learns_which_model_is_better():
    generator = np.random.default_rng(0)
    logits = generator.normal(size=(2, 20_000, 1))
    labels = (generator.logistic(size=(20_000, 1)) < 2 * logits[0] - 1) * 1.0
    lines, scores = np.array([[[2], [-1]], [[1], [0]]]), expit(logits)
    unknown = fit_average(scores, lines, np.full_like(labels, -1))
    layer = LogitAverage()
    layer.build([(None, 1)] * 2)
    layer.set_weights(unknown)
    found = applied(layer, list(map(keras.ops.convert_to_tensor, scores)))
    expected = (2 * logits[0] - 1 + logits[1]) / 2
    np.testing.assert_allclose(logit(found), expected, atol=1e-3)
    kernel, _ = fit_average(scores, lines, labels)
    np.testing.assert_allclose(kernel[:, 0], [2, 0], atol=0.1)
