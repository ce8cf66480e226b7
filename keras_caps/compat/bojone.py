"""The layer of bojone/Capsule, in its form since March 2018."""

import keras
from keras import ops

from keras_caps.backend import Tensor
from keras_caps.compat.base import TextStandIn

__all__ = ["Capsule"]


@keras.saving.register_keras_serializable("keras_caps", "BojoneCapsule")
class Capsule(TextStandIn):
    """Stands in for bojone's `Capsule`, whose lengths are `|s|^2 / (0.5 + |s|^2)`.

    Its arguments, weight and masks are those of `keras_caps.compat.kaggle.Capsule`.

    Example:

    >>> from keras_caps.compat.bojone import Capsule
    >>> tuple(Capsule(10, 16, 3)(np.ones((2, 30, 64))).shape)
    (2, 10, 16)
    """

    def call(
        self, inputs: Tensor, mask: Tensor | None = None, training: bool | None = None
    ) -> Tensor:
        pose, activation = self._parents(inputs, mask, training)
        if pose.shape[0] == 0:  # Keras takes no maximum of an empty tensor.
            return self._narrow(pose)
        # The activation is `|s| * unit`, where `unit` is `1 / (1 + max |s|)`.
        unit = 1 - ops.max(activation, axis=1, keepdims=True)
        squared = activation * activation
        length = squared / (0.5 * unit * unit + squared + 1e-30)
        return self._narrow(pose * ops.expand_dims(length, -1))
