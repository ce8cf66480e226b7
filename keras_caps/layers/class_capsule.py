import math
from typing import Any

from keras import ops

from keras_caps.layers import capsules
from keras_caps.layers.base import CapsuleLayer, saveable
from keras_caps.layers.matrix_transform import MatrixTransform
from keras_caps.layers.routing import Routing, check_wrapped
from keras_caps.ops import checks
from keras_caps.ops.backend import Tensor, Tensors
from keras_caps.ops.transforms import Shifted


@saveable
class ClassCapsule(CapsuleLayer):
    """Routes all the capsules of a grid to one set of parents.

    Capsules of one type share their transforms at every position, so the grid's size
    may vary.

    Args:
        routing: A routing layer, which sets the number of parents and their size.
        coordinate_addition: Add each child's position, `(index + 0.5) / size` along
            each axis, to its votes: to the top of the last column of a matrix pose,
            and otherwise to the first entries.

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
        self, routing: Routing, *, coordinate_addition: bool = True, **kwargs: Any
    ) -> None:
        kwargs.setdefault("dtype", check_wrapped(routing).dtype_policy)
        super().__init__(**kwargs)
        self.routing = routing
        self.routing._follow(self)
        self.coordinate_addition = checks.one_of(
            "coordinate_addition", coordinate_addition, (True, False)
        )

    def _pose_shape(self, input_shape: Any) -> capsules.Shape:
        pose, _ = capsules.check_capsules(self, input_shape, None)
        if len(pose) < 4:
            raise ValueError(
                "ClassCapsule expects poses of shape [batch, *grid, types, dim]. With "
                f"no grid, use the routing layer by itself. Received: pose.shape={pose}"
            )
        return capsules.known_types(self, pose)

    def build(self, input_shape: Any) -> None:
        _, *grid, types, dim = self._pose_shape(input_shape)
        if not self.routing.built:
            self.routing._positions = 1 if None in grid else math.prod(grid)
            self.routing.build((None, types, dim))
        if self.coordinate_addition and (
            self._coordinate_entry(len(grid) - 1) >= self.routing.capsule_dim
        ):
            raise ValueError(
                f"Coordinate addition expects a pose with room for {len(grid)} "
                f"coordinates. Received: capsule_dim={self.routing.capsule_dim}"
            )

    def _coordinate_entry(self, axis: int) -> int:
        if isinstance(self.routing.transform_layer, MatrixTransform):
            return (axis + 1) * math.isqrt(self.routing.capsule_dim) - 1
        return axis

    def _coordinates(self, grid: list, types: int) -> Tensor:
        """What is added to the votes, `[positions * types, dim]`."""
        dtype, dim = self._wide_dtype, self.routing.capsule_dim
        position = ops.arange(math.prod(grid) * types) // types
        total = 0
        for axis, size in enumerate(grid):
            index = position // math.prod(grid[axis + 1 :]) % size
            centre = (ops.cast(index, dtype) + 0.5) / ops.cast(size, dtype)
            entry = ops.eye(dim, dtype=dtype)[self._coordinate_entry(axis)]
            total = total + centre[:, None] * entry
        return total

    def call(
        self, inputs: Any, mask: Any = None, training: bool | None = None
    ) -> Tensors:
        self._pose_shape(capsules.shapes_of(inputs))
        routing = self.routing
        pose, activation = capsules.read_capsules(inputs, mask, self._wide_dtype)
        batch, *grid, types, dim = ops.shape(pose)
        positions = math.prod(grid)
        children = positions * types

        if fused := routing._fused_transform(types, dim):
            vote, weights = fused
            weights = tuple(
                ops.reshape(
                    ops.broadcast_to(w, (positions, *w.shape)), (children, *w.shape[1:])
                )
                for w in weights
            )
            if self.coordinate_addition:
                vote, weights = (
                    Shifted(vote),
                    (*weights, self._coordinates(grid, types)),
                )
            pose = ops.reshape(pose, (batch, children, dim))
            activation = ops.reshape(activation, (batch, children))
            return self._narrow(
                *routing._run(pose, activation, training, vote, weights)
            )

        votes, activation = routing._call_transform(
            ops.reshape(pose, (-1, types, dim)), ops.reshape(activation, (-1, types))
        )
        parents, dim = routing.num_capsules, routing.capsule_dim
        votes = ops.reshape(votes, (batch, positions, parents, types, dim))
        votes = ops.reshape(ops.swapaxes(votes, 1, 2), (batch, parents, children, dim))
        if self.coordinate_addition:
            votes = votes + self._coordinates(grid, types)
        activation = ops.reshape(activation, (batch, children))
        return self._narrow(*routing._run(votes, activation, training))

    def compute_output_shape(self, input_shape: Any) -> tuple:
        batch, *axes, _ = self._pose_shape(input_shape)
        children = None if None in axes else math.prod(axes)
        return self.routing._output_shapes((batch,), children)
