import dataclasses
from typing import Any

from keras_caps.backend import Tensors
from keras_caps.layers import capsules, grid_masks
from keras_caps.layers.base import saveable
from keras_caps.layers.routing import Routing
from keras_caps.layers.windowed import Sizes, Windowed
from keras_caps.layers.wrapper import Wrapper
from keras_caps.ops.geometry import Window


class _ConvCapsule(Wrapper, Windowed):
    _arguments = ("routing", *Windowed._arguments)

    def __init__(
        self,
        routing: Routing,
        kernel_size: Sizes,
        *,
        strides: Sizes = 1,
        padding: str = "valid",
        dilation_rate: Sizes = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            routing,
            kernel_size=kernel_size,
            strides=strides,
            padding=padding,
            dilation_rate=dilation_rate,
            **kwargs,
        )

    def _pose_shape(self, input_shape: Any) -> capsules.Shape:
        pose, _ = capsules.check_capsules(self, input_shape, self._rank)
        self._output_grid(capsules.known_types(self, pose)[1:-2])
        return pose

    def _geometry(self, rank: int) -> Window:
        spans = self.routing._spans_windows and self.routing.as_published
        return dataclasses.replace(self._window, shares_children=spans)

    def _describe(self, grid: list) -> None:
        self.routing.conv_window = self._window

    def call(
        self, inputs: Any, mask: Any = None, training: bool | None = None
    ) -> Tensors:
        parents = self.routing.call_over(
            self._geometry_of(inputs), inputs, mask, training
        )
        _, present, *_ = self.compute_mask(inputs, mask) or (None, None)
        return self._as_capsules(
            *(capsules.zero_where_masked(x, present) for x in parents)
        )

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        present = self._padding_mask(inputs, previous_mask)
        if present is None:
            return None
        return grid_masks.of_capsules(grid_masks.of_windows(present, self._window))


@saveable
class ConvCapsule1D(_ConvCapsule):
    """Applies a routing layer to each window of a sequence of capsules.

    It takes the arguments of `ConvCapsule2D`, and `padding="causal"` too. That is
    causal unless the routing is as published and its couplings span windows, since
    later windows then compete for the same children.

    Input shape:
        Capsules `[batch, steps, types, dim]` and `[batch, steps, types]`.

    Output shape:
        Capsules `[batch, new_steps, parents, dim]` and `[batch, new_steps, parents]`.

    Example:

    >>> layer = keras_caps.ConvCapsule1D(keras_caps.DynamicRouting(6, 8), 3, strides=2)
    >>> tuple(layer(np.ones((2, 11, 4, 8)))[0].shape)
    (2, 5, 6, 8)
    """

    _rank = 1


@saveable
class ConvCapsule2D(_ConvCapsule):
    """Applies a routing layer to each window of a grid of capsules.

    The weights are shared between positions. A child's couplings sum to one within
    each window. With `as_published=True` they sum to one over all the windows that
    hold it, unless its routing's own description says within each window.

    Windows that only padding gives rise to are zero, and are masked.

    Args:
        routing: A routing layer, which sets the number of parent types and their size.
            Its children are a window's, by offset (row-major) and then by type.
        kernel_size: The size of a window: an integer, or one for each axis.
        strides: The distance between windows.
        padding: `"valid"`, or `"same"`, which pads with activation 0. Windows are then
            centred on positions 0, `strides`, and so on, whatever the grid's size.
        dilation_rate: The distance between a window's positions.

    Input shape:
        Capsules `[batch, rows, columns, types, dim]` and their activations.

    Output shape:
        Capsules `[batch, new_rows, new_columns, parents, dim]` and their activations.

    Example:

    >>> routing = keras_caps.EMRouting(8, 16, transform="matrix")
    >>> layer = keras_caps.ConvCapsule2D(routing, 3, strides=2)
    >>> tuple(layer(np.ones((2, 7, 7, 4, 16)))[0].shape)
    (2, 3, 3, 8, 16)

    Reference:
        Hinton, Sabour and Frosst, 2018: Matrix capsules with EM routing.
    """

    _rank = 2


@saveable
class ConvCapsule3D(_ConvCapsule):
    """Applies a routing layer to each window of a volume of capsules.

    It takes the arguments of `ConvCapsule2D`.

    Input shape:
        Capsules `[batch, planes, rows, columns, types, dim]` and their activations.

    Output shape:
        Capsules `[batch, new_planes, new_rows, new_columns, parents, dim]` and their
        activations.

    Example:

    >>> layer = keras_caps.ConvCapsule3D(keras_caps.SelfRouting(6, 8), 2, strides=2)
    >>> tuple(layer(np.ones((2, 4, 6, 6, 2, 8)))[0].shape)
    (2, 2, 3, 3, 6, 8)
    """

    _rank = 3
