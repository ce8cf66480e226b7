"""Holds every path of every algorithm to its reference."""

from unittest import mock

import numpy as np
import pytest

import keras_caps as kc
from keras_caps.ops import select
from keras_caps.settings import ALGORITHMS
from tests import backends
from tests.backends import BACKEND
from tests.layers import checks
from tests.layers.cases import (
    CASES,
    ROUTINGS,
    WEIGHING,
    Case,
    capsules,
)

KINDS = ["votes", "dense", "shared", "class", "conv1d", "conv2d"]
TRANSFORMS = ["linear", "residual", "matrix"]


def random_case(name, kind, transform, seed):
    """A layer and a batch size. No size is chosen to be a multiple of anything."""
    random = np.random.default_rng([seed, *f"{name}{kind}{transform}".encode()])

    def size(low, high):
        return int(random.integers(low, high + 1))

    # With one parent the couplings are constants, which would waste a quick case.
    parents, dim, child_dim = size(2 - seed, 6), size(2, 21), size(2, 19)
    if transform == "matrix":
        dim = child_dim = size(2, 5) ** 2
    elif transform == "residual" and size(0, 1):
        child_dim = dim
    fixed = {"transform": transform, "share_transform": kind == "shared"}
    if name != "spectral":
        fixed |= {"iterations": size(1, 4), "return_couplings": bool(size(0, 1))}
    if name != "spectral" and "iterations" not in ALGORITHMS[name].settings:
        del fixed["iterations"]
    fixed |= {
        "em": {"normalize_cost": bool(size(0, 2)), "variance_floor": 0.05},
        "dynamic": {"kl_weight": 0.7},
        "agglomerative": {"temperature": 1.5, "cooling": 2.0},
    }.get(name, {})

    # With fewer children than dimensions, the reference's SVD has no gradient.
    children = size(dim + 1, 90)
    types = size(dim // 2 + 1, dim + 2)
    wrap, options, shapes = None, {}, capsules(children, child_dim)
    if kind == "votes":
        shapes = (parents, children, dim), (children,)
    elif kind == "class":
        wrap, shapes = (
            kc.ClassCapsule,
            capsules(size(1, 3), size(2, 3), types, child_dim),
        )
        options = {"coordinate_addition": bool(size(0, 1))}
    elif kind.startswith("conv"):
        rank = int(kind[4])
        wrap = getattr(kc, f"ConvCapsule{rank}D")
        shapes = capsules(*(size(5, 6) for _ in range(rank)), 2 * types, child_dim)
        fixed["share_transform"] = not size(0, 3)
        options = {
            "kernel_size": tuple(size(2, 3) for _ in range(rank)),
            "strides": tuple(size(1, 3) for _ in range(rank)),
            "dilation_rate": tuple(size(1, 2) for _ in range(rank)),
            "padding": ["valid", "same", "causal"][size(0, 3 - rank)],
        }

    def make(**more):
        routing = kc.layers.ROUTINGS[name](parents, dim, **fixed, **more)
        return wrap(routing, **options) if wrap else routing

    return Case(make, shapes, None), size(1, 4 if kind == "conv2d" else 37)


def clear_of_ties(layer, routing, inputs):
    """Which parents have `s2 / s1` up to 0.99, where the spectral solver is exact."""
    with mock.patch.object(select, "run", wraps=select.run) as run:
        shape = layer(inputs)[1].shape
    if not isinstance(routing, kc.SpectralCapsule):
        return np.ones(shape)
    (votes,) = backends.arrays(run.call_args.args[2].weighted_votes)
    singular = np.linalg.svd(votes, compute_uv=False)
    clear = singular[..., 1] <= 0.99 * singular[..., 0]
    assert np.sum(~clear) <= max(1, 0.2 * clear.size)
    return clear.reshape(shape)


def assert_paths_agree(case, batch, paths=("kernel", "portable")):
    _, layer = case.model(compute_path="reference")
    routing, inputs = getattr(layer, "routing", layer), case.inputs(batch)
    inputs[0] *= 0.5
    clear, random = clear_of_ties(layer, routing, inputs), np.random.default_rng(0)
    shapes = layer.compute_output_shape([x.shape for x in inputs])
    kept = [clear[..., None], clear, 1][: len(shapes)]
    cotangents = [random.normal(size=s) * k for s, k in zip(shapes, kept, strict=True)]
    results = {}
    for path in ("reference", *paths):
        routing.compute_path = path
        outputs, _, gradients = checks.differentiate(layer, inputs, None, cotangents)
        outputs = [y * k for y, k in zip(outputs, kept, strict=True)]
        results[path] = [*outputs, *gradients]
        assert routing.path_taken == path
    for path in paths:
        pairs = zip(results[path], results["reference"], strict=True)
        for index, (actual, expected) in enumerate(pairs):
            np.testing.assert_allclose(
                actual,
                expected,
                atol=1e-3 * np.abs(expected).max() + 1e-5,
                equal_nan=False,
                err_msg=f"result {index} of the {path} path",
            )


def has_fast_paths(name, kind, transform):
    """Given votes have no transform, and no fast path where children are weighed."""
    return kind != "votes" or (transform == "linear" and name not in WEIGHING)


def combinations():
    for row, name in enumerate(kc.layers.ROUTINGS):
        for column, kind in enumerate(KINDS):
            for index, transform in enumerate(TRANSFORMS):
                if not has_fast_paths(name, kind, transform):
                    continue
                # The kernels are the same on every backend, and compiling is dear.
                quick = kind == "votes" or (row + column) % 3 == index
                quick &= (row + column) % 2 == (BACKEND == "tensorflow")
                for seed in range(2):
                    marks = [] if quick and not seed else [pytest.mark.slow]
                    yield pytest.param(name, kind, transform, seed, marks=marks)


@pytest.mark.parametrize("name, kind, transform, seed", list(combinations()))
def test_every_path_agrees_with_the_reference(name, kind, transform, seed):
    assert_paths_agree(*random_case(name, kind, transform, seed))


@pytest.mark.parametrize(
    "name", [name for name in ROUTINGS if "iterations" in ALGORITHMS[name].settings]
)
def test_one_iteration_has_couplings_too(name):
    def make(**more):
        routing = kc.layers.ROUTINGS[name]
        return routing(3, 4, iterations=1, return_couplings=True, **more)

    assert_paths_agree(Case(make, capsules(7, 5), None), 2, ["portable"])


def test_no_routing_is_left_out_of_that():
    assert {*ROUTINGS} == {*kc.layers.ROUTINGS}


@pytest.mark.parametrize("name", [*ROUTINGS, "conv2d-em", "class-em"])
def test_the_reference_matches_numpy(name):
    checks.assert_matches_oracle(CASES[name], compute_path="reference")
