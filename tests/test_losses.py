import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_caps.losses import MarginLoss, SpreadLoss
from tests import backends, oracles

LOSSES = {
    "margin": (
        MarginLoss(
            upper=0.8,
            lower=0.2,
            absent_weight=0.3,
            reduction=None,
            negative_labels="unknown",
        ),
        lambda y, a: [oracles.margin_loss(y, a, 0.8, 0.2, 0.3)],
    ),
    "spread": (
        SpreadLoss(0.6, reduction=None, negative_labels="unknown"),
        lambda y, a: [oracles.spread_loss(y, a, 0.6)],
    ),
    "multi-label spread": (
        SpreadLoss(0.6, multi_label=True, reduction=None, negative_labels="unknown"),
        lambda y, a: [oracles.spread_loss(y, a, 0.6, multi_label=True)],
    ),
}
every_loss = pytest.mark.parametrize("loss, oracle", LOSSES.values(), ids=LOSSES)
SCORES = np.float32(np.random.default_rng(0).uniform(size=(3, 4)))


@every_loss
@given(labels=st.lists(st.sampled_from([-1, 0, 1]), min_size=12, max_size=12))
def test_matches_numpy_for_any_mix_of_labels(loss, oracle, labels):
    labels = np.float32(labels).reshape(3, 4)
    expected = oracles.per_example(oracle, labels, SCORES)
    backends.assert_all_close(loss(labels, SCORES), expected)


@every_loss
def test_gradients_class_numbers_and_config(loss, oracle):
    loss = keras.losses.deserialize(keras.losses.serialize(loss))
    one_hot = np.float32([[0, 0, 1, 0], [1, 0, 0, 0], [-1, -1, -1, -1]])

    def expected(scores):
        return oracles.per_example(oracle, one_hot, scores)

    for labels in (np.array([2, 0, -1]), np.array([[2], [0], [-1]])):
        outputs, gradients = backends.outputs_and_gradients(
            lambda scores, labels=labels: loss(labels, scores), [SCORES], [np.ones(3)]
        )
        backends.assert_all_close(outputs, expected(SCORES))
        backends.assert_gradients_match(expected, [SCORES], [np.ones(3)], gradients)


@pytest.mark.parametrize(
    "call",
    [
        lambda: MarginLoss(upper=0.1, lower=0.9),
        lambda: SpreadLoss(0),
        lambda: SpreadLoss(keras.optimizers.schedules.PolynomialDecay(0.2, 9, 0.9)),
        lambda: MarginLoss()(np.ones((3, 2)), SCORES),
    ],
)
def test_bad_arguments_are_named(call):
    with pytest.raises(ValueError, match=r"Expected.*Received"):
        call()


@pytest.mark.parametrize("cls", [MarginLoss, SpreadLoss])
def test_labels_of_1_and_minus_1_give_the_right_loss_or_are_refused(cls):
    one_hot = np.eye(4, dtype="float32")[:3]
    signs = 2 * one_hot - 1
    with pytest.raises(ValueError, match='negative_labels="absent"'):
        cls()(signs, SCORES)
    absent = cls.from_config(cls(negative_labels="absent").get_config())
    backends.assert_all_close(absent(signs, SCORES), cls()(one_hot, SCORES))

    # Beside a 0, and among class numbers, -1 can only be unknown.
    signs[0, 1] = 0
    for labels in signs, np.array([1, -1, 1]):
        unknown = cls(negative_labels="unknown")(labels, SCORES)
        backends.assert_all_close(cls()(labels, SCORES), unknown)


@pytest.mark.skipif(backends.BACKEND != "jax", reason="it compiles most cheaply")
def test_compiled_code_gives_nan_for_signs_but_not_for_a_small_batch():
    import jax

    loss, signs = jax.jit(MarginLoss()), np.float32([[1], [-1]] * 8)
    assert np.isnan(loss(signs, 0.5 + 0 * signs))
    assert np.isfinite(loss(signs[:2], 0.5 + 0 * signs[:2]))
