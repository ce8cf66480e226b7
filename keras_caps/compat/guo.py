"""The layer of Xifeng Guo's CapsNet-Keras."""

from typing import Any

import keras
from keras import ops

from keras_caps.backend import Tensor
from keras_caps.compat.base import StandIn
from keras_caps.ops.routings.dynamic import Dynamic

__all__ = ["CapsuleLayer"]


@keras.saving.register_keras_serializable("keras_caps", "GuoCapsuleLayer")
class CapsuleLayer(StandIn):
    """Stands in for Guo's `CapsuleLayer`: dynamic routing between squashed vectors.

    Its one weight is `W`, `[num_capsule, children, dim_capsule, child_dim]`.

    Args:
        num_capsule: The number of parents.
        dim_capsule: The size of a parent.
        routings: Rounds of routing.
        kernel_initializer: For `W`.

    Example:

    >>> from keras_caps.compat.guo import CapsuleLayer
    >>> tuple(CapsuleLayer(10, 16, routings=3)(np.ones((2, 32, 8))).shape)
    (2, 10, 16)
    """

    _arguments = (*StandIn._arguments, "kernel_initializer")

    def __init__(
        self,
        num_capsule: int,
        dim_capsule: int,
        routings: int = 3,
        kernel_initializer: Any = "glorot_uniform",
        **kwargs: Any,
    ) -> None:
        super().__init__(num_capsule, dim_capsule, routings, **kwargs)
        self.kernel_initializer = keras.initializers.get(kernel_initializer)

    def build(self, input_shape: Any) -> None:
        children, child_dim = self._sizes(input_shape)
        self.W = self.add_weight(
            shape=(self.num_capsule, children, self.dim_capsule, child_dim),
            initializer=self.kernel_initializer,
            name="W",
            autocast=False,
        )

    def call(
        self, inputs: Tensor, mask: Tensor | None = None, training: bool | None = None
    ) -> Tensor:
        kernel = ops.transpose(self._wide(self.W), (1, 3, 0, 2))
        algorithm = Dynamic(self.routings, 1.0)
        pose, length = self._route(algorithm, inputs, mask, training, kernel)
        return self._narrow(pose * ops.expand_dims(length, -1))
