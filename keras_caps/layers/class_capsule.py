import math
from typing import Any

from keras_caps.backend import Tensors
from keras_caps.layers import capsules, grid_masks
from keras_caps.layers.base import saveable
from keras_caps.layers.matrix_transform import MatrixTransform
from keras_caps.layers.routing import Routing
from keras_caps.layers.wrapper import Wrapper
from keras_caps.ops import checks
from keras_caps.ops.geometry import Grid


@saveable
class ClassCapsule(Wrapper):
    """Routes all the capsules of a grid to one set of parents.

    Capsules of one type share their transforms at every position, so the grid's size
    may vary.

    Args:
        routing: A routing layer, which sets the number of parents and their size.
        coordinate_addition: Add each child's position, `(index + 0.5) / size` along
            each axis, to its votes: to the top of the last column of a matrix pose,
            and otherwise to the first entries. Padding does not count towards `size`.
            By default, coordinates are added only for a routing that is as published,
            or that is your own.

    Input shape:
        Capsules `[batch, *grid, types, dim]` and `[batch, *grid, types]`.

    Output shape:
        Capsules `[batch, parents, dim]` and `[batch, parents]`.

    Example:

    >>> layer = keras_caps.ClassCapsule(keras_caps.EMRouting(5, 16, transform="matrix"))
    >>> tuple(layer(np.ones((2, 4, 4, 8, 16)))[0].shape)
    (2, 5, 16)

    Reference:
        Hinton, Sabour and Frosst, 2018: Matrix capsules with EM routing.
    """

    _arguments = ("routing", "coordinate_addition")

    def __init__(
        self,
        routing: Routing,
        *,
        coordinate_addition: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(routing, **kwargs)
        self.coordinate_addition = checks.one_of(
            "coordinate_addition", coordinate_addition, (True, False, None)
        )

    def _pose_shape(self, input_shape: Any) -> capsules.Shape:
        pose, _ = capsules.check_capsules(self, input_shape, None)
        if len(pose) < 4:
            raise ValueError(
                "ClassCapsule expects poses of shape [batch, *grid, types, dim]. With "
                f"no grid, use the routing layer by itself. Received: pose.shape={pose}"
            )
        return capsules.known_types(self, pose)

    def _geometry(self, rank: int) -> Grid:
        adds = self.coordinate_addition
        if adds is None:
            adds = self.routing.as_published
        entries = range(rank if adds else 0)
        if isinstance(self.routing.transform_layer, MatrixTransform):
            side = math.isqrt(self.routing.capsule_dim)
            return Grid(tuple((axis + 1) * side - 1 for axis in entries))
        return Grid(tuple(entries))

    def _describe(self, grid: list) -> None:
        self.routing.grid_positions = 1 if None in grid else math.prod(grid)

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        rank = len(self._pose_shape(input_shape)) - 3
        if any(x >= self.routing.capsule_dim for x in self._geometry(rank).entries):
            raise ValueError(
                f"Coordinate addition expects a pose with room for {rank} "
                f"coordinates. Received: capsule_dim={self.routing.capsule_dim}"
            )

    def call(
        self, inputs: Any, mask: Any = None, training: bool | None = None
    ) -> Tensors:
        grid = self._geometry_of(inputs)
        assert isinstance(grid, Grid)
        if grid.entries and (present := self._padding_mask(inputs, mask)) is not None:
            grid = grid_masks.PaddedGrid(grid.entries, present)
        return self._as_capsules(*self.routing.call_over(grid, inputs, mask, training))
