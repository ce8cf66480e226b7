from typing import Any

from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.layers import capsules
from keras_caps.layers.base import normal, saveable
from keras_caps.layers.non_finite import zero_or_nan
from keras_caps.layers.published import Publishable
from keras_caps.ops import checks


def primary_activation(layer: Publishable, pose: Tensor, logit: Tensor) -> Tensor:
    """From poses `[..., dim]` and logits `[..., 1]`."""
    if not layer.as_published:
        # Large features lengthen the pose as much as the logit, which this cancels.
        logit = logit / (1 + ops.mean(ops.abs(pose), axis=-1, keepdims=True))
    return ops.squeeze(ops.sigmoid(logit + zero_or_nan(logit)), -1)


@saveable
class PrimaryCapsule(Publishable):
    """Turns a feature vector into capsules, by two dense residual networks each.

    Both networks are `x @ S + relu(x @ W1 + b1) @ W2 + b2`. One gives the capsule's
    pose. The other, through a sigmoid, gives its activation.

    Args:
        num_capsules: The number of capsules.
        capsule_dim: The size of a pose.
        hidden_dim: The width of each network. By default, `capsule_dim`.
        kernel_initializer: For the matrices. By default, poses start at about the
            scale of the features.
        kernel_regularizer: For the matrices.
        kernel_constraint: For the matrices.
        bias_initializer: For the biases.
        bias_regularizer: For the biases.
        bias_constraint: For the biases.
        as_published: By default the activation's logit is divided by one plus the mean
            size of the pose's entries, so that large features do not saturate it.
            `True` leaves that out, as the paper does.

    Input shape:
        `[batch, features]`.

    Output shape:
        Capsules `[batch, capsules, dim]` and `[batch, capsules]`.

    Example:

    >>> pose, activation = keras_caps.PrimaryCapsule(32, 15)(np.ones((2, 120)))
    >>> tuple(pose.shape), tuple(activation.shape)
    ((2, 32, 15), (2, 32))

    Reference:
        Bahadori, 2018: Spectral capsule networks.
    """

    _arguments = ("num_capsules", "capsule_dim", "hidden_dim")

    def __init__(
        self,
        num_capsules: int,
        capsule_dim: int,
        *,
        hidden_dim: int | None = None,
        kernel_initializer: Any = None,
        kernel_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_initializer: Any = "zeros",
        bias_regularizer: Any = None,
        bias_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.supports_masking = False
        self.num_capsules = checks.positive_int("num_capsules", num_capsules)
        self.capsule_dim = checks.positive_int("capsule_dim", capsule_dim)
        self.hidden_dim = checks.positive_int(
            "hidden_dim", capsule_dim if hidden_dim is None else hidden_dim
        )
        self._set_weight_options(
            "kernel", kernel_initializer, kernel_regularizer, kernel_constraint
        )
        self._set_weight_options(
            "bias", bias_initializer, bias_regularizer, bias_constraint
        )

    def _check_input(self, input_shape: Any) -> None:
        if len(input_shape) != 2 or not isinstance(input_shape[-1], int):
            raise ValueError(
                "PrimaryCapsule expects features of shape [batch, features]. Put "
                "`Flatten` before it, or give a feature map to `PrimaryConvCapsule1D` "
                f"or `PrimaryConvCapsule2D`. Received: input_shape={input_shape}"
            )

    def build(self, input_shape: Any) -> None:
        self._check_input(input_shape)
        self._features = input_shape[-1]
        self.pose_weights = self._add_network("pose", self.capsule_dim)
        self.activation_weights = self._add_network("activation", 1)

    def _add_network(self, name: str, size: int) -> list:
        features, count, hidden = self._features, self.num_capsules, self.hidden_dim
        kernels = [
            ("shortcut_kernel", (features, count, size), 0, 0.5 / features),
            ("hidden_kernel", (features, count, hidden), 0, 2 / features),
            ("output_kernel", (count, hidden, size), 1, 0.5 / hidden),
        ]
        return [
            *(
                self._add_matrices(f"{name}_{part}", shape, rows_axis, normal(variance))
                for part, shape, rows_axis, variance in kernels
            ),
            self._add_weight_of("bias", f"{name}_hidden_bias", (count, hidden)),
            self._add_weight_of("bias", f"{name}_output_bias", (count, size)),
        ]

    def _network(self, x: Tensor, weights: list) -> Tensor:
        shortcut, hidden_kernel, output_kernel, hidden_bias, output_bias = map(
            self._wide, weights
        )
        hidden = ops.relu(ops.einsum("bf,fnh->bnh", x, hidden_kernel) + hidden_bias)
        change = ops.einsum("bnh,nho->bno", hidden, output_kernel) + output_bias
        return ops.einsum("bf,fno->bno", x, shortcut) + change

    def call(self, inputs: Tensor) -> Tensors:
        self._check_input(capsules.shapes_of(inputs))
        capsules.check_unchanged(self, "features", (self._features,), inputs.shape[1:])
        x = self._wide(inputs)
        pose, logit = (
            self._network(x, weights)
            for weights in (self.pose_weights, self.activation_weights)
        )
        return self._as_capsules(pose, primary_activation(self, pose, logit))

    def compute_output_shape(self, input_shape: Any) -> tuple:
        self._check_input(input_shape)
        shape = input_shape[0], self.num_capsules
        return (*shape, self.capsule_dim), shape
