import keras
import numpy as np
import pytest

import keras_caps as kc
from keras_caps.experiments import plot_couplings, plot_pose_variations
from tests.backends import assert_all_close
from tests.layers.cases import MeanRouting

POSES = np.float32(np.random.default_rng(0).normal(size=(2, 5, 2, 4)))


def test_couplings_are_drawn_from_nested_and_wrapped_layers():
    conv = kc.ConvCapsule1D(kc.EMRouting(3, 4, name="inner"), 2)
    nested = keras.Sequential(
        [keras.Input(POSES.shape[1:]), conv, kc.FlattenCapsules()]
    )
    inputs, last = keras.Input(POSES.shape[1:]), kc.DynamicRouting(6, 4, name="outer")
    model = keras.Model(inputs, last(nested(inputs)))
    before = model(POSES)
    figure = plot_couplings(model, POSES, example=1)
    assert_all_close(model(POSES), before)

    drawn = {
        a.get_title(): a.images[0].get_array().data for a in figure.axes if a.images
    }
    assert drawn["inner"].shape == (3, 4)
    last.return_couplings = True
    assert_all_close(drawn["outer"], last(nested(POSES))[2][1])


def test_a_model_without_couplings_is_explained():
    for layer in keras.layers.Dense(3), MeanRouting(3, 4):
        with pytest.raises(ValueError, match="a routing layer that has couplings"):
            plot_couplings(layer, POSES[:, 0])


def test_the_shares_of_spectral_parents_are_drawn():
    layer = kc.SpectralCapsule(3, 4)
    drawn = plot_couplings(layer, POSES[:, :, 0]).axes[0].images[0].get_array().data
    layer.return_couplings = True
    assert_all_close(drawn, layer(POSES[:, :, 0])[2][0])


def test_each_column_varies_one_dimension_of_one_capsule():
    decoder = keras.Sequential([keras.Input((4,)), keras.layers.Reshape((2, 2))])
    figure = plot_pose_variations(
        decoder, np.full((2, 2), 0.5), 1, changes=[-0.5, 0.25]
    )
    sheet = figure.axes[0].images[0].get_array()
    expected = [[0.5] * 4, [0, 0.5, 0.5, 0], [0.5] * 4, [0.75, 0.5, 0.5, 0.75]]
    np.testing.assert_array_equal(sheet, expected)
