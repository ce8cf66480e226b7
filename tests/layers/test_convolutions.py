import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_caps as kc
from tests import layer_oracles as np_layers
from tests import oracles
from tests.backends import arrays, assert_all_close
from tests.layers import cases, checks
from tests.layers.cases import ROUTINGS, Case, wrapped


def assert_outputs_match(case):
    _, layer = case.model()
    inputs = case.inputs(2)
    assert_all_close(layer(inputs), case.expected(layer, inputs), 5e-4)


@pytest.mark.parametrize("make", [*ROUTINGS.values(), cases.own_transform(cases.em)])
def test_any_routing_in_a_2d_convolution_and_in_class_capsules(make):
    conv = wrapped(kc.ConvCapsule2D, make, 3, strides=(1, 2), padding="same")
    assert_outputs_match(Case(conv, cases.GRID, np_layers.convolution))
    for coordinates in (True, False):
        head = wrapped(kc.ClassCapsule, make, coordinate_addition=coordinates)
        assert_outputs_match(Case(head, cases.GRID, np_layers.class_capsule))


@pytest.mark.parametrize("name", ["dynamic", "variational", "inverted-attention"])
def test_a_3d_convolution_on_each_fast_path(name):
    conv = wrapped(kc.ConvCapsule3D, ROUTINGS[name], 2, strides=(1, 2, 1))
    case = Case(conv, cases.capsules(3, 4, 3, 2, 4), np_layers.convolution)
    checks.assert_matches_oracle(case)


@settings(max_examples=8)
@given(
    kernel=st.integers(1, 4),
    stride=st.integers(1, 3),
    dilation=st.integers(1, 3),
    padding=st.sampled_from(["valid", "same", "causal"]),
    steps=st.integers(10, 12),
)
def test_as_published_a_childs_couplings_sum_to_one_over_all_its_windows(
    kernel, stride, dilation, padding, steps
):
    routing = kc.DynamicRouting(
        3, 4, iterations=2, return_couplings=True, as_published=True
    )
    layer = kc.ConvCapsule1D(
        routing, kernel, strides=stride, dilation_rate=dilation, padding=padding
    )
    poses = np.float32(np.random.default_rng(0).normal(size=(1, steps, 1, 4)) * 3)
    couplings = arrays(layer(poses))[2][0].sum(axis=1)
    _, windows = oracles.windows([steps], [kernel], [stride], [dilation], padding)
    positions = np.array(windows)[..., 0]
    for position in set(positions.flat) & set(range(steps)):
        assert couplings[positions == position].sum() == pytest.approx(1, abs=1e-5)


def test_the_grid_may_vary_in_size():
    model = keras.Sequential(
        [
            keras.Input((None, None, 3)),
            kc.PrimaryConvCapsule2D(2, 4),
            kc.ConvCapsule2D(cases.em(transform="matrix"), 2, strides=(2, 1)),
            kc.ClassCapsule(cases.dynamic()),
            kc.CapsuleActivation(),
        ]
    )
    for size in (4, 5, 7):
        images = np.float32(np.random.default_rng(0).normal(size=(2, size, 4, 3)))
        assert_all_close(model.predict(images, verbose=0), model(images))
