"""What the layers that apply a routing layer to a grid share."""

import math
from typing import Any

from keras_caps.backend import Tensor
from keras_caps.layers import capsules, grid_masks
from keras_caps.layers.base import CapsuleLayer
from keras_caps.layers.routing import Routing
from keras_caps.ops.geometry import Geometry, Window


class Wrapper(CapsuleLayer):
    def __init__(self, routing: Routing, **kwargs: Any) -> None:
        if not isinstance(routing, Routing):
            raise ValueError(
                "Expected `routing` to be a routing layer, such as `EMRouting(8, 16)`. "
                f"Received: routing={routing!r}"
            )
        kwargs.setdefault("dtype", routing.dtype_policy)
        super().__init__(**kwargs)
        self.routing = routing
        if not routing.built:
            routing.dtype_policy = self.dtype_policy
        if not self.trainable:
            routing.trainable = False

    def _pose_shape(self, input_shape: Any) -> capsules.Shape:
        """`[batch, *grid, types, dim]`, once it is checked."""
        raise NotImplementedError

    def _geometry(self, rank: int) -> Geometry:
        raise NotImplementedError

    def _describe(self, grid: list) -> None:
        """Tells the routing, before it is built, what its initial scale depends on."""
        raise NotImplementedError

    def build(self, input_shape: Any) -> None:
        _, *grid, types, dim = self._pose_shape(input_shape)
        if not self.routing.built:
            self._describe(grid)
            self.routing.build((None, self._geometry(len(grid)).transforms(types), dim))

    def _geometry_of(self, inputs: Any) -> Geometry:
        return self._geometry(len(self._pose_shape(capsules.shapes_of(inputs))) - 3)

    def _padding_mask(self, inputs: Any, mask: Any) -> Tensor | None:
        """The papers' layers take padding for positions with no capsule in them."""
        return None if self.routing.as_published else grid_masks.positions(inputs, mask)

    def compute_output_shape(self, input_shape: Any) -> tuple:
        batch, *grid, types, dim = self._pose_shape(input_shape)
        geometry = self._geometry(len(grid))
        children: int | None = geometry.transforms(types)
        if not isinstance(geometry, Window):
            children = None if None in grid else math.prod(grid) * types
        leading = batch, *geometry.output_grid(grid)
        shapes = self.routing.compute_output_shape((None, children, dim))
        return tuple((*leading, *shape[1:]) for shape in shapes)
