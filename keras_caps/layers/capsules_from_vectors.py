from typing import Any

from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.layers import capsules
from keras_caps.layers.base import CapsuleLayer, saveable
from keras_caps.ops import checks
from keras_caps.ops.vectors import (
    direction_and_length,
    saturated_length,
    squashed_length,
)

_SQUASHES = {"rational": squashed_length, "exponential": saturated_length}


@saveable
class CapsulesFromVectors(CapsuleLayer):
    """Splits squashed vectors into capsules: their directions and their lengths.

    CapsNet holds a capsule as one vector, whose length is the activation. The layers
    here would take that for a pose with activation 1, so put this layer between. It
    undoes `CapsulePose(weighted=True)` for poses of length 1.

    A zero or masked vector gets a zero pose and activation 0.

    Args:
        squash: For vectors that are not yet squashed, how a length becomes an
            activation: `"rational"` is CapsNet's `|s|^2 / (1 + |s|^2)`, and
            `"exponential"` is Efficient-CapsNet's `1 - exp(-|s|)`.

    Input shape:
        `[batch, ..., capsules, dim]`.

    Output shape:
        Capsules `[batch, ..., capsules, dim]` and `[batch, ..., capsules]`.

    Example:

    >>> pose, activation = keras_caps.CapsulesFromVectors()(np.array([[[0.3, 0.4]]]))
    >>> round(float(pose[0, 0, 0]), 4), round(float(activation[0, 0]), 4)
    (0.6, 0.5)

    Reference:
        Sabour, Frosst and Hinton, 2017: Dynamic routing between capsules.
    """

    _arguments = ("squash",)

    def __init__(self, *, squash: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.squash = checks.one_of("squash", squash, (None, *_SQUASHES))

    def build(self, input_shape: Any) -> None:
        self.compute_output_shape(input_shape)

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensors:
        self.compute_output_shape(capsules.shapes_of(inputs))
        vectors, _ = capsules.read_capsules(inputs, mask, self._wide_dtype)
        # Scaled down, a huge vector can be squared.
        scale = ops.stop_gradient(1 + ops.sum(ops.abs(vectors), -1, keepdims=True))
        pose, length = direction_and_length(vectors / scale, -1)
        length = ops.squeeze(length * scale, -1)
        if self.squash:
            # Both are 1 by then, and a longer vector could not be squared.
            longest = ops.full_like(length, 1e9)
            length = _SQUASHES[self.squash](ops.where(length > 1e9, longest, length))
        return self._as_capsules(pose, length)

    def compute_output_shape(self, input_shape: Any) -> tuple:
        if not capsules.is_lone(input_shape) or len(input_shape) < 3:
            raise ValueError(
                "CapsulesFromVectors expects one tensor of vectors, of shape [batch, "
                f"..., capsules, dim]. Received: input_shape={input_shape}"
            )
        return capsules.check_capsules(self, input_shape, None)
