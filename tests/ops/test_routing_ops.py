import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_caps import ops
from tests import backends, oracles

BETA_U, BETA_A = np.float32([0.1, -0.2, 0.3]), np.float32([0.5, 0.0, -0.4])


def weighted(votes, a):
    return votes * a[..., None, :, None]


# Each name has the op and its oracle, as functions of votes and activations.
PAIRS = {
    "spectral": (
        lambda v, a: ops.spectral_routing(weighted(v, a)),
        lambda v, a: oracles.spectral(weighted(v, a)),
    ),
    "svd": (
        lambda v, a: ops.spectral_routing(weighted(v, a), solver="svd"),
        lambda v, a: oracles.spectral(weighted(v, a)),
    ),
    "dynamic": (
        lambda v, a: ops.dynamic_routing(
            weighted(v, a), kl_weight=0.7, return_couplings=True, return_objective=True
        ),
        lambda v, a: oracles.dynamic(weighted(v, a), kl_weight=0.7),
    ),
    "agglomerative": (
        lambda v, a: ops.agglomerative_routing(
            weighted(v, a),
            iterations=3,
            temperature=0.5,
            cooling=4,
            return_couplings=True,
            return_objective=True,
        ),
        lambda v, a: oracles.agglomerative(weighted(v, a), [2, 1, 0.5]),
    ),
    "em": (
        lambda v, a: ops.em_routing(v, a, BETA_U, BETA_A, return_couplings=True),
        lambda v, a: oracles.em(v, a, BETA_U, BETA_A, oracles.em_lambdas(3)),
    ),
    "em as published": (
        lambda v, a: ops.em_routing(
            v,
            a,
            BETA_U,
            BETA_A,
            normalize_cost=False,
            inverse_temperature=0.01 * (1 - 0.95**3),
            return_couplings=True,
        ),
        lambda v, a: oracles.em(
            v, a, BETA_U, BETA_A, [0.0005, 0.000975, 0.00142625], normalize=False
        ),
    ),
}
every_op = pytest.mark.parametrize("name", PAIRS)
seeds = st.integers(0, 10**6)


def draw(seed, leading=(2,)):
    random = np.random.default_rng(seed)
    votes = random.normal(size=(*leading, 3, 12, 4))
    return np.float32(votes), np.float32(random.uniform(0.2, 1, (*leading, 12)))


@every_op
def test_outputs_and_gradients_match_the_paper(name):
    op, oracle = PAIRS[name]
    inputs = draw(0)
    expected = oracles.per_example(oracle, *inputs)
    cotangents = [np.random.default_rng(1).normal(size=y.shape) for y in expected]
    outputs, gradients = backends.outputs_and_gradients(op, inputs, cotangents)
    backends.assert_all_close(outputs, expected)
    backends.assert_gradients_match(
        lambda *x: oracles.per_example(oracle, *x), inputs, cotangents, gradients
    )


@every_op
@pytest.mark.parametrize("leading", [(), (1, 2)])
def test_any_leading_axes(name, leading):
    op, oracle = PAIRS[name]
    votes, a = draw(1, leading)
    flat = oracles.per_example(oracle, votes.reshape(-1, 3, 12, 4), a.reshape(-1, 12))
    expected = [y.reshape(*leading, *y.shape[1:]) for y in flat]
    backends.assert_all_close(op(votes, a), expected)


@every_op
@given(seed=seeds)
def test_the_order_of_the_children_is_irrelevant(name, seed):
    op, _ = PAIRS[name]
    votes, a = draw(seed)
    order = np.random.default_rng(seed).permutation(12)
    shuffled = op(votes[:, :, order], a[:, order])
    backends.assert_all_close(shuffled[:2], op(votes, a)[:2], 1e-3)


@pytest.mark.parametrize("name", ["dynamic", "agglomerative", "em"])
@given(seed=seeds, scale=st.sampled_from([1e-6, 1.0, 1e4]))
def test_couplings_sum_to_one_over_parents(name, seed, scale):
    votes, a = draw(seed)
    couplings = backends.arrays(PAIRS[name][0](votes * scale, a))[2]
    np.testing.assert_allclose(couplings.sum(axis=-2), 1, atol=1e-5)


@given(seed=seeds, temperature=st.floats(0.01, 10))
def test_the_agglomerative_objective_never_rises(seed, temperature):
    *_, objective = ops.agglomerative_routing(
        draw(seed)[0], iterations=8, temperature=temperature, return_objective=True
    )
    (objective,) = backends.arrays(objective)
    assert np.all(np.diff(objective) <= 1e-5 * np.abs(objective[:, 1:]))
    assert np.all(objective[:, -1] < objective[:, 0])


def test_em_keeps_a_small_variance_far_from_the_origin():
    votes, a = draw(2)
    votes = np.float32(300 + 0.1 * votes)
    op, oracle = PAIRS["em"]
    expected = oracles.per_example(oracle, votes, a)
    backends.assert_all_close(op(votes, a)[:2], expected[:2], 5e-3)


def test_squash():
    x = np.float32([[3, 4], [0, 0], [1e-3, 0], [6e4, 6e4]])
    (y,), gradients = backends.outputs_and_gradients(ops.squash, [x], [np.ones(2)])
    np.testing.assert_allclose(y, oracles.squash(np.float64(x)), rtol=1e-5)
    backends.assert_finite(gradients)
    half = ops.squash(np.float16(x))
    assert keras.backend.standardize_dtype(half.dtype) == "float16"
    backends.assert_all_close(half, y, 1e-3)


@pytest.mark.parametrize(
    "call",
    [
        lambda v, a: ops.spectral_routing(v[0, 0]),
        lambda v, a: ops.spectral_routing(v, solver="qr"),
        lambda v, a: ops.dynamic_routing(v, iterations=0),
        lambda v, a: ops.dynamic_routing(v[:, :, :0]),
        lambda v, a: ops.agglomerative_routing(v, iterations=2, temperature=0),
        lambda v, a: ops.agglomerative_routing(v, iterations=2, temperature=a),
        lambda v, a: ops.em_routing(v, a[:, :5], 0.0, 0.0),
        lambda v, a: ops.em_routing(v, a, BETA_U[:2], 0.0),
    ],
)
def test_bad_arguments_are_named(call):
    with pytest.raises(ValueError, match=r"(?s)Expected.*Received"):
        call(*draw(0))
