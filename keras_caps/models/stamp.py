from typing import Any

import keras
import numpy as np
from keras import ops

from keras_caps.backend import Tensor
from keras_caps.layers.base import saveable


@saveable
class Stamp(keras.layers.Layer):
    """Draws one small picture at one place on a square canvas.

    From its input it picks a row and a column, each by a softmax, and mixes a picture
    from learned parts. So it can draw a compact thing anywhere, but never two things.

    Args:
        side: The side of the canvas.
        window: The side of the picture.
        parts: The number of learned parts.

    Input shape:
        `[batch, capsules, features]`.

    Output shape:
        `[batch, capsules, side * side]`.
    """

    def __init__(self, side: int, window: int, parts: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.side, self.window, self.parts = side, window, parts
        self.choices = keras.layers.Dense(2 * side + parts, dtype=self.dtype_policy)

    def build(self, input_shape: Any) -> None:
        self.choices.build(input_shape)
        along = np.linspace(-1, 1, self.window)
        blob = np.exp(-2 * (along[:, None] ** 2 + along**2)).ravel()

        def blob_times(factor: Tensor, dtype: str) -> Tensor:
            return ops.cast(factor, dtype) * ops.convert_to_tensor(blob, dtype)

        # Starting as a blob keeps the pictures centred in their window.
        self.base = self.add_weight(
            name="base",
            shape=blob.shape,
            initializer=lambda shape, dtype: blob_times(0.7, dtype),
        )
        self.part_pictures = self.add_weight(
            name="part_pictures",
            shape=(self.parts, blob.size),
            initializer=lambda shape, dtype: blob_times(
                keras.random.normal(shape, stddev=0.15), dtype
            ),
        )

    def call(self, inputs: Tensor) -> Tensor:
        side, window = self.side, self.window
        choices = self.choices(ops.reshape(inputs, (-1, inputs.shape[-1])))
        # lands[centre, pixel, offset]: where the picture's offset falls on the canvas.
        centre, pixel, offset = np.ogrid[:side, :side, :window]
        lands = (pixel == centre + offset - window // 2).reshape(side, -1)
        lands = ops.convert_to_tensor(lands.astype("float32"), choices.dtype)
        rows, columns = (
            ops.reshape(
                ops.softmax(choices[:, at : at + side]) @ lands, (-1, side, window)
            )
            for at in (0, side)
        )
        picture = ops.matmul(choices[:, 2 * side :], self.part_pictures) + self.base
        picture = ops.reshape(picture, (-1, window, window))
        canvas = ops.einsum("brj,bcj->brc", rows @ picture, columns)
        return ops.reshape(canvas, (-1, inputs.shape[1], side * side))

    def compute_output_shape(self, input_shape: Any) -> tuple:
        return (*input_shape[:-1], self.side * self.side)

    def get_config(self) -> dict[str, Any]:
        sizes = {"side": self.side, "window": self.window, "parts": self.parts}
        return super().get_config() | sizes
