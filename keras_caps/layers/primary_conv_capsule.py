from typing import Any

from keras import ops

from keras_caps.layers import capsules
from keras_caps.layers.base import saveable
from keras_caps.layers.windowed import Sizes, Windowed
from keras_caps.ops import checks
from keras_caps.ops.backend import Tensor, Tensors
from keras_caps.ops.vectors import direction_and_length, squashed_length


class _PrimaryConvCapsule(Windowed):
    _arguments = ("num_capsules", "capsule_dim", "activation", *Windowed._arguments)

    def __init__(
        self,
        num_capsules: int,
        capsule_dim: int,
        kernel_size: Sizes = 1,
        *,
        strides: Sizes = 1,
        padding: str = "valid",
        dilation_rate: Sizes = 1,
        activation: str = "sigmoid",
        kernel_initializer: Any = "glorot_uniform",
        kernel_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_initializer: Any = "zeros",
        bias_regularizer: Any = None,
        bias_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(kernel_size, strides, padding, dilation_rate, **kwargs)
        self.num_capsules = checks.positive_int("num_capsules", num_capsules)
        self.capsule_dim = checks.positive_int("capsule_dim", capsule_dim)
        self.activation = checks.one_of("activation", activation, ("sigmoid", "squash"))
        if max(self.strides) > 1 and max(self.dilation_rate) > 1:
            raise ValueError(
                "Expected either `strides` or `dilation_rate` to be 1, as in Keras's "
                f"convolutions. Received: strides={strides}, "
                f"dilation_rate={dilation_rate}"
            )
        self._set_weight_options(
            "kernel", kernel_initializer, kernel_regularizer, kernel_constraint
        )
        self._set_weight_options(
            "bias", bias_initializer, bias_regularizer, bias_constraint
        )

    def build(self, input_shape: Any) -> None:
        self.compute_output_shape(input_shape)
        size = self.capsule_dim + (self.activation == "sigmoid")
        filters = self.num_capsules * size
        self.kernel = self._add_weight_of(
            "kernel", "kernel", (*self.kernel_size, input_shape[-1], filters)
        )
        self.bias = self._add_weight_of("bias", "bias", (filters,))

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensors:
        self.compute_output_shape(capsules.shapes_of(inputs))
        capsules.check_unchanged(
            self, "channels", self.kernel.shape[-2:-1], inputs.shape[-1:]
        )
        mask = capsules.joint_mask(mask)
        x, kernel = self._narrow(inputs, self.kernel)
        x = capsules.zero_where_masked(x, mask)
        if self.padding != "valid":
            margins = map(self._window.margins, range(self._rank))
            x = ops.pad(x, [(0, 0), *margins, (0, 0)])
        x = ops.conv(
            x,
            kernel,
            strides=tuple(self.strides),
            data_format="channels_last",
            dilation_rate=tuple(self.dilation_rate),
        )
        x = self._wide(x) + self._wide(self.bias)
        size = self.bias.shape[0] // self.num_capsules
        x = ops.reshape(x, (*ops.shape(x)[:-1], self.num_capsules, size))
        if self.activation == "sigmoid":
            pose, activation = x[..., :-1], ops.sigmoid(x[..., -1])
        else:
            pose, length = direction_and_length(x, -1)
            activation = squashed_length(length[..., 0])
        if mask is not None:
            activation = activation * self._present(mask, ops.shape(activation))
        return self._narrow(pose, activation)

    def _present(self, mask: Tensor, shape: tuple) -> Tensor:
        """1 for the windows that there would be without the masked positions."""
        slots = self._window.patches(self._wide(mask)[..., None, None])[:, 0]
        if self.padding == "valid":
            return ops.reshape(ops.min(slots, axis=0), (*shape[:-1], 1))
        # With padding, a window belongs to the position that it is anchored on.
        anchors = tuple(slice(None, None, stride) for stride in self.strides)
        return self._wide(mask)[(slice(None), *anchors)][..., None]

    def compute_output_shape(self, input_shape: Any) -> tuple:
        if len(input_shape) != self._rank + 2 or not isinstance(input_shape[-1], int):
            grid = "steps" if self._rank == 1 else "rows, columns"
            raise ValueError(
                f"{type(self).__name__} expects a feature map of shape [batch, {grid}, "
                f"channels]. Received: input_shape={input_shape}"
            )
        grid_shape = self._output_grid(tuple(input_shape[1:-1]))
        shape = input_shape[0], *grid_shape, self.num_capsules
        return (*shape, self.capsule_dim), shape


@saveable
class PrimaryConvCapsule1D(_PrimaryConvCapsule):
    """Turns a sequence of features into capsules, by a convolution.

    It takes the arguments of `PrimaryConvCapsule2D`, and `padding="causal"` too.

    Input shape:
        `[batch, steps, channels]`.

    Output shape:
        Capsules `[batch, new_steps, types, dim]` and `[batch, new_steps, types]`.

    Example:

    >>> tuple(keras_caps.PrimaryConvCapsule1D(4, 8, 3)(np.ones((2, 10, 5)))[0].shape)
    (2, 8, 4, 8)
    """

    _rank = 1


@saveable
class PrimaryConvCapsule2D(_PrimaryConvCapsule):
    """Turns a feature map into capsules, by a convolution.

    Capsules that only masked positions give rise to get activation 0.

    Args:
        num_capsules: The number of capsule types at each position.
        capsule_dim: The size of a pose.
        kernel_size: The size of the convolution's window.
        strides: The distance between windows.
        padding: `"valid"` or `"same"`, as for `ConvCapsule2D`.
        dilation_rate: The distance between a window's positions.
        activation: `"sigmoid"` gives each capsule a channel for its activation, as
            matrix capsules do. `"squash"` splits a squashed vector into its direction
            and its length, as CapsNet does.
        kernel_initializer: For the convolution's kernel.
        kernel_regularizer: For the kernel.
        kernel_constraint: For the kernel.
        bias_initializer: For the convolution's bias.
        bias_regularizer: For the bias.
        bias_constraint: For the bias.

    Input shape:
        `[batch, rows, columns, channels]`.

    Output shape:
        Capsules `[batch, new_rows, new_columns, types, dim]` and their activations.

    Example:

    >>> layer = keras_caps.PrimaryConvCapsule2D(32, 8, 9, strides=2)
    >>> tuple(layer(np.ones((2, 20, 20, 4)))[0].shape)
    (2, 6, 6, 32, 8)
    """

    _rank = 2
