"""The sliding window, against a loop in NumPy."""

import keras
import numpy as np
import pytest
from scipy.special import expit, logit, softmax

from keras_caps.models.sliding_window import SlidingWindow
from tests.backends import assert_all_close


@pytest.fixture
def finder():
    keras.utils.set_random_seed(0)
    layers = [keras.Input((12, 16, 1)), keras.layers.Flatten(), keras.layers.Dense(5)]
    layer = SlidingWindow(keras.Sequential(layers), (2, 3), most_objects=3)
    layer.build((None, None, None, 1))
    layer.calibration.assign([0.5, -2, 1.5, -0.5, 1])
    return layer


def classified(finder, pixels):
    kernel, bias = finder.classifier.get_weights()
    return softmax(pixels.ravel() @ kernel + bias)[:-1]


def found_by_numpy(finder, image):
    padded = np.pad(image, [(2, 16), (2, 16), (0, 0)])
    rows, columns = np.maximum(np.ceil(np.divide(image.shape[:2], 4)) - (1, 2), 1)
    windows = {
        (r, c): classified(finder, padded[4 * r : 4 * r + 12, 4 * c : 4 * c + 16])
        for r, c in np.ndindex(int(rows), int(columns))
    }
    covered, scores = dict.fromkeys(windows, 0), np.zeros(4)
    for _ in range(3):
        best = max(windows, key=lambda at: (-covered[at], windows[at].sum()))
        logits = logit(windows[best])
        own = np.where(scores > 0, -np.inf, logits)
        place = logit(windows[best].sum()), covered[best] > 0
        clues = own.max(), logits.max() - own.max(), *place, 1
        scores[own.argmax()] = expit(finder.calibration.numpy() @ clues)
        for r, c in windows:
            covered[r, c] += abs(r - best[0]) <= 1 and abs(c - best[1]) <= 2
    return scores


@pytest.mark.parametrize("size", [(5, 3), (8, 12), (21, 30)])
def test_it_matches_numpy(finder, size):
    images = np.random.default_rng(0).random((3, *size, 1), "float32")
    expected = [found_by_numpy(finder, image) for image in images]
    assert_all_close(finder(images), np.array(expected), 1e-3)


def test_training_classifies_the_middle_of_the_image(finder):
    images = np.random.default_rng(0).random((2, 16, 12, 1), "float32")
    middles = np.pad(images[:, 2:14], [(0, 0), (0, 0), (2, 2), (0, 0)])
    expected = [classified(finder, middle) for middle in middles]
    assert_all_close(finder(images, training=True), np.array(expected))
