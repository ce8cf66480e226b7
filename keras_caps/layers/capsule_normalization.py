import math
from typing import Any

from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.layers import capsules, grid_masks
from keras_caps.layers.any_capsules import AnyCapsulesLayer
from keras_caps.layers.base import saveable
from keras_caps.layers.capsule_activation import logit
from keras_caps.ops import checks


@saveable
class CapsuleNormalization(AnyCapsulesLayer):
    """Batch normalisation for capsules.

    The library's routings scale their children themselves. This is for a stack of
    routings that are as published or your own, which may otherwise fade.

    For each capsule type it standardises every entry of the pose, and the logit of the
    activation, over the batch and the grid. Then it scales and shifts them by `gamma`
    and `beta`, and divides the pose by `sqrt(dim)`. So poses start about 1 long and
    activations spread around 0.5, whatever the routing before it gave.

    A capsule with activation 0, such as a masked one, stays zero and is not counted.
    At inference, or when frozen, it uses moving averages of the statistics.

    Args:
        momentum: Of the moving averages.
        epsilon: Added to each variance.

    Input shape:
        Capsules `[batch, ..., types, dim]` and `[batch, ..., types]`.

    Output shape:
        The same.

    Example:

    >>> layer = keras_caps.CapsuleNormalization()
    >>> tuple(layer(np.ones((2, 7, 7, 4, 8)), training=True)[0].shape)
    (2, 7, 7, 4, 8)
    """

    _arguments = ("momentum", "epsilon")

    def __init__(
        self, *, momentum: float = 0.9, epsilon: float = 1e-5, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if not checks.is_number(momentum) or not 0 <= momentum < 1:
            raise ValueError(
                "Expected `momentum` to be at least 0 and below 1. "
                f"Received: momentum={momentum!r}"
            )
        self.momentum = float(momentum)
        self.epsilon = checks.positive_number("epsilon", epsilon)

    def build(self, input_shape: Any) -> None:
        *_, types, dim = capsules.known_types(self, self._shapes(input_shape)[0])

        def add(name: str, initializer: str, trainable: bool) -> Any:
            return self.add_weight(
                name=name,
                shape=(types, dim + 1),  # the activation's is last
                initializer=initializer,
                trainable=trainable,
                autocast=False,
            )

        self.gamma, self.beta = add("gamma", "ones", True), add("beta", "zeros", True)
        self.moving_mean = add("moving_mean", "zeros", False)
        self.moving_variance = add("moving_variance", "ones", False)

    def _batch_statistics(self, x: Tensor, present: Tensor) -> Tensors:
        axes = tuple(range(len(x.shape) - 2))
        count = ops.sum(present, axes)
        shares = present / ops.maximum(count, 1)
        mean = ops.sum(shares * x, axes)
        variance = ops.sum(ops.square(present * (x - mean)) * shares, axes)
        rate = (1 - self.momentum) * ops.minimum(count, 1)
        for moving, new in (self.moving_mean, mean), (self.moving_variance, variance):
            old = self._wide(moving)
            moved = ops.stop_gradient(old + rate * (new - old))
            moving.assign(ops.cast(moved, moving.dtype))
        return mean, variance

    def call(
        self, inputs: Any, mask: Any = None, training: bool | None = None
    ) -> Tensors:
        pose, activation = self._read(inputs, mask)
        types, dim = self.gamma.shape[0], self.gamma.shape[1] - 1
        capsules.check_unchanged(self, "types, dim", (types, dim), pose.shape[-2:])
        activation = ops.expand_dims(activation, -1)
        present = self._wide(ops.not_equal(activation, 0))
        x = ops.concatenate([pose, logit(activation)], -1)
        if training and self.trainable:
            mean, variance = self._batch_statistics(x, present)
        else:
            mean, variance = map(self._wide, (self.moving_mean, self.moving_variance))
        scale = self._wide(self.gamma) * ops.rsqrt(variance + self.epsilon)
        x = (x - mean) * scale + self._wide(self.beta)
        pose, activation = ops.split(x, [dim], axis=-1)
        return self._as_capsules(
            pose * (present / math.sqrt(dim)),
            ops.squeeze(ops.sigmoid(activation) * present, -1),
        )

    def compute_output_shape(self, input_shape: Any) -> tuple:
        return self._shapes(input_shape)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return grid_masks.of_capsules(grid_masks.positions(inputs, previous_mask))
