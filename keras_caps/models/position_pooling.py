from typing import Any

from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.layers.base import CapsuleLayer, saveable
from keras_caps.ops import checks

POOLINGS = ("max", "average", "attention", "evidence", "vote")
_TINY = 1e-12


def logits_per_position(pooling: str, classes: int) -> int:
    return {"attention": 2 * classes, "vote": classes + 1}.get(pooling, classes)


@saveable
class PositionPooling(CapsuleLayer):
    """The controls for class capsules: logits `z` at each position, pooled.

    A class's score is `sigmoid(sharpness * (pooled - b))`. As with capsules, a position
    counts by its features' squashed length, so that a blank one has no say.

    Args:
        pooling: `"max"` or `"average"` of `z`; `"attention"`, its mean under each
            class's own softmax over positions; `"evidence"`, the log of the sum of
            `softplus(z)`; or `"vote"`, the log of the sum of each position's softmax
            over the classes and "none".
        classes: The number of classes.
        positions: How many an object covers. Sums are divided by this and not by the
            image's, so that one object does not dilute another.
        sharpness: As `eta` is for spectral capsules.

    Input shape:
        Features `[batch, rows, columns, channels]`.

    Output shape:
        Scores `[batch, classes]`, and what each position adds to each,
        `[batch, classes, rows * columns]`.
    """

    _arguments = ("pooling", "classes", "positions", "sharpness")

    def __init__(
        self,
        pooling: str,
        classes: int,
        positions: int,
        sharpness: float,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.pooling = checks.one_of("pooling", pooling, POOLINGS)
        self.classes = checks.positive_int("classes", classes)
        self.positions = checks.positive_int("positions", positions)
        self.sharpness = checks.positive_number("sharpness", sharpness)

    def build(self, input_shape: Any) -> None:
        width = logits_per_position(self.pooling, self.classes)
        self.kernel, self.bias, self.threshold = (
            self.add_weight(name=name, shape=shape, initializer=start, autocast=False)
            for name, shape, start in [
                ("kernel", (input_shape[-1], width), "glorot_uniform"),
                ("bias", (width,), "zeros"),
                ("threshold", (self.classes,), "ones"),
            ]
        )

    def call(self, features: Tensor) -> Tensors:
        batch, rows, columns, channels = ops.shape(features)
        features = ops.reshape(self._wide(features), (batch, rows * columns, channels))
        squared = ops.sum(features * features, axis=-1, keepdims=True)
        logits = ops.matmul(features, self.kernel) + self.bias
        pooled, support = self._pool(logits, squared / (1 + squared))
        scores = ops.sigmoid(self.sharpness * (pooled - self.threshold))
        return scores, ops.swapaxes(support, 1, 2)

    def _pool(self, logits: Tensor, presence: Tensor) -> Tensors:
        """From `[batch, positions, logits]` and `[batch, positions, 1]`."""
        if self.pooling == "average":
            parts = logits * presence / self.positions
            return ops.sum(parts, axis=1), ops.relu(parts)
        if self.pooling == "max":
            logits = logits + ops.log(presence + _TINY)
            return ops.max(logits, axis=1), ops.softmax(logits, axis=1)
        if self.pooling == "attention":
            values, keys = ops.split(logits, 2, axis=-1)
            weights = ops.softmax(keys + ops.log(presence + _TINY), axis=1)
            return ops.sum(weights * values, axis=1), weights
        if self.pooling == "evidence":
            parts = ops.softplus(logits)
        else:
            parts = ops.softmax(logits, axis=-1)[..., :-1] * self.classes
        parts = parts * presence / self.positions
        return ops.log(ops.sum(parts, axis=1) + _TINY), parts

    def compute_output_shape(self, input_shape: Any) -> tuple:
        batch, rows, columns, _ = input_shape
        positions = rows and columns and rows * columns
        return (batch, self.classes), (batch, self.classes, positions)
