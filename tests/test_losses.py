import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_caps.losses import MarginLoss, SpreadLoss
from tests import backends, oracles

LOSSES = {
    "margin": (
        MarginLoss(upper=0.8, lower=0.2, absent_weight=0.3, reduction=None),
        lambda y, a: [oracles.margin_loss(y, a, 0.8, 0.2, 0.3)],
    ),
    "spread": (
        SpreadLoss(0.6, reduction=None),
        lambda y, a: [oracles.spread_loss(y, a, 0.6)],
    ),
    "multi-label spread": (
        SpreadLoss(0.6, multi_label=True, reduction=None),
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
