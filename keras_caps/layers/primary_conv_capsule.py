from typing import Any, Self

import keras
from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.layers import capsules, grid_masks
from keras_caps.layers.base import saveable
from keras_caps.layers.primary_capsule import primary_activation
from keras_caps.layers.published import Publishable
from keras_caps.layers.windowed import Sizes, Windowed
from keras_caps.ops import checks
from keras_caps.ops.geometry import Window
from keras_caps.ops.vectors import direction_and_length, squashed_length


def _convolve(x: Tensor, kernel: Tensor, window: Window) -> Tensor:
    batch, *grid, _ = ops.shape(x)
    if window.padding != "valid":
        x = ops.pad(x, [(0, 0), *map(window.margins, range(window.rank)), (0, 0)])
    x = ops.conv(
        x,
        kernel,
        strides=window.strides,
        data_format="channels_last",
        dilation_rate=window.dilation_rate,
    )
    # TensorFlow on a CPU gives an empty batch the shape of the input.
    return ops.reshape(x, (batch, *window.output_grid(grid), kernel.shape[-1]))


class _PrimaryConvCapsule(Publishable, Windowed):
    _arguments = (
        "num_capsules",
        "capsule_dim",
        "activation",
        "data_format",
        *Windowed._arguments,
    )

    def __init__(
        self,
        num_capsules: int,
        capsule_dim: int,
        kernel_size: Sizes = 1,
        *,
        strides: Sizes = 1,
        padding: str = "valid",
        data_format: str | None = None,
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
        self.data_format = checks.one_of(
            "data_format",
            keras.config.image_data_format() if data_format is None else data_format,
            ("channels_last", "channels_first"),
        )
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
        channels = self._channels_last(input_shape)[-1]
        size = self.capsule_dim + (self.activation == "sigmoid")
        filters = self.num_capsules * size
        self.kernel = self._add_weight_of(
            "kernel", "kernel", (*self.kernel_size, channels, filters)
        )
        self.bias = self._add_weight_of("bias", "bias", (filters,))

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensors:
        self.compute_output_shape(capsules.shapes_of(inputs))
        mask = capsules.joint_mask(mask)
        if self.data_format == "channels_first":
            if mask is not None:
                raise ValueError(
                    f"{type(self).__name__} expects no mask with channels first, since "
                    "Keras masks along the last axis. For channels that are last, pass "
                    f"`data_format='channels_last'`. Received: mask.shape={mask.shape}"
                )
            inputs = ops.moveaxis(inputs, 1, -1)
        capsules.check_unchanged(
            self, "channels", self.kernel.shape[-2:-1], inputs.shape[-1:]
        )
        capsules.check_mask(mask, inputs.shape[:-1])
        x, kernel = self._narrow(inputs), self._narrow(self.kernel)
        x = capsules.zero_where_masked(x, mask)
        x = _convolve(x, kernel, self._window)
        x = self._wide(x) + self._wide(self.bias)
        size = self.bias.shape[0] // self.num_capsules
        x = ops.reshape(x, (*ops.shape(x)[:-1], self.num_capsules, size))
        if self.activation == "sigmoid":
            pose, logit = ops.split(x, [self.capsule_dim], axis=-1)
            activation = primary_activation(self, pose, logit)
        else:
            # 1 unless a vector is too long to square. It squashes to length 1 anyway.
            scale = 1 + ops.sum(ops.abs(x) * 1e-12, axis=-1, keepdims=True)
            pose, length = direction_and_length(x / ops.stop_gradient(scale), -1)
            activation = ops.squeeze(squashed_length(length), -1)
        if mask is not None:
            present = grid_masks.of_windows(mask, self._window)
            activation = capsules.zero_where_masked(activation, present)
        return self._as_capsules(pose, activation)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        mask = capsules.joint_mask(previous_mask)
        if mask is None or self.as_published:
            return None
        return grid_masks.of_capsules(grid_masks.of_windows(mask, self._window))

    def _channels_last(self, input_shape: Any) -> capsules.Shape:
        """Checks the feature map's shape, and gives it with the channels last."""
        first = self.data_format == "channels_first"
        if capsules.is_lone(input_shape) and len(input_shape) == self._rank + 2:
            batch, *axes = input_shape
            channels = axes.pop(0 if first else -1)
            if isinstance(channels, int):
                return batch, *axes, channels
        grid = capsules.GRID_AXES[self._rank].removesuffix(", ")
        names = f"channels, {grid}" if first else f"{grid}, channels"
        raise ValueError(
            f"{type(self).__name__} expects a feature map of shape [batch, {names}], "
            f"for data_format={self.data_format!r}. Received: input_shape={input_shape}"
        )

    def compute_output_shape(self, input_shape: Any) -> tuple:
        grid_shape = self._output_grid(self._channels_last(input_shape)[1:-1])
        shape = input_shape[0], *grid_shape, self.num_capsules
        return (*shape, self.capsule_dim), shape

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        # A file without a format has its channels last, whatever the global setting.
        return super().from_config({"data_format": "channels_last", **config})


@saveable
class PrimaryConvCapsule1D(_PrimaryConvCapsule):
    """Turns a sequence of features into capsules, by a convolution.

    It takes the arguments of `PrimaryConvCapsule2D`, and `padding="causal"` too.

    Input shape:
        `[batch, steps, channels]`, or with channels first `[batch, channels, steps]`.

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

    Capsules that only masked positions give rise to get activation 0, and are masked.

    Args:
        num_capsules: The number of capsule types at each position.
        capsule_dim: The size of a pose.
        kernel_size: The size of the convolution's window.
        strides: The distance between windows.
        padding: `"valid"` or `"same"`, as for `ConvCapsule2D`.
        data_format: Where the input has its channels: `"channels_last"`, or
            `"channels_first"`, which takes no mask. The default is
            `keras.config.image_data_format()`, as for Keras's convolutions. The
            capsules have the same axes either way.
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
        as_published: By default a sigmoid's logit is divided by one plus the mean size
            of the pose's entries, so that large features do not saturate it.
            `True` leaves that out, as the papers do, and passes no mask on.

    Input shape:
        `[batch, rows, columns, channels]`, or with channels first
        `[batch, channels, rows, columns]`.

    Output shape:
        Capsules `[batch, new_rows, new_columns, types, dim]` and their activations.

    Example:

    >>> layer = keras_caps.PrimaryConvCapsule2D(32, 8, 9, strides=2)
    >>> tuple(layer(np.ones((2, 20, 20, 4)))[0].shape)
    (2, 6, 6, 32, 8)
    """

    _rank = 2


@saveable
class PrimaryConvCapsule3D(_PrimaryConvCapsule):
    """Turns a volume of features into capsules, by a convolution.

    It takes the arguments of `PrimaryConvCapsule2D`.

    Input shape:
        `[batch, planes, rows, columns, channels]`, or with the channels first.

    Output shape:
        Capsules `[batch, new_planes, new_rows, new_columns, types, dim]` and their
        activations.

    Example:

    >>> layer = keras_caps.PrimaryConvCapsule3D(4, 8, 3)
    >>> tuple(layer(np.ones((2, 5, 6, 6, 1)))[0].shape)
    (2, 3, 4, 4, 4, 8)
    """

    _rank = 3
