"""Squashed vectors, couplings, masks and channels first, as a layer's input."""

from pathlib import Path

import keras
import numpy as np
import pytest

import keras_caps as kc
from tests.backends import BACKEND, arrays, assert_all_close
from tests.layers.cases import CASES

# JAX compiles each eager op for each shape.
pytestmark = [pytest.mark.slow] * (BACKEND == "jax")

SQUASHED = np.float32([[[0.1, 0], [0, 0.9]]])
TAKE_CAPSULES = [
    name
    for name, case in CASES.items()
    if len(case.shapes) == 2 and case.shapes[0][:-1] == case.shapes[1]
]
PRIMARY_CONVOLUTIONS = ["primary1d", "primary2d"]


@pytest.mark.parametrize(
    "cls, split",
    [
        (kc.CapsuleActivation, [0.1, 0.9]),
        (kc.SelectCapsule, [0, 0, 0, 0.9]),
    ],
)
def test_squashed_vectors_are_refused_until_they_are_split(cls, split):
    layer = cls()
    assert_all_close(layer(kc.CapsulesFromVectors()(SQUASHED)), np.float32([split]))
    for refuser, lone in (layer, SQUASHED), (cls(), keras.Input((2, 2))):
        with pytest.raises(ValueError, match="CapsulesFromVectors"):
            refuser(lone)


@pytest.mark.parametrize("name", TAKE_CAPSULES)
def test_couplings_are_passed_over(name):
    case = CASES[name]
    _, layer = case.model()
    pose, activation = case.inputs()
    triple = [pose, activation, np.full((*activation.shape, 7), np.nan, "float32")]
    inputs = [keras.Input(x.shape[1:]) for x in triple]
    case.make()(inputs)
    model = keras.Model(inputs, layer(inputs))
    assert_all_close(model(triple), case.expected(layer, triple[:2]), 3e-4)


def test_routings_with_couplings_follow_each_other_in_a_saved_model(tmp_path):
    routings = [kc.DynamicRouting(n, 4, return_couplings=True) for n in (5, 3)]
    model = keras.Sequential([keras.Input((12, 4)), *routings, kc.CapsulePose()])
    model.save(tmp_path / "model.keras")
    x = CASES["dynamic"].inputs()[0]
    expected = routings[1](routings[0](x)[:2])[0]
    assert_all_close(keras.saving.load_model(tmp_path / "model.keras")(x), expected)


@pytest.mark.parametrize("name", ["dropout", "em-given-votes"])
def test_the_masks_of_pose_and_activation_both_count(name):
    _, layer = CASES[name].model()
    inputs = CASES[name].inputs()
    first, second = np.random.default_rng(0).random((2, 3, 12)) > 0.3
    of_pose = first if name == "dropout" else np.stack([first] * 3, 1)
    assert_all_close(
        layer(inputs, mask=[of_pose, second]), layer(inputs, mask=first & second)
    )


def test_nested_inputs_are_explained_by_a_built_layer_too():
    case = CASES["select"]
    pose, activation = case.inputs()
    for inputs in [(pose, activation), activation], {"pose": pose}:
        for layer in case.make(), case.model()[1]:
            with pytest.raises(ValueError, match=r"expects capsules as `\(pose"):
                layer(inputs)


@pytest.fixture
def channels_first():
    keras.config.set_image_data_format("channels_first")
    yield
    keras.config.set_image_data_format("channels_last")


@pytest.mark.parametrize("name", PRIMARY_CONVOLUTIONS)
def test_channels_first_gives_the_same_capsules(name, channels_first, tmp_path):
    case = CASES[name]
    last, layer = case.model(data_format="channels_last")
    x = case.inputs()[0]
    moved, expected = np.moveaxis(x, -1, 1), case.expected(layer, [x])
    inputs = keras.Input(moved.shape[1:])
    first = keras.Model(inputs, case.make()(inputs))
    first.set_weights(last.get_weights())
    assert [y.shape for y in first.outputs] == [y.shape for y in last.outputs]
    for model, given in (first, moved), (last, x):
        model.save(tmp_path / "model.keras")
        for setting in "channels_first", "channels_last":
            keras.config.set_image_data_format(setting)
            loaded = keras.saving.load_model(tmp_path / "model.keras")
            assert_all_close(loaded.predict(given, verbose=0), expected, 3e-4)


@pytest.mark.parametrize("name", PRIMARY_CONVOLUTIONS)
def test_a_file_without_a_format_has_its_channels_last(name, channels_first):
    stored = Path(__file__).parents[1] / "stored" / "layers" / name
    model = keras.saving.load_model(stored.with_suffix(".keras"))
    with np.load(stored.with_suffix(".npz")) as values:
        expected = [values["output_0"], values["output_1"]]
        assert_all_close(model(values["input_0"]), expected, 3e-4)


def test_channels_first_refuses_a_mask(channels_first):
    embedded = keras.layers.Embedding(9, 4, mask_zero=True)(np.array([[7, 3, 0, 0]]))
    with pytest.raises(ValueError, match="data_format='channels_last'"):
        kc.PrimaryConvCapsule1D(2, 4)(embedded)


@pytest.mark.parametrize(
    "options, expected",
    [
        ({"dilation_rate": 2}, [1, 0, 1, 0, 0]),
        ({"strides": 2}, [1, 0, 1]),
        ({"strides": 2, "padding": "same"}, [1, 1, 1, 0]),
        ({"dilation_rate": 2, "padding": "causal"}, [1, 1, 1, 0, 1, 1, 0]),
    ],
)
def test_which_windows_a_mask_leaves(options, expected):
    layer = kc.PrimaryConvCapsule1D(1, 4, 2, **options)
    mask = np.array([[1, 1, 1, 0, 1, 1, 0]], bool)
    activation = arrays(layer(np.zeros((1, 7, 3)), mask=mask))[1]
    assert_all_close(activation[0, :, 0], 0.5 * np.float32(expected))


@pytest.mark.parametrize(
    "squash, lengths",
    [("rational", [25 / 26, 1e-10]), ("exponential", [1 - np.exp(-5), 1e-5])],
)
def test_vectors_are_squashed_exactly_even_when_short(squash, lengths):
    layer = kc.CapsulesFromVectors(squash=squash)
    _, found = arrays(layer(np.float32([[[3, 4], [0, 1e-5]]])))
    np.testing.assert_allclose(found[0], lengths, rtol=1e-4)
