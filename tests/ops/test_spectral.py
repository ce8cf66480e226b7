import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_caps import SpectralCapsule
from keras_caps.ops import spectral_routing
from tests import backends, oracles

SOLVERS = ["kernel", "portable", "svd", "layer"]
solvers = pytest.mark.parametrize("solver", SOLVERS)


def solve(votes, solver):
    """The op on either path, or the portable route of a layer that makes its votes."""
    if solver == "svd":
        return spectral_routing(votes, solver=solver)
    if solver != "layer":
        return spectral_routing(votes, compute_path=solver)
    layer = SpectralCapsule(
        1,
        votes.shape[-1],
        as_published=True,
        eta=1.0,
        threshold_initializer="zeros",
        transform="linear",
        kernel_initializer="identity",
        compute_path="portable",
    )
    with keras.StatelessScope():
        pose, activation = layer(votes)
    return pose[:, 0], keras.ops.log(activation / (1 - activation))[:, 0]


def votes_with(random, children, dim, second, count=40):
    """Matrices with s1 = 1 and s2 = `second`. In half, all the others equal s2."""
    rank, matrices = min(children, dim), []
    for index in range(count):
        left = np.linalg.qr(random.normal(size=(children, rank)))[0]
        right = np.linalg.qr(random.normal(size=(dim, rank)))[0]
        rest = random.uniform(size=rank - 2) if index % 2 else np.ones(rank - 2)
        matrices.append(left * [1, second, *second * rest] @ right.T)
    return np.array(matrices)


def routed(votes, solver):
    return backends.arrays(solve(np.float32(votes), solver))


@solvers
@pytest.mark.parametrize("shape", [(32, 15), (1152, 16), (3, 15)])
def test_agrees_with_float64_svd_at_every_scale(solver, shape):
    random = np.random.default_rng(0)
    parts = [
        scale * votes_with(random, *shape, second)
        for second in (0.0, 0.5, 0.9, 0.99)
        for scale in (1e-4, 1, 1e4)
    ]
    votes = np.float32(np.concatenate(parts))
    pose, ratio = routed(votes, solver)
    true_pose, true_ratio = oracles.spectral(np.float64(votes))
    cosine = np.sum(true_pose * oracles.unit(votes.sum(axis=1)), axis=-1)
    sign = np.where(cosine < 0.01, np.sign(np.sum(pose * true_pose, -1)), 1)
    assert np.abs(pose * sign[:, None] - true_pose).max() < 1e-4
    assert np.abs(ratio - true_ratio).max() < 1e-4


@solvers
@pytest.mark.parametrize("shape", [(32, 15), (3, 15)])
@pytest.mark.parametrize("second, scale", [(0.5, 1e4), (0.99, 1e-4), (0.99, 1e4)])
@pytest.mark.parametrize("through", ["pose", "ratio"])
def test_gradients_agree_with_finite_differences(solver, shape, second, scale, through):
    random = np.random.default_rng(1)
    votes = scale * votes_with(random, *shape, second, count=4)
    cotangents = [
        random.normal(size=(4, shape[1])) * (through == "pose"),
        random.normal(size=4) * (through == "ratio"),
    ]
    _, gradients = backends.outputs_and_gradients(
        lambda votes: solve(votes, solver), [votes], cotangents
    )
    backends.assert_gradients_match(oracles.spectral, [votes], cotangents, gradients)


@solvers
@pytest.mark.parametrize("second", [0.995, 0.999, 0.9998, 0.99999, 1.0])
def test_near_a_tie_the_pose_lies_in_the_top_subspace(solver, second):
    votes = np.float32(votes_with(np.random.default_rng(2), 32, 15, second))
    pose, ratio = routed(votes, solver)
    _, singular, rows = np.linalg.svd(np.float64(votes), full_matrices=False)
    within = np.einsum("pkd,pd->pk", rows, pose) * (singular >= 0.99)
    np.testing.assert_allclose(oracles.norm(within), 1, atol=1e-4)
    np.testing.assert_allclose(ratio, oracles.spectral(votes)[1], atol=1e-3)


DEGENERATE = {
    "zero": (np.zeros((4, 4)), 0),
    "identical": (np.ones((4, 4)), 1),
    "rank one": (np.outer([1, -2, 3, 0], [1, 2, 3, 4]), 1),
    "opposed": (np.outer([1, -1, 2, -2], [1, -1, 0, 0]), 1),
    "tied": (np.eye(4), 0.25),
    "tied, with a zero": (np.diag([1, 1, 0, 0]), 0.5),
    "fewer children": (np.eye(4)[:2] * [[2], [1]], 0.8),
    "one child": (np.ones((1, 4)), 1),
    "one dimension": (np.ones((4, 1)), 1),
    "tiny": (np.ones((4, 4)) * 1e-14, 1),
}


@solvers
@pytest.mark.parametrize("name", DEGENERATE)
def test_degenerate_votes_have_the_right_ratio_and_finite_gradients(solver, name):
    votes, expected = DEGENERATE[name]
    (pose, ratio), gradients = backends.outputs_and_gradients(
        lambda votes: solve(votes, solver),
        [votes[None]],
        [np.arange(1.0, votes.shape[1] + 1), np.ones(1)],
    )
    np.testing.assert_allclose(ratio, expected, atol=1e-5)
    np.testing.assert_allclose(oracles.norm(pose), float(expected > 0), atol=1e-5)
    backends.assert_finite(gradients)


@given(seed=st.integers(0, 10**6))
def test_votes_that_cancel_get_one_sign_from_both_solvers_in_any_order(seed):
    random = np.random.default_rng(seed)
    half = random.normal(size=(1, 3, 5)) * [[4], [1], [0.5]]
    votes = np.concatenate([half, -half], axis=1)
    expected = routed(votes, "svd")
    for solver in SOLVERS:
        shuffled = random.permutation(votes, axis=1)
        backends.assert_all_close(routed(shuffled, solver), expected, 1e-3)
