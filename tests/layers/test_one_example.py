"""With too few examples to fill the lanes, each one's children are cut into slices."""

import itertools

import numpy as np
import pytest

import keras_caps as kc
from keras_caps.ops.fused import layout, passes
from tests.backends import BACKEND, arrays
from tests.layers.cases import Case, capsules
from tests.layers.test_paths import (
    KINDS,
    TRANSFORMS,
    assert_paths_agree,
    has_fast_paths,
    random_case,
)


def combinations():
    named = itertools.product(kc.layers.ROUTINGS, KINDS[:4], TRANSFORMS)
    for number, (name, kind, transform) in enumerate(named):
        if has_fast_paths(name, kind, transform):
            # The kernels are the same on every backend, and PyTorch traces nothing.
            quick = number % (7 if BACKEND == "torch" else 25) == 3
            yield pytest.param(
                name, kind, transform, marks=[pytest.mark.slow] * (not quick)
            )


@pytest.mark.parametrize("name, kind, transform", list(combinations()))
def test_each_number_of_slices_agrees_with_the_reference(name, kind, transform):
    case, _ = random_case(name, kind, transform, 0)
    for batch in 1, 2, 3:
        assert_paths_agree(case, batch, ["kernel"])


@pytest.mark.parametrize("kind", ["dense", "shared", "conv1d"])
@pytest.mark.parametrize("name", kc.layers.ROUTINGS)
@pytest.mark.sampled("em-conv1d", "dynamic-shared")
def test_a_batch_of_many_waves_agrees_with_the_reference(name, kind, monkeypatch):
    # These sizes are compiled in, so the passes must be ones that no other test has.
    monkeypatch.setattr(layout, "_WAVE_VECTORS", 1)
    monkeypatch.setattr(passes, "_LARGEST_BUNDLE", 3)
    monkeypatch.setattr(passes, "_FOLDED_BUNDLE", 4)
    assert_paths_agree(random_case(name, kind, "linear", 0)[0], 37, ["kernel"])


def test_a_nan_in_one_parent_reaches_every_activation():
    case = Case(lambda: kc.AgglomerativeRouting(19, 5), capsules(21, 9), None)
    _, layer = case.model()
    (values,) = arrays(layer.transform_layer.kernel.value)
    values[20, 0, 17, 0] = np.nan
    layer.transform_layer.kernel.assign(values)
    assert np.isnan(arrays(layer(case.inputs(1)))[1]).all()
    assert layer.path_taken == "kernel"
