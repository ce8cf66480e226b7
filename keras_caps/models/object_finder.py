import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.layers import ClassCapsule, SpectralCapsule
from keras_caps.layers.base import saveable
from keras_caps.models.finder import TINY, Finder, Findings
from keras_caps.models.position_pooling import PositionPooling


@saveable
class ObjectFinder(Finder):
    """Has a head that learns from single objects recognise several, by routing twice.

    In training it gives the head's scores. Otherwise the couplings of that first pass
    place `most_objects` windows, each on the most support that the earlier ones leave.
    The head then routes each window alone, and names its best class not yet named.

    That class's score weighs four clues by `calibration`: its logit, how far that is
    behind the window's best, and the logs of the support and of the squared activations
    that were left in the window.
    `keras_caps.experiments.train_several_objects` fits it, so that a score of 0.5 or
    more means present. A class that no window names scores 0.

    Args:
        head: A `ClassCapsule` whose routing has `return_couplings=True`.
        window: The rows and columns of capsules that one object covers.
        most_objects: The number of windows, and so the most classes that it finds.

    Input shape:
        Capsules `[batch, rows, columns, types, dim]` and their activations.

    Output shape:
        Scores from 0 to 1, `[batch, classes]`.

    Example:

    >>> routing = keras_caps.SpectralCapsule(10, 8, return_couplings=True)
    >>> head = keras_caps.ClassCapsule(routing, coordinate_addition=False)
    >>> capsules = np.ones((2, 14, 7, 4, 8)), np.ones((2, 14, 7, 4))
    >>> tuple(keras_caps.models.ObjectFinder(head, (7, 7))(capsules).shape)
    (2, 10)
    """

    _arguments = ("head", "window", "most_objects")

    def __init__(
        self,
        head: keras.layers.Layer,
        window: Sequence[int],
        *,
        most_objects: int = 6,
        **kwargs: Any,
    ) -> None:
        if isinstance(head, PositionPooling):
            classes = head.classes
        elif isinstance(head, ClassCapsule) and head.routing.return_couplings:
            classes = head.routing.num_capsules
        else:
            raise ValueError(
                "Expected `head` to be a `ClassCapsule` whose routing has "
                f"`return_couplings=True`. Received: head={head!r}"
            )
        super().__init__(classes, window, most_objects, **kwargs)
        self.head = head
        self._training_calls = 0

    def build(self, input_shape: Any) -> None:
        if isinstance(self.head, ClassCapsule):
            ranks = [len(s) for s in input_shape if isinstance(s, Sequence)]
            if ranks != [5, 4]:
                raise ValueError(
                    "ObjectFinder expects capsules `[batch, rows, columns, types, dim]`"
                    f" and their activations. Received: input_shape={input_shape}"
                )
        if not self.head.built:
            self.head.build(input_shape)
        super().build(input_shape)

    def call(self, inputs: Any, training: bool | None = None) -> Tensor:
        if not training:
            return self.examine(inputs).scores
        if isinstance(self.head, PositionPooling):
            return self.head(inputs)[0]
        # Training has no use for the couplings, which cost as much as the routing.
        # Several devices' calls overlap, so only the last one puts them back.
        self._training_calls += 1
        self.head.routing.return_couplings = False
        try:
            return self._wide(self.head(inputs, training=True)[1])
        finally:
            self._training_calls -= 1
            self.head.routing.return_couplings = not self._training_calls

    def examine(self, inputs: Any) -> Findings:
        inputs = keras.tree.map_structure(ops.convert_to_tensor, inputs)
        first_pass, shares = self._first_pass(inputs)
        squares = ops.square(self._wide(keras.tree.flatten(inputs)[-1]))
        corners, left = self._place(
            shares * first_pass[:, None, None], ops.sum(squares, -1, keepdims=True)
        )
        windows = keras.tree.map_structure(lambda x: self._cut(x, corners), inputs)
        second_pass = self._wide(self.head(windows, training=False)[-2])
        second_pass = ops.reshape(second_pass, (-1, self._count, self._classes))
        place_clues = ops.log(left + TINY)
        return self._findings(first_pass, shares, corners, second_pass, place_clues)

    def _first_pass(self, inputs: Any) -> Tensors:
        *_, scores, support = map(self._wide, self.head(inputs, training=False))
        last = self._wide(keras.tree.flatten(inputs)[-1])
        batch, rows, columns, types = ops.shape(last)
        if isinstance(self.head, ClassCapsule):
            support = ops.reshape(support, (batch, self._classes, rows, columns, types))
            if not isinstance(self.head.routing, SpectralCapsule):
                # Where parents compete, even an absent child has couplings.
                support = support * last[:, None]
            support = ops.sum(support, axis=-1)
        support = ops.reshape(support, (batch, self._classes, rows, columns))
        shares = support / (ops.sum(support, axis=(2, 3), keepdims=True) + TINY)
        return scores, ops.transpose(shares, (0, 2, 3, 1))

    def _padded(self, x: Tensor) -> Tensor:
        """With room for a window that starts at any position."""
        ends = [(0, size - 1) for size in self.window]
        return ops.pad(x, [(0, 0), *ends, *[(0, 0)] * (len(x.shape) - 3)])

    def _place(self, support: Tensor, energy: Tensor) -> Tensors:
        """The windows' corners, and the support and energy that each had left."""
        batch, rows, columns, _ = ops.shape(support)
        height, width = self.window
        corners, left = [], []
        for _ in range(self._count):
            means = ops.average_pool(
                self._padded(support), self.window, 1, data_format="channels_last"
            )
            means = ops.reshape(ops.max(means, axis=-1), (batch, rows * columns))
            best = ops.cast(ops.argmax(means, axis=1), "int32")
            row, column = best // columns, best % columns
            down = ops.arange(rows, dtype="int32") - row[:, None]
            across = ops.arange(columns, dtype="int32") - column[:, None]
            inside = ops.logical_and(
                ops.logical_and(down >= 0, down < height)[:, :, None, None],
                ops.logical_and(across >= 0, across < width)[:, None, :, None],
            )
            inside = ops.cast(inside, support.dtype)
            most = ops.max(means, axis=1) * math.prod(self.window)
            corners.append(ops.stack([row, column], axis=-1))
            left.append(ops.stack([most, ops.sum(energy * inside, (1, 2, 3))], axis=-1))
            support, energy = support * (1 - inside), energy * (1 - inside)
        return ops.stack(corners, axis=1), ops.stack(left, axis=1)

    def _cut(self, x: Tensor, corners: Tensor) -> Tensor:
        """`[batch * windows, *window, ...]`."""
        rest, x = tuple(x.shape[3:]), self._padded(x)
        batch, rows, columns, *_ = ops.shape(x)
        height, width = (ops.arange(size, dtype="int32") for size in self.window)
        first_row = ops.arange(batch, dtype="int32")[:, None] * rows + corners[..., 0]
        index = (first_row[..., None, None] + height[:, None]) * columns
        index = index + corners[..., 1, None, None] + width
        cut = ops.take(ops.reshape(x, (-1, *rest)), ops.reshape(index, (-1,)), axis=0)
        return ops.reshape(cut, (-1, *self.window, *rest))
