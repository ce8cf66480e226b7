from typing import Any

import keras
from keras import ops

from keras_caps.backend import Tensor
from keras_caps.layers.base import saveable


@saveable
class Occlusion(keras.layers.Layer):
    """Stacks the capsules' drawings, with the more active in front.

    A pixel's group is `k` in proportion to `z_k * prod(1 - z_j)`, over the capsules
    `j` in front of `k`. So two capsules that draw the same shape do not split it.

    Call arguments:
        logits: Of the drawings `z`, `[batch, capsules, pixels]`.
        activation: `[batch, capsules]`.

    Returns:
        The group probabilities and the drawings, both in the shape of `logits`.
    """

    def call(self, logits: Tensor, activation: Tensor) -> tuple[Tensor, Tensor]:
        drawings = ops.sigmoid(logits)
        in_front = ops.cast(activation[:, None] > activation[..., None], logits.dtype)
        # The floors keep every pixel's total above zero.
        visible = (drawings + 1e-6) * ops.exp(in_front @ ops.log(1 + 1e-4 - drawings))
        return visible * (1 / ops.sum(visible, axis=1, keepdims=True)), drawings

    def compute_output_shape(self, logits_shape: Any) -> tuple:
        return logits_shape, logits_shape
