import keras
import numpy as np
import pytest
from scipy.signal import convolve2d

import keras_caps as kc
from keras_caps.models import grouping_network, image_network, with_decoder
from keras_caps.models.banded_conv import BandedConv2D
from keras_caps.models.grouping import reconstruction_distance
from keras_caps.models.stamp import Stamp
from tests.backends import arrays, assert_all_close

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("columns", [8, 9, 11])
def test_the_banded_convolution_equals_keras(columns):
    images = np.float32(RANDOM.normal(size=(2, 7, columns, 2)))
    banded, stock = BandedConv2D(3, (2, 4)), keras.layers.Conv2D(3, (2, 4))
    expected = stock(images)
    banded.build(images.shape)
    banded.set_weights(stock.get_weights())
    assert_all_close(banded(images), expected)


def test_a_stamp_draws_its_picture_at_the_chosen_place():
    stamp = Stamp(6, 3, 2)
    stamp.build((None, 1, 14))
    stamp.choices.set_weights([np.eye(14), np.zeros(14)])
    choices = np.float32([*50 * np.eye(6)[0], *50 * np.eye(6)[4], 2, -1])
    picture = stamp.base.numpy() + np.array([2, -1]) @ stamp.part_pictures.numpy()
    place = np.outer(np.eye(6)[0], np.eye(6)[4])
    expected = convolve2d(place, picture.reshape(3, 3), "same")
    assert_all_close(stamp(choices[None, None]), expected.reshape(1, 1, 36))


@pytest.mark.parametrize("network", ["small", "capsnet"])
def test_the_grouping_network_is_the_papers_mixture(network, tmp_path):
    model = grouping_network(kc.AgglomerativeRouting(4, 16), network=network)
    model.save(tmp_path / "model.keras")
    images = np.float32(RANDOM.random((2, 28, 28, 1)) > 0.8)
    outputs = keras.saving.load_model(tmp_path / "model.keras")(images)
    assert_all_close(outputs, model(images))
    groups, drawings, mixture = arrays([outputs[k] for k in model.output])
    assert groups.shape == (2, 28, 28, 4)
    assert_all_close(groups.sum(axis=-1), np.ones((2, 28, 28)))
    assert_all_close(np.sum(groups * drawings, axis=-1, keepdims=True), mixture)
    distance = np.linalg.norm((images - mixture).reshape(2, -1), axis=1)
    assert_all_close(
        reconstruction_distance(images, outputs["reconstruction"]), distance
    )


def test_capsnet_has_the_published_number_of_weights():
    capsnet = image_network((28, 28, 1), 10, network="capsnet")
    assert capsnet.count_params() == 6_804_224
    assert with_decoder(capsnet).count_params() == 6_804_224 + 1_411_344


def test_efficient_capsnet_has_the_published_weights():
    model = image_network((28, 28, 1), 10, network="efficient")
    sizes = [sum(np.prod(w.shape) for w in x.trainable_weights) for x in model.layers]
    stem = [832, 64, 18_496, 128, 36_928, 128, 73_856, 256]
    assert [size for size in sizes if size] == [*stem, 10_496, 20_480 + 160]
    assert (sum(sizes), model.count_params()) == (161_824, 161_824 + 576)
    assert isinstance(model.get_layer("class_capsules"), kc.SelfAttentionRouting)
    assert [x.squash for x in model.layers if hasattr(x, "squash")] == ["exponential"]


def test_the_plain_network_is_as_large_as_the_capsule_network():
    small, plain = (
        image_network((28, 28, 1), 10, network=n) for n in ("small", "plain")
    )
    assert plain.count_params() == pytest.approx(small.count_params(), rel=0.02)


def test_a_routing_gets_the_children_that_it_trains_on(monkeypatch):
    monkeypatch.setitem(kc.layers.ROUTINGS, "own", kc.DynamicRouting)
    squashed = {
        routing
        for routing in kc.layers.ROUTINGS
        for layer in image_network((12, 12, 1), 2, routing=routing).layers
        if getattr(layer, "activation", None) == "squash"
    }
    assert squashed == {
        "dynamic",
        "interest",
        "self-attention",
        "spectral",
        "variational",
    }


def networks_and_routings():
    for row, routing in enumerate(kc.layers.ROUTINGS):
        # These three have the same kind of head, so a routing needs only one.
        for column, network in enumerate(["small", "capsnet", "efficient"]):
            marks = [pytest.mark.slow] * (row % 3 != column)
            yield pytest.param(network, routing, marks=marks)
        yield "matrix", routing


@pytest.mark.parametrize("network, routing", list(networks_and_routings()))
@pytest.mark.sampled(
    "small-spectral",
    "capsnet-em",
    "efficient-dynamic",
    "matrix-dynamic",
    "matrix-variational",
)
def test_any_routing_fits_any_network(network, routing):
    model = image_network(
        (28, 28, 3), 5, network=network, routing=routing, capsule_types=2
    )
    (scores,) = arrays(model(RANDOM.integers(0, 256, (1, 28, 28, 3))))
    assert scores.shape == (1, 5)
    assert np.all((scores >= 0) & (scores <= 1))
