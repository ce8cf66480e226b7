import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.layers import ClassCapsule, SpectralCapsule
from keras_caps.layers.base import CapsuleLayer, saveable
from keras_caps.models.position_pooling import PositionPooling
from keras_caps.ops import checks

_TINY = 1e-6
# The clues' weights before they are fitted.
UNFITTED = 1.0, -1.0, 1.0, 0.0


class Findings(NamedTuple):
    """What `ObjectFinder` works out on the way to its `scores`."""

    scores: Tensor  # [batch, classes]
    first_pass: Tensor  # [batch, classes]: the head's scores for the whole image
    shares: Tensor  # [batch, rows, columns, classes]: what those rest on
    corners: Tensor  # [batch, windows, 2]: each window's first row and column
    classes: Tensor  # [batch, windows]
    clues: Tensor  # [batch, windows, 4]: what `calibration` weighs


@saveable
class ObjectFinder(CapsuleLayer):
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
        super().__init__(**kwargs)
        if isinstance(head, PositionPooling):
            self._classes = head.classes
        elif isinstance(head, ClassCapsule) and head.routing.return_couplings:
            self._classes = head.routing.num_capsules
        else:
            raise ValueError(
                "Expected `head` to be a `ClassCapsule` whose routing has "
                f"`return_couplings=True`. Received: head={head!r}"
            )
        if not isinstance(window, Sequence) or len(window) != 2:
            raise ValueError(
                f"Expected `window` to be (rows, columns). Received: window={window!r}"
            )
        self.head = head
        self.window = tuple(checks.positive_int("window", size) for size in window)
        self.most_objects = checks.positive_int("most_objects", most_objects)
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
        # A weight for each clue, and a bias.
        self.calibration = self.add_weight(
            name="calibration",
            shape=(5,),
            initializer=lambda _, dtype: ops.array([*UNFITTED, 0], dtype),
            trainable=False,
            autocast=False,
        )

    def call(self, inputs: Any, training: bool | None = None) -> Tensor:
        if not training:
            return self._examine(inputs).scores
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

    def _examine(self, inputs: Any) -> Findings:
        inputs = keras.tree.map_structure(ops.convert_to_tensor, inputs)
        first_pass, shares = self._first_pass(inputs)
        squares = ops.square(self._wide(keras.tree.flatten(inputs)[-1]))
        corners, left = self._place(
            shares * first_pass[:, None, None], ops.sum(squares, -1, keepdims=True)
        )
        windows = keras.tree.map_structure(lambda x: self._cut(x, corners), inputs)
        second_pass = self._wide(self.head(windows, training=False)[-2])
        second_pass = ops.reshape(second_pass, (-1, self._count, self._classes))
        named = self._name(second_pass)
        logits = ops.log(second_pass + _TINY) - ops.log(1 - second_pass + _TINY)
        own = ops.sum(named * logits, axis=-1, keepdims=True)
        behind = ops.max(logits, axis=-1, keepdims=True) - own
        clues = ops.concatenate([own, behind, ops.log(left + _TINY)], axis=-1)
        weighed = ops.sum(clues * self.calibration[:4], -1, True) + self.calibration[4]
        scores = ops.sum(named * ops.sigmoid(weighed), axis=1)
        classes = ops.argmax(named, axis=-1)
        return Findings(scores, first_pass, shares, corners, classes, clues)

    @property
    def _count(self) -> int:
        return min(self.most_objects, self._classes)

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
        shares = support / (ops.sum(support, axis=(2, 3), keepdims=True) + _TINY)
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
