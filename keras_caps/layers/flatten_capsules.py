import math
from typing import Any

from keras import ops

from keras_caps.backend import Tensors
from keras_caps.layers.any_capsules import AnyCapsulesLayer
from keras_caps.layers.base import saveable


@saveable
class FlattenCapsules(AnyCapsulesLayer):
    """Lists convolutional capsules along one axis, for a dense routing layer.

    Each position then gets its own transforms, as in CapsNet. `ClassCapsule` shares
    them between positions instead.

    Input shape:
        Capsules `[batch, ..., types, dim]` and `[batch, ..., types]`.

    Output shape:
        Capsules `[batch, positions * types, dim]` and `[batch, positions * types]`.

    Example:

    >>> tuple(keras_caps.FlattenCapsules()(np.ones((2, 6, 6, 32, 8)))[0].shape)
    (2, 1152, 8)
    """

    def call(self, inputs: Any, mask: Any = None) -> Tensors:
        pose, activation = self._read(inputs, mask)
        batch, *axes, dim = ops.shape(pose)
        shape = batch, math.prod(axes)
        return self._as_capsules(
            ops.reshape(pose, (*shape, dim)), ops.reshape(activation, shape)
        )

    def compute_output_shape(self, input_shape: Any) -> tuple:
        batch, *axes, dim = self._shapes(input_shape)[0]
        count = None if None in axes else math.prod(axes)
        return (batch, count, dim), (batch, count)
