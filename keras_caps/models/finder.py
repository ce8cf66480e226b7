"""What the heads for several objects share: from windows to a score for each class."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_caps.backend import Tensor
from keras_caps.layers.base import CapsuleLayer
from keras_caps.ops import checks

STRIDE = 4  # The pixels from one position of the grid to the next.
TINY = 1e-6
# The clues' weights before they are fitted.
UNFITTED = 1.0, -1.0, 1.0, 0.0


class Findings(NamedTuple):
    """What a `Finder` works out on the way to its `scores`."""

    scores: Tensor  # [batch, classes]
    first_pass: Tensor  # [batch, classes]: the head's scores for the whole image
    shares: Tensor  # [batch, rows, columns, classes]: what those rest on
    corners: Tensor  # [batch, windows, 2]: each window's first row and column
    classes: Tensor  # [batch, windows]
    clues: Tensor  # [batch, windows, 4]: what `calibration` weighs


def log_odds(probability: Tensor) -> Tensor:
    return ops.log(probability + TINY) - ops.log(1 - probability + TINY)


class Finder(CapsuleLayer):
    """Places windows on an image, and has each name its best class not yet named.

    That class's score weighs four clues by `calibration`: its logit, how far that is
    behind the window's best, and two that a subclass gives for the window's place.
    """

    # The share of training images whose object should be out of place, and no object.
    stray_share = 0.0

    def __init__(
        self, classes: int, window: Sequence[int], most_objects: int, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if not isinstance(window, Sequence) or len(window) != 2:
            raise ValueError(
                f"Expected `window` to be (rows, columns). Received: window={window!r}"
            )
        self.window = tuple(checks.positive_int("window", size) for size in window)
        self.most_objects = checks.positive_int("most_objects", most_objects)
        self._classes, self._count = classes, min(most_objects, classes)

    def build(self, input_shape: Any) -> None:
        # A weight for each clue, and a bias.
        self.calibration = self.add_weight(
            name="calibration",
            shape=(5,),
            initializer=lambda _, dtype: ops.array([*UNFITTED, 0], dtype),
            trainable=False,
            autocast=False,
        )

    def examine(self, inputs: Any) -> Findings:
        raise NotImplementedError

    def _findings(
        self,
        first_pass: Tensor,
        shares: Tensor,
        corners: Tensor,
        window_scores: Tensor,
        place_clues: Tensor,
    ) -> Findings:
        """From scores `[batch, windows, classes]` and clues `[batch, windows, 2]`."""
        named, logits = self._name(window_scores), log_odds(window_scores)
        own = ops.sum(named * logits, axis=-1, keepdims=True)
        behind = ops.max(logits, axis=-1, keepdims=True) - own
        clues = ops.concatenate([own, behind, place_clues], axis=-1)
        weighed = ops.sum(clues * self.calibration[:4], -1, True) + self.calibration[4]
        scores = ops.sum(named * ops.sigmoid(weighed), axis=1)
        classes = ops.argmax(named, axis=-1)
        return Findings(scores, first_pass, shares, corners, classes, clues)

    def _name(self, scores: Tensor) -> Tensor:
        """One-hot `[batch, windows, classes]`, with no class twice."""
        named: list[Tensor] = []
        for own in ops.unstack(scores, self._count, axis=1):
            best = ops.argmax(own - 2 * sum(named), axis=-1)
            named.append(ops.one_hot(best, self._classes, dtype=self._wide_dtype))
        return ops.stack(named, axis=1)

    def compute_output_spec(self, inputs: Any, training: bool | None = None) -> Any:
        batch = keras.tree.flatten(inputs)[0].shape[0]
        return keras.KerasTensor((batch, self._classes), self._wide_dtype)
