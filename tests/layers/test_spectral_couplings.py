"""The children's shares in a spectral parent, on every path."""

import keras
import numpy as np
import pytest

import keras_caps as kc
from tests import backends, oracles
from tests.backends import BACKEND, arrays, assert_all_close
from tests.layers import checks
from tests.layers.test_paths import KINDS, clear_of_ties, random_case

PATHS = ["reference", "portable", "kernel"]
VOTES = np.float32(np.random.default_rng(0).normal(size=(5, 3, 9, 4)))


def by_numpy(votes):
    poses, ratios = zip(*map(oracles.spectral, votes), strict=True)
    left = np.linalg.svd(votes, full_matrices=False)[0][..., 0]
    return np.array(poses), np.array(ratios), left**2


def routed(path, solver="auto"):
    return lambda votes: kc.ops.spectral_routing(
        votes, solver=solver, return_couplings=True, compute_path=path
    )


@pytest.mark.parametrize(
    "path, solver", [*((path, "auto") for path in PATHS), ("portable", "svd")]
)
def test_they_are_the_squares_of_the_left_singular_vector(path, solver):
    expected, random = by_numpy(VOTES), np.random.default_rng(1)
    cotangents = [0 * expected[0], 0 * expected[1], random.normal(size=(5, 3, 9))]
    outputs, gradients = backends.outputs_and_gradients(
        routed(path, solver), [VOTES], cotangents
    )
    assert_all_close(outputs, expected)
    backends.assert_gradients_match(by_numpy, [VOTES], cotangents, gradients)


@pytest.mark.parametrize("path", PATHS[1:])
def test_an_absent_child_has_no_share_and_an_empty_parent_has_none(path):
    votes = VOTES.copy()
    votes[:, :, 2] = votes[0] = 0
    cotangents = [np.ones(x.shape) for x in by_numpy(VOTES)]
    (*_, shares), gradients = backends.outputs_and_gradients(
        routed(path), [votes], cotangents
    )
    assert not shares[0].any() and not shares[:, :, 2].any()
    np.testing.assert_allclose(shares[1:].sum(axis=-1), 1, atol=1e-5)
    backends.assert_finite(gradients)


def kinds():
    for kind in KINDS:
        for transform in "linear", "residual":
            quick = (kind, transform) in [("class", "linear"), ("conv1d", "residual")]
            marks = [] if quick and BACKEND == "tensorflow" else [pytest.mark.slow]
            yield pytest.param(kind, transform, marks=marks)


@pytest.mark.parametrize("kind, transform", list(kinds()))
@pytest.mark.sampled("class-linear")
def test_every_path_gives_them_in_every_geometry(kind, transform):
    case, batch = random_case("spectral", kind, transform, 0)
    _, layer = case.model(compute_path="reference")
    routing, inputs = getattr(layer, "routing", layer), case.inputs(batch)
    routing.return_couplings = True
    clear = clear_of_ties(layer, routing, inputs)[..., None]
    *others, shape = layer.compute_output_shape([x.shape for x in inputs])
    cotangent = np.random.default_rng(0).normal(size=shape) * clear
    results = []
    for path in PATHS:
        routing.compute_path = path
        outputs, _, gradients = checks.differentiate(
            layer, inputs, None, [*map(np.zeros, others), cotangent]
        )
        assert routing.path_taken == path
        results.append([outputs[2] * clear, *gradients])
    for expected, *fast in zip(*results, strict=True):
        tolerance = 1e-3 * np.abs(expected).max() + 1e-6
        np.testing.assert_allclose(fast, [expected] * 2, atol=tolerance)


def test_the_choice_is_saved_with_the_layer(tmp_path):
    poses = keras.Input((None, 4))
    layer = kc.SpectralCapsule(3, 4, share_transform=True, return_couplings=True)
    model = keras.Model(poses, layer(poses))
    model.save(tmp_path / "model.keras")
    results = arrays(keras.saving.load_model(tmp_path / "model.keras")(VOTES[0]))
    assert results[2].shape == (3, 3, 9)
    assert_all_close(results, model(VOTES[0]))
