import math
from typing import Any

from keras import ops

from keras_caps.layers import capsules
from keras_caps.layers.base import saveable
from keras_caps.layers.routing import Routing, check_wrapped
from keras_caps.layers.windowed import Sizes, Windowed
from keras_caps.ops.backend import Tensors
from keras_caps.ops.votes import batch_first


class _ConvCapsule(Windowed):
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
        kwargs.setdefault("dtype", check_wrapped(routing).dtype_policy)
        super().__init__(kernel_size, strides, padding, dilation_rate, **kwargs)
        self.routing = routing
        self.routing._follow(self)

    def _sizes(self, input_shape: Any) -> tuple[tuple, int, int]:
        """The batch and output grid, and the number and size of a window's children."""
        pose, _ = capsules.check_capsules(self, input_shape, self._rank)
        batch, *grid, types, dim = capsules.known_types(self, pose)
        children = math.prod(self.kernel_size) * types
        return (batch, *self._output_grid(tuple(grid))), children, dim

    def build(self, input_shape: Any) -> None:
        _, children, dim = self._sizes(input_shape)
        if not self.routing.built:
            self.routing.build((None, children, dim))

    def call(
        self, inputs: Any, mask: Any = None, training: bool | None = None
    ) -> Tensors:
        _, children, dim = self._sizes(capsules.shapes_of(inputs))
        routing, window = self.routing, self._window
        pose, activation = capsules.read_capsules(inputs, mask, self._wide_dtype)
        if fused := routing._fused_transform(children, dim):
            results = routing._run(pose, activation, training, *fused, window)
            return self._narrow(*results)

        batch, *grid, _ = ops.shape(activation)
        per_window = routing._call_transform(
            batch_first(window.patches(pose), [-1]),
            batch_first(window.patches(activation[..., None])[:, 0], [-1]),
        )
        leading = batch, *window.output_grid(grid)
        votes, activation = (
            ops.reshape(x, (*leading, *x.shape[1:])) for x in per_window
        )
        return self._narrow(*routing._run(votes, activation, training, window=window))

    def compute_output_shape(self, input_shape: Any) -> tuple:
        leading, children, _ = self._sizes(input_shape)
        return self.routing._output_shapes(leading, children)


@saveable
class ConvCapsule1D(_ConvCapsule):
    """Applies a routing layer to each window of a sequence of capsules.

    It takes the arguments of `ConvCapsule2D`, and `padding="causal"` too. With an
    iterative routing that moves the windows but is not causal, since later windows
    compete for the same children.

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

    The weights are shared between positions. Under the three iterative routings a
    child's couplings sum to one over all the parents that it feeds, in all the
    windows that hold it.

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
