"""Crops series of any length to a window of fixed length."""

from typing import Any

import keras
from keras import ops


@keras.saving.register_keras_serializable("keras_caps")
class LastSteps(keras.layers.Layer):
    """Keeps the last `steps` rows of each series, with zeros before a short one.

    All-zero rows at either end are padding, so a series gives the same window
    alone as in a padded batch.

    Shapes: `[batch, time, channels]` to `[batch, steps, channels]`.
    """

    def __init__(self, steps: int, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32"} | kwargs)
        if steps < 1:
            raise ValueError(f"`steps` must be at least 1. Received: steps={steps}")
        self.steps = steps
        self.input_spec = keras.InputSpec(ndim=3)

    def call(self, series: Any) -> Any:
        # Row 0 becomes the padding that every step before the start points at.
        series = ops.pad(series, [[0, 0], [1, 0], [0, 0]])
        real = ops.cast(ops.any(ops.not_equal(series, 0), axis=-1), "int32")
        row = ops.cumsum(ops.ones_like(real), axis=1) - 1  # [batch, time]
        last = ops.max(row * real, axis=1, keepdims=True)
        rows = ops.maximum(last + ops.arange(1 - self.steps, 1, dtype="int32"), 0)
        # Whole rows of the flattened batch: far faster than `take_along_axis`.
        first = (ops.cumsum(ops.ones_like(last), axis=0) - 1) * ops.shape(series)[1]
        return ops.take(ops.reshape(series, (-1, series.shape[-1])), first + rows, 0)

    def compute_output_shape(self, shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return (shape[0], self.steps, shape[2])

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"steps": self.steps}
