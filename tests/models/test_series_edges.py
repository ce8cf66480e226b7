"""The clinical model's gradients, and its scores of input that is not finite."""

import keras
import numpy as np
import pytest

from keras_caps.experiments.clinical.data.windows import checked_series, last_windows
from keras_caps.models import SeriesEncoding, phenotyping_network
from keras_caps.models.last_steps import LastSteps
from keras_caps.models.phenotyping import MODELS

SMALL = {"steps": 6, "filters": 4, "features": 8, "primary_capsules": 3}


@pytest.fixture(scope="module")
def series():
    """Stays measured once, never, always alike, and one that is all padding."""
    series = np.random.default_rng(0).normal(size=(8, 6, 3)).astype("float32")
    series[..., 1] = 1
    series[0, 1:, 1] = series[1, :, 1] = series[3] = 0
    series[2, :, 0] = 0.5
    return series


def network(series, name):
    encoding = SeriesEncoding(3, measured=[(0, 1)])
    encoding.adapt(series)
    return phenotyping_network(encoding, ["a", "b"], model=name, **SMALL)


def input_gradient(model, series):
    if keras.backend.backend() != "tensorflow":
        pytest.skip("takes TensorFlow's gradients")
    import tensorflow as tf

    series = tf.constant(series)
    with tf.GradientTape() as tape:
        tape.watch(series)
        scores = model(series)
    return np.array(tf.convert_to_tensor(tape.gradient(scores, series)))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sampled("spectral", "gru", "conv")
def test_input_gradients_are_finite(series, name):
    gradient = input_gradient(network(series, name), series)
    assert np.isfinite(gradient).all()
    assert gradient[0].any()


def test_input_gradients_match_finite_differences(series):
    keras.utils.set_random_seed(0)
    model, stays = network(series, "logistic"), series[[0, 4, 5]] * [0.93, 1, 0.93]
    stays = stays.astype("float32")
    direction = np.random.default_rng(1).normal(size=stays.shape) * [1, 0, 1]
    up, down = (np.array(model(stays + h * direction)).sum(1) for h in (3e-4, -3e-4))
    slope = (input_gradient(model, stays) * direction).sum(axis=(1, 2))
    np.testing.assert_allclose(slope, (up - down) / 6e-4, rtol=0.03, atol=2e-3)


@pytest.mark.parametrize("name", ["spectral", "conv", "gru", "logistic"])
@pytest.mark.sampled("spectral", "logistic")
def test_input_that_is_not_finite_gives_no_score(series, name):
    model, broken = network(series, name), np.repeat(series[4:5], 10, axis=0)
    for stay, value in enumerate([np.nan, np.inf, -np.inf] * 3):
        broken[stay, 2, stay // 3] = value
    for scores in (model(broken), model.predict_on_batch(broken)):
        scores = keras.ops.convert_to_numpy(scores)
        assert np.isnan(scores[:9]).all()
        assert np.isfinite(scores[9]).all()


def test_adapting_to_gaps_is_refused(series):
    with pytest.raises(ValueError, match="finite"):
        SeriesEncoding(3).adapt(series * np.nan)


def test_a_variable_measured_only_before_the_window_enters_its_first_row():
    stay = [[5, 1, 1, 1, 9], [0, 1, 0, 0, 8], [3, 0, 2, 0, 7], [3, 0, 4, 1, 6]]
    series = np.array([[*stay, [0] * 5], [[0] * 5, *stay]], "float32")
    expected, pairs = [[[0, 1, 2, 0, 7], [3, 0, 4, 1, 6]]] * 2, [(0, 1), (2, 3)]
    found = LastSteps(2, carried=pairs)(series)
    np.testing.assert_equal(keras.ops.convert_to_numpy(found), expected)
    hoisted = last_windows(checked_series(series, "stay"), 2, pairs)
    np.testing.assert_equal(hoisted, expected)
