from pathlib import Path

import keras
import numpy as np
import pytest
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression

from keras_caps.models import SeriesEncoding, phenotyping_network, recalibrated
from keras_caps.models.recalibration import Recalibration, as_risks, fit_lines

RELEASED = Path(__file__).parents[1] / "stored/runs/finished/model.keras"


def miscalibrated(stays, slopes=(0.6, 1.7), intercepts=(-1.0, 0.8)):
    generator = np.random.default_rng(0)
    logits = generator.normal(-1, 1.5, (stays, len(slopes)))
    labels = generator.random(logits.shape) < expit(logits * slopes + intercepts)
    return expit(logits), labels.astype(float)


def through(lines, scores):
    return expit(lines[0] * logit(scores.astype(float)) + lines[1])


def test_many_stays_give_the_logistic_regression_on_the_logit():
    scores, labels = miscalibrated(20_000)
    for line, p, y in zip(fit_lines(scores, labels).T, scores.T, labels.T, strict=True):
        solved = LogisticRegression(C=1e9, tol=1e-8).fit(logit(p)[:, None], y)
        np.testing.assert_allclose(line, [*solved.coef_[0], *solved.intercept_], 5e-3)


@pytest.mark.parametrize("unknown", [-1, np.nan])
def test_unknown_labels_count_for_nothing(unknown):
    scores, labels = miscalibrated(300)
    expected = fit_lines(scores[100:], labels[100:])[:, 0], fit_lines(scores, labels)
    labels[:100, 0], scores[0, 0] = unknown, np.nan
    found = fit_lines(scores, labels)
    np.testing.assert_allclose(found.T, [expected[0], expected[1][:, 1]])


def test_few_or_perverse_cases_give_a_finite_rising_line():
    scores = np.tile([[0.0], [0.2], [0.7], [1.0]], 5)
    labels = np.transpose([[0, 0, 1, 1], [1, 1, 0, 0], [0] * 4, [1] * 4, [-1] * 4])
    slopes, intercepts = fit_lines(scores, labels)
    assert 1 < slopes[0] < 3 and 0 < slopes[1] < 1 and np.isfinite(intercepts).all()
    assert [*slopes[2:], *intercepts[2:]] == [1, 1, 1, 0, 0, 0]


def test_a_given_frequency_is_the_mean_risk():
    scores, labels = miscalibrated(2000)
    means = through(fit_lines(scores, labels, [0.01, np.nan]), scores).mean(axis=0)
    np.testing.assert_allclose(means, [0.01, labels[:, 1].mean()], rtol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[0.5]], [[1, 0]]), "must both be"),
        (([[0.5]], [[2]]), "`labels` must be 1, 0"),
        (([[np.nan]], [[1]]), "from 0 to 1"),
        (([[0.5]], [[1]], [1.0]), "`frequencies` must be"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        fit_lines(*arguments)


def test_the_layer_is_finite_at_the_ends_and_keeps_nan():
    found = keras.ops.convert_to_numpy(Recalibration()(np.array([[0, 0.3, 1, np.nan]])))
    np.testing.assert_allclose(found, [[0, 0.3, 1, np.nan]], atol=1e-6)


def test_a_released_model_is_recalibrated_twice_and_saved(tmp_path):
    model = keras.saving.load_model(RELEASED)
    series = np.random.default_rng(0).random((5, 7, model.input_shape[-1]), "float32")
    expected = raw = model.predict_on_batch(series)
    scores, labels = miscalibrated(500, (0.6, 1.7, 1), (-1, 0.8, 0))
    once = recalibrated(model, scores, labels)
    twice = recalibrated(once, scores**2, labels)
    twice.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")

    for copy, seen in (once, scores), (loaded, scores**2):
        expected = through(fit_lines(seen, labels), expected)
        np.testing.assert_allclose(copy.predict_on_batch(series), expected, atol=1e-5)
        np.testing.assert_allclose(as_risks(copy, raw), expected, atol=1e-5)
    assert len(loaded.layers) == len(model.layers) + 1
    assert loaded.name == model.name
    for name in "window", "names":
        assert loaded.get_layer(name).get_config() == model.get_layer(name).get_config()
    assert not {*map(id, once.weights)} & {*map(id, model.weights)}
    with pytest.raises(ValueError, match="3 labels"):
        recalibrated(model, scores[:, :2], labels[:, :2])


def test_a_stay_that_is_not_finite_still_scores_nan():
    model = phenotyping_network(SeriesEncoding(2), ["a", "b"], model="conv", steps=2)
    series = np.array([[[1, 2]], [[1, np.inf]]], "float32")
    risks = recalibrated(model, *miscalibrated(50))(series)
    assert np.isnan(keras.ops.convert_to_numpy(risks)).sum(axis=1).tolist() == [0, 2]
