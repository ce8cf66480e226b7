"""Crops series of any length to a window of fixed length."""

from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops


@keras.saving.register_keras_serializable("keras_caps")
class LastSteps(keras.layers.Layer):
    """Keeps the last `steps` rows of each series, with zeros before a short one.

    All-zero rows at either end are padding, so a series gives the same window
    alone as in a padded batch.

    Args:
        steps: The window's length.
        carried: `(value channel, mask channel)` pairs. A variable among them that
            was measured only before the window counts as measured in its first row.

    Shapes: `[batch, time, channels]` to `[batch, steps, channels]`.
    """

    def __init__(
        self, steps: int, *, carried: Sequence[Sequence[int]] = (), **kwargs: Any
    ) -> None:
        super().__init__(**{"dtype": "float32"} | kwargs)
        if steps < 1:
            raise ValueError(f"`steps` must be at least 1. Received: steps={steps}")
        self.steps = steps
        self.input_spec = keras.InputSpec(ndim=3)
        self.carry(carried)

    def carry(self, pairs: Iterable[Iterable[int]]) -> None:
        self.carried = [[int(value), int(mask)] for value, mask in pairs]

    def call(self, series: Any) -> Any:
        # Row 0 becomes the padding that every step before the start points at.
        series = ops.pad(series, [[0, 0], [1, 0], [0, 0]])
        real = ops.cast(ops.any(ops.not_equal(series, 0), axis=-1), "int32")
        row = ops.cumsum(ops.ones_like(real), axis=1) - 1  # [batch, time]
        last = ops.max(row * real, axis=1, keepdims=True)
        rows = ops.maximum(last + ops.arange(1 - self.steps, 1, dtype="int32"), 0)
        # Whole rows of the flattened batch: far faster than `take_along_axis`.
        first = (ops.cumsum(ops.ones_like(last), axis=0) - 1) * ops.shape(series)[1]
        window = ops.take(ops.reshape(series, (-1, series.shape[-1])), first + rows, 0)
        if not self.carried:
            return window
        return self._carry_in(window, series, row[..., None], rows[:, :1, None])

    def _carry_in(self, window: Any, series: Any, row: Any, start: Any) -> Any:
        mask_of = np.full(series.shape[-1], -1, "int32")
        for value, mask in self.carried:
            mask_of[[value, mask]] = mask
        observed = ops.take(series, np.maximum(mask_of, 0), axis=-1) > 0
        observed = ops.logical_and(observed, mask_of >= 0)
        latest = ops.max(row * ops.cast(observed, "int32"), axis=1, keepdims=True)
        held = ops.where(ops.equal(row, latest), series, 0.0)
        early = ops.logical_and(latest > 0, latest < start)  # [batch, 1, channels]
        first = ops.where(early, ops.sum(held, axis=1, keepdims=True), window[:, :1])
        return ops.concatenate([first, window[:, 1:]], axis=1)

    def save_own_variables(self, store: Any) -> None:
        if self.carried:
            store["carried"] = np.array(self.carried)

    def load_own_variables(self, store: Any) -> None:
        # It goes with the weights, since those of version 0.1 were trained without.
        is_stored = "carried" in set(store.keys())
        self.carry(np.asarray(store["carried"]) if is_stored else ())

    def compute_output_shape(self, shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return (shape[0], self.steps, shape[2])

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"steps": self.steps, "carried": self.carried}
