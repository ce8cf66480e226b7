"""Padding changes no answer, whichever layers it passes through."""

import keras
import numpy as np
import pytest

import keras_caps as kc
from tests.backends import BACKEND, arrays, assert_all_close
from tests.layers import cases

# JAX compiles each eager op for each shape.
pytestmark = [pytest.mark.slow] * (BACKEND == "jax")

TOKENS = np.int32([[7, 3, 9, 1, 4, 4, 2], [5, 6, 8, 2, 2, 1, 3]])


def assert_padding_is_ignored(finish, front=0, tmp_path=None):
    keras.utils.set_random_seed(0)
    tokens = keras.Input((None,), dtype="int32")
    words = keras.layers.Embedding(10, 4, mask_zero=True)(tokens)
    model = keras.Model(tokens, finish(words))
    for weight in model.trainable_weights:  # Zero biases would hide a leak.
        weight.assign(weight + keras.random.normal(weight.shape, stddev=0.05))
    padded, expected = np.pad(TOKENS, [(0, 0), (front, 9)]), model(TOKENS)
    assert_all_close(model(padded), expected)
    if tmp_path:
        model.save(tmp_path / "model.keras")
        restored = keras.saving.load_model(tmp_path / "model.keras")
        assert_all_close(restored.predict(padded, verbose=0), expected)


@pytest.mark.parametrize("name", cases.ROUTINGS)
@pytest.mark.parametrize("padding", ["valid", "same", "causal"])
@pytest.mark.sampled("valid-em", "same-dynamic", "causal-spectral", "same-self")
def test_convolutions_and_coordinates(name, padding):
    def finish(x):
        routing = cases.ROUTINGS[name]
        x = kc.PrimaryConvCapsule1D(2, 4, 2, padding=padding)(x)
        x = kc.ConvCapsule1D(routing(), 2, padding=padding)(kc.CapsuleDropout(0.1)(x))
        x = kc.CapsuleNormalization()(x)
        x = kc.ConvCapsule1D(routing(), 2, strides=2, padding=padding)(x)
        return kc.ClassCapsule(routing(), coordinate_addition=True)(x)

    assert_padding_is_ignored(finish, front=2)


def test_a_u_net_of_odd_length(tmp_path):
    def finish(x):
        fine = kc.PrimaryConvCapsule1D(3, 4)(x)
        coarse = kc.ConvCapsule1D(cases.em(), 3, strides=2, padding="same")(fine)
        back = kc.CropCapsules()([kc.UpsampleCapsules()(coarse), fine])
        x = kc.ConcatenateCapsules()([fine, kc.AddCapsules()([back, fine])])
        x = kc.ConvCapsule1D(cases.dynamic(), 3)(x)
        return kc.CapsuleActivation()(kc.ClassCapsule(cases.dynamic())(x))

    assert_padding_is_ignored(finish, tmp_path=tmp_path)


@pytest.mark.parametrize("cell", [keras.layers.GRU, keras.layers.LSTM])
@pytest.mark.sampled("GRU")
def test_a_recurrent_layer_before_a_head(cell):
    assert_padding_is_ignored(
        lambda x: kc.CapsuleHead(3)(cell(4, return_sequences=True)(x))
    )


def test_an_image_with_a_mask_that_is_passed_by_hand():
    layers = [
        kc.PrimaryConvCapsule2D(2, 4),
        kc.ConvCapsule2D(cases.em(), 2),
        kc.ClassCapsule(cases.dynamic(), coordinate_addition=True),
    ]
    image = np.float32(np.random.default_rng(0).normal(size=(2, 4, 3, 2)))
    padded = np.pad(image, [(0, 0), (1, 2), (0, 3), (0, 0)], constant_values=np.nan)
    mask = np.isfinite(padded[..., 0])
    results = [
        layers[2](layers[1](capsules))
        for capsules in (layers[0](image), layers[0](padded, mask=mask))
    ]
    assert_all_close(*results)
    head = kc.CapsuleHead(3)
    assert_all_close(head(padded, mask=mask), head(image))


@pytest.mark.parametrize(
    "make",
    [
        lambda: cases.dynamic(share_transform=True),
        lambda: kc.PrimaryConvCapsule1D(2, 4),
        lambda: kc.CapsuleHead(3),
        kc.CapsulePose,
    ],
)
@pytest.mark.parametrize("shape", [(2, 6), (3, 5), (2, 5, 4)])
def test_a_mask_of_the_wrong_shape_is_explained(make, shape):
    with pytest.raises(ValueError, match=r"a mask of shape \(2, 5\).*Received"):
        make()(np.ones((2, 5, 4), "float32"), mask=np.ones(shape, bool))


def test_a_capsule_is_selected_at_each_position_of_a_grid():
    pose, activation = cases.CASES["upsample"].inputs(2)
    labels = np.random.default_rng(0).integers(0, 2, activation.shape[:-1])
    vectors = pose * activation[..., None]
    for training, chosen in (True, labels), (False, activation.argmax(axis=-1)):
        found = kc.SelectCapsule()((pose, activation), labels=labels, training=training)
        expected = vectors * np.eye(2)[chosen][..., None]
        assert_all_close(arrays(found)[0], expected.reshape(*labels.shape, 8))
