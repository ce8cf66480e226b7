import math
from typing import Any

from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.layers import capsules, grid_masks
from keras_caps.layers.any_capsules import AnyCapsulesLayer
from keras_caps.layers.base import saveable
from keras_caps.layers.windowed import Sizes
from keras_caps.ops import checks


def _repeat(x: Tensor, sizes: tuple[int, ...]) -> Tensor:
    """Along the axes after the batch. `ops.repeat` is no built-in op of LiteRT."""
    shape = list(ops.shape(x))
    for axis, size in enumerate(sizes, 1):
        x = ops.reshape(x, (math.prod(shape[: axis + 1]), math.prod(shape[axis + 1 :])))
        x = ops.tile(x, (1, size))
        shape[axis] = shape[axis] * size
    return ops.reshape(x, shape)


@saveable
class UpsampleCapsules(AnyCapsulesLayer):
    """Enlarges a grid of capsules, by repeating each position.

    With a capsule convolution after it, it does the job of a transposed convolution.

    Args:
        size: The factor: an integer, or one for each axis of the grid.

    Input shape:
        Capsules `[batch, *grid, types, dim]` and `[batch, *grid, types]`.

    Output shape:
        The same, with each side of the grid multiplied.

    Example:

    >>> tuple(keras_caps.UpsampleCapsules()(np.ones((2, 7, 5, 4, 8)))[0].shape)
    (2, 14, 10, 4, 8)
    """

    _arguments = ("size",)

    def __init__(self, size: Sizes = 2, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.size: Sizes = (
            tuple(checks.positive_int("size", one) for one in size)
            if isinstance(size, tuple | list)
            else checks.positive_int("size", size)
        )

    def _sizes(self, pose: capsules.Shape) -> tuple[int, ...]:
        rank = len(pose) - 3
        sizes = (self.size,) * rank if isinstance(self.size, int) else tuple(self.size)
        if not rank or len(sizes) != rank:
            raise ValueError(
                "UpsampleCapsules expects poses of shape [batch, *grid, types, dim], "
                f"with a grid that suits size={self.size}. Received: pose.shape={pose}"
            )
        return sizes

    def call(self, inputs: Any, mask: Any = None) -> Tensors:
        pose, activation = self._read(inputs, mask)
        sizes = self._sizes(tuple(pose.shape))
        return self._as_capsules(_repeat(pose, sizes), _repeat(activation, sizes))

    def compute_output_shape(self, input_shape: Any) -> tuple:
        batch, *grid, types, dim = pose = self._shapes(input_shape)[0]
        grid = [n and n * k for n, k in zip(grid, self._sizes(pose), strict=True)]
        return (batch, *grid, types, dim), (batch, *grid, types)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        present = grid_masks.positions(inputs, previous_mask)
        if present is None:
            return None
        for axis, size in enumerate(self._sizes((*present.shape, None, None)), 1):
            present = ops.repeat(present, size, axis=axis)
        return grid_masks.of_capsules(present)
