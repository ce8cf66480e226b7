import keras
import numpy as np
import pytest

import keras_caps as kc
from keras_caps.experiments import plot_couplings, plot_pose_variations
from tests.backends import assert_all_close


def drawn(model, inputs, **options):
    return plot_couplings(model, inputs, **options).axes[0].images[0].get_array()


def test_padded_children_are_blank():
    routing = kc.DynamicRouting(5, 16, share_transform=True)
    embedding = keras.layers.Embedding(100, 8, mask_zero=True)
    model = keras.Sequential([keras.Input((None,), dtype="int32"), embedding, routing])
    padded = drawn(model, np.array([[1, 2, 3, 4], [7, 3, 0, 0]]), example=1)
    assert padded.mask.tolist() == [[False, False, True, True]] * 5
    assert_all_close(padded.data[:, :2], drawn(model, np.array([[7, 3]])).data)
    assert "call" not in vars(routing) and routing._observer is None


def test_padding_is_blank_after_a_layer_has_consumed_its_mask():
    layers = [
        keras.layers.Masking(),
        kc.PrimaryConvCapsule1D(2, 4),
        kc.ClassCapsule(kc.EMRouting(3, 4)),
    ]
    model = keras.Sequential([keras.Input((None, 1)), *layers])
    padded = drawn(model, np.float32([[[1], [0], [2]]]))
    assert padded.mask.tolist() == [[False, False, True, True, False, False]] * 3


@pytest.mark.parametrize("padding", ["valid", "same"])
def test_a_convolution_averages_over_real_children(padding):
    routing = kc.DynamicRouting(3, 4, return_couplings=True)
    layer = kc.ConvCapsule1D(routing, 3, padding=padding)
    pose = np.float32(np.random.default_rng(0).normal(size=(2, 6, 2, 4)))
    activation = np.ones((2, 6, 2), "float32")
    activation[1, 4:] = 0
    couplings = keras.ops.convert_to_numpy(layer((pose, activation))[2])[1]
    matrix = drawn(layer, (pose, activation), example=1)
    for child in range(6):
        steps = np.arange(len(couplings)) + child // 2 - (padding == "same")
        real = couplings[(steps >= 0) & (steps < 4), :, child]
        assert_all_close(matrix.data[:, child], real.mean(axis=0))


def test_a_decoder_may_have_its_channels_first():
    poses = np.random.default_rng(0).random((3, 4))

    def sheet(*layers):
        decoder = keras.Sequential([keras.Input((12,)), *layers])
        return plot_pose_variations(decoder, poses, 1).axes[0].images[0].get_array()

    first = keras.layers.Reshape((3, 2, 2))
    last = keras.layers.Permute((2, 3, 1))
    np.testing.assert_array_equal(sheet(first), sheet(first, last))
