from typing import Any

import keras
from keras import ops

from keras_caps.backend import Tensor
from keras_caps.layers.base import saveable


@saveable
class BlankPreservingNorm(keras.layers.BatchNormalization):
    """Batch normalisation and a ReLU, less what the two give for an input of zero.

    After convolutions without a bias, blank parts of an image then have no features,
    and so no say, however large they are. It takes `BatchNormalization`'s arguments.

    Example:

    >>> layer = keras_caps.models.BlankPreservingNorm(beta_initializer="ones")
    >>> float(keras.ops.max(layer(np.zeros((1, 4, 4, 8)))))
    0.0
    """

    def call(
        self, inputs: Tensor, training: bool | None = None, mask: Any = None
    ) -> Tensor:
        one_position = [1] * len(inputs.shape)
        one_position[self.axis] = inputs.shape[self.axis]
        blank = super().call(ops.zeros(one_position, inputs.dtype), training=False)
        return ops.relu(super().call(inputs, training, mask)) - ops.relu(blank)
