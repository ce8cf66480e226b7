import keras
import numpy as np
import pytest

import keras_caps as kc
from tests.backends import arrays, assert_all_close

POSE = np.float32([[[1, 0], [0, 1], [-1, 0]]])


@pytest.mark.parametrize("sharpness", [None, 1e3])
@pytest.mark.parametrize(
    "label, expected",
    [
        ([1, 1], [0, 0.9]),  # the longer of two that point its way
        ([3, -4], [0.5, 0]),  # not the largest score by size
        ([-1, -1], [0.5, 0]),  # nor the absent interest, whose score of 0 is the best
    ],
)
def test_it_takes_the_best_interest_that_is_present(sharpness, label, expected):
    layer = kc.LabelAwareAttention(sharpness=sharpness)
    capsules = POSE, np.float32([[0.5, 0.9, 0]])
    assert_all_close(layer(capsules, np.float32([label])), np.float32([expected]))


def test_a_masked_interest_is_passed_over():
    interests, label = keras.Input((3, 2)), keras.Input((2,))
    picked = kc.LabelAwareAttention()(keras.layers.Masking(9.0)(interests), label)
    found = keras.Model([interests, label], picked)(
        [np.float32([[[9, 9], [1, 0], [0, 2]]]), np.float32([[1, 1]])]
    )
    assert_all_close(found, np.float32([[0, 2]]))


def test_a_label_that_is_not_finite_or_no_embedding_shows():
    layer = kc.LabelAwareAttention()
    assert np.isnan(arrays(layer(POSE, np.float32([[np.nan, 1]])))).all()
    with pytest.raises(ValueError, match=r"label of shape \[batch, 2\]"):
        layer(POSE, np.ones((1,), "float32"))
    with pytest.raises(ValueError, match="sharpness=0"):
        kc.LabelAwareAttention(sharpness=0)
