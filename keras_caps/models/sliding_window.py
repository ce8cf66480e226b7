from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.layers.base import saveable
from keras_caps.models.finder import STRIDE, Finder, Findings, log_odds

# A window reaches this far past an object, which then fits wherever it lies.
MARGIN = STRIDE // 2
# This is more than the logits of any two windows differ by.
_LAST_RESORT = 100.0


@saveable
class SlidingWindow(Finder):
    """The strongest control without capsules: a classifier that is slid over the image.

    It classifies a window at every fourth pixel, takes the one that is most like an
    object, passes over those that lie mostly inside it, and repeats. In training it
    classifies the middle of the image.

    Args:
        classifier: A model from a window's pixels to a logit for each class, and a
            last one for "no object here".
        window: The rows and columns of grid positions that one object covers.
        most_objects: The most classes that it finds.

    Input shape:
        Images `[batch, rows, columns, channels]`.

    Output shape:
        Scores from 0 to 1, `[batch, classes]`.
    """

    _arguments = ("classifier", "window", "most_objects")
    stray_share = 0.25

    def __init__(
        self,
        classifier: keras.Model,
        window: Sequence[int],
        *,
        most_objects: int = 6,
        **kwargs: Any,
    ) -> None:
        classes = classifier.output_shape[-1] - 1
        super().__init__(classes, window, most_objects, **kwargs)
        self.classifier = classifier
        self._sides = [STRIDE * size + 2 * MARGIN for size in self.window]

    def call(self, images: Tensor, training: bool | None = None) -> Tensor:
        if not training:
            return self.examine(images).scores
        _, *sizes, _ = ops.shape(images)
        top, left = (
            ops.reshape((size - side) // 2, (1,))
            for size, side in zip(sizes, self._sides, strict=True)
        )
        return self._classify(images, top, left, training=True)[:, 0, 0]

    def examine(self, images: Tensor) -> Findings:
        batch, *sizes, _ = ops.shape(images)
        rows, columns = (
            ops.arange(ops.maximum(-(-size // STRIDE) - cells, 0) + 1, dtype="int32")
            for size, cells in zip(sizes, self.window, strict=True)
        )
        grid = self._classify(
            images, STRIDE * rows - MARGIN, STRIDE * columns - MARGIN, training=False
        )
        scores = ops.reshape(grid, (batch, -1, self._classes))
        corners = ops.stack(ops.meshgrid(rows, columns, indexing="ij"), axis=-1)
        corners = ops.reshape(corners, (-1, 2))
        presence = log_odds(ops.minimum(ops.sum(scores, axis=-1), 1))
        chosen, place_clues = self._choose(presence, corners)
        # The picture shows each window's scores at its centre.
        edges = [(cells // 2, (cells - 1) // 2) for cells in self.window]
        return self._findings(
            ops.max(scores, axis=1),
            ops.pad(grid, [(0, 0), *edges, (0, 0)]),
            ops.take(corners, chosen, axis=0),
            ops.take_along_axis(scores, chosen[..., None], axis=1),
            place_clues,
        )

    def _classify(
        self, images: Tensor, tops: Tensor, lefts: Tensor, training: bool
    ) -> Tensor:
        """Scores `[batch, tops, lefts, classes]` of the windows that start there."""
        height, width = self._sides
        x = ops.pad(images, [(0, 0), (height, height), (width, width), (0, 0)])
        for axis, firsts, side in (2, lefts, width), (1, tops, height):
            pixels = ops.cast(firsts, "int32")[:, None] + ops.arange(
                side, dtype="int32"
            )
            x = ops.take(x, pixels + side, axis=axis)
        x = ops.transpose(x, (0, 1, 3, 2, 4, 5))
        *grid, _, _, _ = ops.shape(x)
        windows = ops.reshape(x, (-1, height, width, images.shape[-1]))
        logits = self._wide(self.classifier(windows, training=training))
        return ops.reshape(ops.softmax(logits)[:, :-1], (*grid, self._classes))

    def _choose(self, presence: Tensor, corners: Tensor) -> Tensors:
        """The chosen windows, each one's presence, and whether it lay in another."""
        reach = ops.array([cells * 3 // 4 for cells in self.window], "int32")
        covered, chosen, clues = ops.zeros_like(presence), [], []
        for _ in range(self._count):
            best = ops.argmax(presence - _LAST_RESORT * covered, axis=1)
            both = ops.stack([presence, ops.minimum(covered, 1)], axis=-1)
            clues.append(ops.take_along_axis(both, best[:, None, None], axis=1))
            chosen.append(best)
            distances = ops.abs(corners - ops.take(corners, best, axis=0)[:, None])
            covered = covered + self._wide(ops.all(distances <= reach, axis=-1))
        return ops.stack(chosen, axis=1), ops.concatenate(clues, axis=1)
