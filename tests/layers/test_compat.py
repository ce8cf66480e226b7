"""A model with a copied layer keeps its weights and outputs when that is replaced."""

import keras
import numpy as np
import pytest
from keras import ops

from keras_caps.compat import bojone, guo, kaggle
from tests.backends import arrays, assert_all_close

STEPS = np.float32(np.random.default_rng(0).normal(size=(3, 6, 4)))


class Capsule(keras.layers.Layer):
    """A notebook's own text layer."""

    def __init__(self, num_capsule, dim_capsule, routings):
        super().__init__()
        self.sizes, self.routings = (num_capsule, dim_capsule), routings

    def build(self, shape):
        self.W = self.add_weight((1, shape[-1], self.sizes[0] * self.sizes[1]))

    def call(self, x):
        votes = ops.reshape(x @ self.W[0], (-1, x.shape[1], *self.sizes))
        logits = ops.zeros_like(votes[..., 0])
        for _ in range(self.routings):
            s = ops.einsum("bij,bijd->bjd", ops.softmax(logits), votes)
            outputs = s / ops.sqrt(ops.sum(s * s, -1, keepdims=True) + 1e-7)
            logits = ops.einsum("bijd,bjd->bij", votes, outputs)
        return outputs


def text_model(layer):
    before, after = keras.layers.Dense(8), keras.layers.Dense(1)
    capsule = layer(num_capsule=3, dim_capsule=5, routings=5)
    layers = [before, capsule, keras.layers.Flatten(), after]
    return keras.Sequential([keras.Input((6, 4)), *layers])


@pytest.mark.parametrize("file_name", ["old.weights.h5", "old.h5"])
def test_a_file_of_the_copied_layer_loads_into_its_stand_in(file_name, tmp_path):
    old, new = text_model(Capsule), text_model(kaggle.Capsule)
    (old.save if file_name == "old.h5" else old.save_weights)(tmp_path / file_name)
    new.load_weights(tmp_path / file_name)
    assert_all_close(new(STEPS), old(STEPS))


@pytest.mark.parametrize("module", [kaggle, bojone])
def test_a_text_layer_takes_any_length_a_mask_and_an_empty_batch(module):
    layer = module.Capsule(3, 5)
    assert_all_close(
        layer(STEPS, mask=np.tile(np.arange(6) < 4, (3, 1))), layer(STEPS[:, :4])
    )
    assert arrays(layer(STEPS[:0]))[0].shape == (0, 3, 5)


def test_guos_layer_has_his_weight_and_a_fixed_number_of_children():
    layer = guo.CapsuleLayer(num_capsule=3, dim_capsule=5, routings=3, name="digitcaps")
    layer(STEPS)
    assert [(w.name, w.shape) for w in layer.weights] == [("W", (3, 6, 5, 4))]
    with pytest.raises(ValueError, match="built for"):
        layer(STEPS[:, :3])
    with pytest.raises(ValueError, match="known number of children"):
        guo.CapsuleLayer(3, 5)(keras.Input((None, 4)))
