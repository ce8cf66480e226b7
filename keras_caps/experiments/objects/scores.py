"""Which scenes a network gets right, and the threshold that counts the objects."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from sklearn.linear_model import LogisticRegression

from keras_caps.experiments.runs import devices
from keras_caps.experiments.runs.errors import InputError
from keras_caps.models.finder import UNFITTED, Finder, Findings

# The saved model's scores, and those of its head alone; each with the number of classes
# in the scene given, and with a threshold in its place.
MEASURES = ("given", "not_given", "one_pass_given", "one_pass_not_given")
_BATCH = 100


class Examiner(keras.Model):
    """Gives the `Findings` of a network's last layer, in NumPy."""

    def __init__(self, network: keras.Model) -> None:
        super().__init__()
        finder = network.layers[-1]
        if not isinstance(finder, Finder):
            raise InputError(
                "Expected a network that ends in an `ObjectFinder`. "
                f"Received: one that ends in {type(finder).__name__}"
            )
        self.finder, self.trunk = finder, keras.Model(network.input, finder.input)
        self.built = True

    def call(self, images: Any) -> Any:
        return tuple(self.finder.examine(self.trunk(images, training=False)))

    def findings(self, images: np.ndarray) -> Findings:
        # Whole batches, since a last, smaller one would be compiled again.
        count = len(images)
        filled = images[np.arange(count + -count % min(_BATCH, count)) % count]
        return Findings(*(x[:count] for x in devices.predict(self, filled)))


def right_given_count(scores: np.ndarray, present: np.ndarray) -> np.ndarray:
    """Whether every class in a scene scores higher than every other. A tie is wrong."""
    lowest, highest = _gap(scores, present)
    return lowest > highest


def right_at(threshold: float, scores: np.ndarray, present: np.ndarray) -> np.ndarray:
    return ((scores >= threshold) == present).all(axis=1)


def _gap(scores: np.ndarray, present: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lowest score of a class that is present, and the highest of the others."""
    return (
        np.where(present, scores, np.inf).min(axis=1),
        np.where(present, -np.inf, scores).max(axis=1),
    )


def best_threshold(scores: np.ndarray, present: np.ndarray) -> float:
    """The one with which the most scenes are wholly right."""
    ends = np.concatenate(_gap(scores, present))
    steps = np.unique(np.quantile(ends[np.isfinite(ends)], np.linspace(0, 1, 201)))
    middles = (steps[1:] + steps[:-1]) / 2 if len(steps) > 1 else steps
    return float(max(middles, key=lambda x: right_at(x, scores, present).sum()))


def calibrate(findings: Sequence[Findings], present: np.ndarray) -> np.ndarray:
    """`Finder.calibration`, with which the best threshold is 0.5."""
    clues = np.concatenate([found.clues for found in findings]).astype(float)
    classes = np.concatenate([found.classes for found in findings]).astype(int)
    is_there = np.take_along_axis(present, classes, axis=1)
    # A misnamed object would teach that a full window can be empty. So only the scenes
    # count whose first windows name all their classes.
    is_early = np.arange(classes.shape[1]) < present.sum(axis=1, keepdims=True)
    is_sound = (is_there == is_early).all(axis=1)
    is_there = is_there[is_sound].ravel()
    weights = np.array(UNFITTED)
    if is_there.any() and not is_there.all():
        sound = np.concatenate(clues[is_sound])
        weights = LogisticRegression(max_iter=1000).fit(sound, is_there).coef_[0]
    logits = np.full(present.shape, -np.inf)
    np.put_along_axis(logits, classes, clues @ weights, axis=1)
    return np.append(weights, -best_threshold(logits, present))


def answers(found: Findings, present: np.ndarray, threshold: float) -> np.ndarray:
    """`[MEASURES, scenes]`: true if all is right. `threshold` is for one pass."""
    return np.stack(
        [
            right_given_count(found.scores, present),
            right_at(0.5, found.scores, present),
            right_given_count(found.first_pass, present),
            right_at(threshold, found.first_pass, present),
        ]
    )
