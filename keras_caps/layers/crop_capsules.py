from typing import Any

from keras import ops

from keras_caps.backend import Tensors
from keras_caps.layers import capsules, grid_masks
from keras_caps.layers.base import saveable
from keras_caps.layers.merge import Merge


@saveable
class CropCapsules(Merge):
    """Crops one grid of capsules to the size of another, for a skip connection.

    A stride of 2 turns a side of 9 into 5, and upsampling turns that into 10. This
    drops the extra positions, which are the last along each axis. The result has the
    second grid's mask.

    Input shape:
        A list of two sets of capsules, `[batch, *grid, types, dim]` and
        `[batch, *grid, types]`: the set to crop, and one whose grid is no larger.

    Output shape:
        The first set, on the second's grid.

    Example:

    >>> upsampled, fine = np.ones((2, 10, 10, 4, 8)), np.ones((2, 9, 9, 2, 8))
    >>> tuple(keras_caps.CropCapsules()([upsampled, fine])[0].shape)
    (2, 9, 9, 4, 8)
    """

    def _check_poses(self, poses: list[capsules.Shape]) -> None:
        fits = len(poses) == 2 and len(poses[0]) == len(poses[1]) > 3
        if not fits or any(
            isinstance(have, int) and isinstance(want, int) and have < want
            for have, want in zip(poses[0][1:-2], poses[1][1:-2], strict=True)
        ):
            raise ValueError(
                "CropCapsules expects two grids of capsules with as many axes, of "
                f"which the first is no smaller. Received: poses of {poses}"
            )

    def call(self, inputs: Any, mask: Any = None) -> Tensors:
        (pose, activation), (_, other) = self._read(inputs, mask)
        kept = slice(None), *map(slice, ops.shape(other)[1:-1])
        present = grid_masks.positions(inputs[1], mask[1] if mask else None)
        return self._as_capsules(
            *(capsules.zero_where_masked(x[kept], present) for x in (pose, activation))
        )

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        mask = previous_mask[1] if previous_mask else None
        return grid_masks.of_capsules(grid_masks.positions(inputs[1], mask))

    def compute_output_shape(self, input_shape: Any) -> tuple:
        first, second = self._pose_shapes(input_shape)
        shape = first[0], *second[1:-2], *first[-2:]
        return shape, shape[:-1]
