"""What only one or two routings do."""

import keras
import numpy as np
import pytest
from scipy import special

import keras_caps as kc
from keras_caps.ops.routings.variational import digamma
from tests import layer_oracles as np_layers
from tests import oracles
from tests.backends import BACKEND, arrays, assert_all_close
from tests.layers import cases, checks
from tests.layers.cases import CASES, DENSE, Case, of

# JAX compiles each eager op for each shape, and the contract covers its maths.
pytestmark = [pytest.mark.slow] * (BACKEND == "jax")

POSE, ACTIVATION = INPUTS = CASES["em"].inputs(4)
mind = of(kc.InterestRouting, 4, 4, share_transform=True, tie_parents=True)


def test_digamma():
    x = np.float32(np.geomspace(1, 1e6, 40))
    found = digamma(keras.ops.convert_to_tensor(x))
    assert_all_close(found, special.digamma(np.float64(x)), 2e-6)


def test_variational_routing_normalises_over_the_batch_and_keeps_the_averages():
    layer = cases.small("variational")(as_published=True)
    pose, activation = arrays(layer(INPUTS, training=True))
    votes = arrays(layer.transform_layer(INPUTS))
    m, z, _ = oracles.per_example(lambda *x: oracles.variational(*x, 2), *votes)

    def standardised(x, axes):
        spread = np.sqrt(x.var(axes, keepdims=True) + 1e-5)
        return (x - x.mean(axes, keepdims=True)) / spread

    assert_all_close(pose, standardised(m, (0, 2)))
    assert_all_close(activation, special.expit(standardised(z, 0)))
    assert_all_close(layer.activation_norm.moving_mean.numpy(), 0.1 * z.mean(axis=0))


def test_self_routing_refuses_votes_with_the_reason():
    with pytest.raises(ValueError, match="couplings come from the children's poses"):
        cases.self_routing()(kc.LinearTransform(3, 4)(INPUTS))


def test_a_bias_for_each_child_refuses_other_votes():
    layer = cases.small("self-attention")()
    layer((np.ones((1, 3, 4, 4)), np.ones((1, 4))))
    with pytest.raises(ValueError, match=r"built for \[children\] = \[4\]"):
        layer((np.ones((1, 3, 8, 4)), np.ones((1, 8))))


@pytest.mark.parametrize(
    "make",
    [
        of(cases.small("inverted-attention"), use_head=False, iterations=3),
        of(cases.small("interest"), iterations=3),
    ],
    ids=["inverted-attention without a head", "comirec"],
)
def test_the_other_published_forms_match_numpy(make):
    checks.assert_matches_oracle(Case(make, DENSE, np_layers.dense))


@pytest.mark.parametrize("make", [cases.small("self-attention"), cases.self_routing])
def test_children_that_share_a_transform_layer_share_the_routings_weights(make):
    layer = make(transform=kc.LinearTransform(3, 4, shared=True))
    short = layer((POSE[:, :5], ACTIVATION[:, :5]))
    assert_all_close(layer((POSE, ACTIVATION * (np.arange(12) < 5))), short)


@pytest.mark.parametrize(
    "cls, variance",
    [
        (kc.SelfAttentionRouting, 2 / (10 * 40 * 8)),
        (kc.VariationalRouting, 2 / ((40 + 10) * 16)),
        (kc.InvertedAttentionRouting, 10 / (40 * 8)),
    ],
)
def test_matrices_start_with_the_published_variance(cls, variance):
    layer = cls(10, 16, as_published=True)
    layer.build((None, 40, 8))
    assert layer.transform_layer.kernel.numpy().var() == pytest.approx(variance, 0.05)


def test_mind_draws_anew_in_training_alone_and_its_interests_differ():
    layer, twin = mind(seed=1), mind(seed=1, kernel_initializer="identity")
    served = arrays(layer(POSE))
    first, second = (arrays(layer(POSE, training=True))[0] for _ in range(2))
    assert np.abs(first - second).max() > 0.1
    assert_all_close(layer(POSE), served, 0)
    assert np.abs(served[0][:, 0] - served[0][:, 1]).max() > 0.1
    assert [w.shape for w in layer.trainable_weights] == [(3, 4), (1, 4, 1, 4)]

    twin(POSE)
    twin.transform_layer.set_weights(layer.transform_layer.get_weights())
    assert_all_close([twin(POSE), twin(POSE, training=True)[0]], [served, first])


def test_padding_anywhere_in_a_long_history_changes_no_interest():
    layer = mind(adaptive=True)
    history = np.float32(np.random.default_rng(0).normal(size=(1, 300, 4)))
    padded = np.insert(history, [0, 0, 7, 300], 9, axis=1)
    assert_all_close(layer(padded, mask=padded[..., 0] != 9), layer(history))


def test_a_spare_interest_never_scores_and_is_never_picked():
    random = np.random.default_rng(0)
    interests = mind(adaptive=True)(POSE[:, :3])  # three children make two interests
    vectors = arrays(kc.CapsulePose(weighted=True)(interests))[0]
    items = np.float32(random.normal(size=(4, 50)))
    assert (scores := (vectors[:, :2] @ items).max(axis=1)).min() < 0
    assert_all_close((vectors @ items).max(axis=1), scores)

    mapped = keras.layers.Dense(4, bias_initializer="ones")(vectors)
    target = np.float32(random.normal(size=(4, 4)))
    for sharpness in None, 1.0:
        pick = kc.LabelAwareAttention(sharpness=sharpness)
        assert_all_close(pick(mapped, target), pick(mapped[:, :2], target))


def test_the_number_of_interests_follows_the_historys_length():
    lengths = np.array([0, 1, 2, 3, 6, 7, 14, 15, 40])
    history = np.ones((len(lengths), 40, 4), "float32")
    mask = np.arange(40) < lengths[:, None]
    _, activation = arrays(mind(adaptive=True, as_published=True)(history, mask=mask))
    assert list((activation > 0).sum(axis=1)) == [0, 1, 1, 2, 2, 3, 3, 4, 4]


@pytest.mark.parametrize(
    "make",
    [
        lambda: kc.InvertedAttentionRouting(3, 1),
        lambda: cases.small("inverted-attention")(use_head="no"),
        lambda: cases.small("interest")(seed=1),
        lambda: cases.small("interest")(adaptive=2),
        lambda: cases.small("interest")(tie_parents=True).build([(1, 3, 5, 4), (1, 5)]),
        lambda: cases.self_routing(return_couplings="yes"),
    ],
)
def test_a_senseless_argument_is_explained(make):
    with pytest.raises(ValueError, match=r"(?s)[Ee]xpect.*Received"):
        make()


@pytest.mark.parametrize("path", ["kernel", "portable", "reference"])
@pytest.mark.parametrize("published", [False, True])
def test_without_a_head_activations_are_1_unless_a_pose_is_nan(published, path):
    poses = np.float32(np.random.default_rng(0).normal(size=(9, 6, 4)))
    poses[0, 0, 0] = np.nan
    layer = kc.InvertedAttentionRouting(
        3, 4, use_head=False, as_published=published, compute_path=path
    )
    expected = np.repeat([[np.nan]] + [[1]] * 8, 3, axis=1)
    np.testing.assert_array_equal(arrays(layer(poses))[1], expected)
