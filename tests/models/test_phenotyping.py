import keras
import numpy as np
import pytest
from scipy import stats

import keras_caps
from keras_caps.experiments.clinical.data.windows import checked_series, last_windows
from keras_caps.models import SeriesEncoding, phenotyping_network
from keras_caps.models.last_steps import LastSteps
from keras_caps.models.phenotyping import MODELS

SMALL = {"steps": 6, "filters": 4, "features": 8, "primary_capsules": 3}


def numpy(tensor):
    return keras.ops.convert_to_numpy(tensor)


def random_series(stays, steps):
    series = np.random.default_rng(0).lognormal(size=(stays, steps, 3))
    series[..., 1] = series[..., 1] > 1
    return series.astype("float32")


@pytest.fixture(scope="module")
def encoding():
    encoding = SeriesEncoding(3, measured=[(0, 1)])
    encoding.adapt(random_series(60, 6))
    return encoding


def test_last_steps_ignores_padding_and_matches_the_hoisted_crop():
    series = np.array([[0, 1, 0, 2, 0, 0], [1, 2, 3, 4, 5, 6], [0] * 6], "float32")
    expected = [[0, 1, 0, 2], [3, 4, 5, 6], [0] * 4]
    series = series[..., None]
    np.testing.assert_equal(numpy(LastSteps(4)(series))[..., 0], expected)
    hoisted = last_windows(checked_series(series, "stay"), 4)
    np.testing.assert_equal(hoisted[..., 0], expected)


def test_encoding_gives_normal_scores_of_the_observed_values():
    series = random_series(400, 8)
    observed = series[..., 1] > 0
    series[~observed, 0] = 1e9
    encoding = SeriesEncoding(3, measured=[(0, 1)])
    encoding.adapt(series)
    encoded = numpy(encoding(series)[0])
    values = series[observed, 0]
    exact = stats.norm.ppf((stats.rankdata(values) - 0.5) / len(values))
    assert np.abs(encoded[observed, 0] - exact).mean() < 0.03
    assert np.abs(encoded[..., 0]).max() < 3.001
    np.testing.assert_equal(encoded[..., 1], series[..., 1])


def test_encoding_tells_the_time_since_an_observation(encoding):
    window = np.zeros((1, 6, 3), "float32")
    window[0, 1:, 2] = window[0, 2, 1] = 1
    window[0, 2:, 0] = 5
    encoded = numpy(encoding(window)[0])[0]
    np.testing.assert_allclose(encoded[:, 3], [0, 0, *np.exp(-np.arange(4) / 12)], 1e-6)
    np.testing.assert_equal(encoded[:, 4], [0, 1, 1, 1, 1, 1])
    assert not encoded[0].any()
    assert encoded[1, 0] == 0, "not observed yet, so the median and not the lowest"


def test_encoding_needs_no_masks_and_takes_constant_channels():
    series = np.full((4, 5, 2), [7, 0], "float32")
    encoding = SeriesEncoding(2)
    encoding.adapt(series)
    for part, shape in zip(
        encoding(series), encoding.compute_output_shape(series.shape), strict=True
    ):
        assert numpy(part).shape == shape
        assert np.isfinite(numpy(part)).all()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sampled("spectral", "gru", "logistic")
def test_stay_scores_the_same_alone_padded_and_reloaded(encoding, name, tmp_path):
    model = phenotyping_network(encoding, ["a", "b"], model=name, **SMALL)
    assert (model.input_shape, model.output_shape) == ((None, None, 3), (None, 2))
    short, long = random_series(2, 9)
    batch = np.zeros((3, 12, 3), "float32")
    batch[0, :4] = batch[1, 8:] = short[:4]
    batch[2, 1:10] = long
    alone = [numpy(model(stay[None]))[0] for stay in (short[:4], long[-6:])]
    assert not np.allclose(*alone)
    model.save(tmp_path / "model.keras")
    reloaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(numpy(reloaded(batch)), [alone[0], *alone], atol=1e-5)


def test_defaults_are_the_papers_network(encoding):
    model = phenotyping_network(encoding, list("abcde"))
    core = model.get_layer("core")
    convolutions = [x for x in core.layers if isinstance(x, keras.layers.Conv1D)]
    assert [layer.dilation_rate for layer in convolutions] == [(1,), (2,), (4,)]
    assert core.input[0].shape[1] == 50
    assert core.get_layer("features").output.shape == (None, 120)
    assert isinstance(core.get_layer("label_capsules"), keras_caps.SpectralCapsule)
    assert core.get_layer("label_capsules").output[0].shape == (None, 5, 15)


def test_without_the_skip_the_scores_are_the_capsules_activations(encoding):
    options = {"skip": False, "hidden_capsules": 4, "capsule_dropout": 0.2} | SMALL
    core = phenotyping_network(encoding, ["a", "b"], **options).get_layer("core")
    activation = core.get_layer("label_capsules").output[1]
    both = keras.Model(core.input, [core.output, activation])
    scores, expected = both(list(encoding(random_series(3, 6))))
    np.testing.assert_allclose(numpy(scores), numpy(expected), atol=1e-5)


def test_bad_arguments_are_named(encoding):
    with pytest.raises(ValueError, match="model='lstm'"):
        phenotyping_network(encoding, ["a"], model="lstm")
    with pytest.raises(ValueError, match="from 0 to 2"):
        SeriesEncoding(3, measured=[(0, 3)])


@pytest.mark.parametrize(
    "options, unread", [({"summaries": False}, 1), ({"model": "logistic"}, 0)]
)
def test_an_input_that_is_left_out_has_no_effect(options, unread, tmp_path):
    model = phenotyping_network(SeriesEncoding(3), ["a", "b"], **options)
    model.save(tmp_path / "model.keras")
    core = keras.saving.load_model(tmp_path / "model.keras").get_layer("core")
    random = np.random.default_rng(0)
    inputs = [random.normal(size=(2, *x.shape[1:])) for x in core.inputs]
    core.compile("sgd", "binary_crossentropy")
    assert np.isfinite(core.train_on_batch(inputs, np.ones((2, 2))))
    expected = core.predict_on_batch(inputs)
    inputs[unread] += 1
    np.testing.assert_array_equal(core.predict_on_batch(inputs), expected)
    inputs[1 - unread] += 1
    assert not np.allclose(core.predict_on_batch(inputs), expected)
