import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_caps.backend import Tensor
from keras_caps.layers.base import saveable


@saveable
class BandedConv2D(keras.layers.Conv2D):
    """A "valid" `Conv2D` of stride 1, computed as a product with a banded matrix.

    For a large kernel on a small image of one channel that is several times faster
    on a CPU, where copying out each patch costs more than the arithmetic.
    """

    def convolution_op(self, inputs: Tensor, kernel: Any) -> Tensor:
        _, rows, columns, channels = inputs.shape
        height, width, _, filters = kernel.shape
        new_rows, new_columns = rows - height + 1, columns - width + 1
        # A narrow tile of the output reads few columns, so its band has few zeros.
        tile = math.gcd(new_columns, 4)
        span = width + tile - 1
        offset, column, start = np.ogrid[:width, :span, :tile]
        band = ops.convert_to_tensor(1.0 * (column == start + offset), inputs.dtype)
        matrix = ops.einsum("hwcf,wxs->hxcsf", kernel, band)
        lines = ops.reshape(inputs, (-1, rows, columns * channels))
        starts = range(0, new_columns * channels, tile * channels)
        tiles = ops.stack([lines[..., at : at + span * channels] for at in starts], 2)
        strips = ops.concatenate([tiles[:, i : i + new_rows] for i in range(height)], 3)
        depth = height * span * channels
        outputs = ops.reshape(strips, (-1, depth)) @ ops.reshape(matrix, (depth, -1))
        return ops.reshape(outputs, (-1, new_rows, new_columns, filters))
