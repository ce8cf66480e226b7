"""One example takes a kernel of its own, with parents for lanes."""

from unittest import mock

import keras
import numpy as np
import pytest

import keras_caps as kc
from keras_caps.ops.fused import call
from tests.backends import BACKEND, arrays, assert_all_close
from tests.layers import checks
from tests.layers.cases import WEIGHING, Case, capsules

LAYERS = {
    "dynamic": kc.DynamicRouting,
    "agglomerative": lambda *x, **y: kc.AgglomerativeRouting(*x, temperature=1, **y),
    "em": lambda *x, **y: kc.EMRouting(*x, variance_floor=0.05, **y),
    "spectral": kc.SpectralCapsule,
    "self-attention": kc.SelfAttentionRouting,
    "interest": kc.InterestRouting,
    "self": kc.SelfRouting,
    "variational": kc.VariationalRouting,
    "inverted-attention": kc.InvertedAttentionRouting,
}
KINDS = {
    "dense": (lambda routing: routing, capsules(67, 9)),
    "shared": (lambda routing: routing, capsules(21, 9)),
    "class": (kc.ClassCapsule, capsules(3, 2, 5, 9)),
    "conv": (
        lambda routing: kc.ConvCapsule2D(routing, 3, strides=(2, 1), padding="same"),
        capsules(5, 4, 3, 9),
    ),
}
QUICK = [
    ("dynamic", "shared", "linear", 5),
    ("agglomerative", "class", "linear", 19),
    ("em", "conv", "matrix", 19),
    ("spectral", "dense", "residual", 5),
    ("em", "votes", "linear", 5),
    ("self-attention", "class", "linear", 19),
    ("self", "conv", "linear", 19),
    ("variational", "conv", "linear", 19),
    ("inverted-attention", "dense", "linear", 5),
]


def combinations():
    for name in LAYERS:
        for kind in [*KINDS, "votes"]:
            if kind == "votes" and name in WEIGHING:
                continue
            for transform in ["linear", "residual", "matrix"]:
                for parents in 5, 19:
                    case = name, kind, transform, parents
                    if kind != "votes" or (
                        transform == "linear" and name != "spectral"
                    ):
                        quick = case in (
                            QUICK if BACKEND == "tensorflow" else QUICK[:1]
                        )
                        marks = [] if quick else [pytest.mark.slow]
                        yield pytest.param(*case, marks=marks)


def make(name, kind, transform, parents):
    dim = 9 if transform == "matrix" else 18
    wrap, shapes = KINDS.get(kind, (lambda x: x, ((parents, 23, dim), (23,))))
    options = {"transform": transform, "share_transform": kind == "shared"}
    case = Case(lambda: wrap(LAYERS[name](parents, dim, **options)), shapes, None)
    _, layer = case.model()
    return layer, getattr(layer, "routing", layer), case.inputs(1)


@pytest.mark.parametrize("name, kind, transform, parents", list(combinations()))
def test_it_agrees_with_the_portable_path(name, kind, transform, parents):
    layer, routing, inputs = make(name, kind, transform, parents)
    routing.compute_path = "kernel"
    with mock.patch.object(call, "launch", wraps=call.launch) as launch:
        actual = layer(inputs)
    assert type(launch.call_args.args[0]).__name__ == "Single"
    routing.compute_path = "portable"
    assert_all_close(actual, layer(inputs), 1e-3)


def test_plain_predict_takes_it():
    layer, _, inputs = make(*QUICK[2])
    given = [keras.Input(x.shape[1:]) for x in inputs]
    with mock.patch.object(call, "launch", wraps=call.launch) as launch:
        keras.Model(given, layer(given)).predict(inputs, verbose=0)
    assert type(launch.call_args.args[0]).__name__ == "Single"


def test_its_gradient_comes_from_routing_again():
    layer, routing, inputs = make(*QUICK[1])
    random = np.random.default_rng(0)
    cotangents = [random.normal(size=y.shape) for y in layer(inputs)]
    gradients = []
    for routing.compute_path in "kernel", "portable":
        gradients.append(checks.differentiate(layer, inputs, None, cotangents)[2])
    assert_all_close(*gradients, 1e-3)


def test_a_nan_in_one_parent_reaches_every_activation():
    layer, routing, inputs = make(*QUICK[1])
    routing.compute_path = "kernel"
    kernel = routing.transform_layer.kernel
    (values,) = arrays(kernel.value)
    values[0, 0, 17, 0] = np.nan
    kernel.assign(values)
    assert np.isnan(arrays(layer(inputs))[1]).all()
