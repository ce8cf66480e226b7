from typing import Any

import keras
from keras import ops

from keras_caps.backend import Tensors
from keras_caps.layers import grid_masks
from keras_caps.layers.any_capsules import AnyCapsulesLayer
from keras_caps.layers.base import saveable
from keras_caps.ops import checks


@saveable
class CapsuleDropout(AnyCapsulesLayer):
    """Drops whole capsules in training, by setting their activation to 0.

    The others are left as they are, since an activation is a probability.

    Args:
        rate: The chance that a capsule is dropped, from 0 up to but not including 1.
        seed: Makes the choice repeatable.

    Example:

    >>> layer = keras_caps.CapsuleDropout(0.5)
    >>> pose, activation = layer(np.ones((2, 32, 8)), training=True)
    >>> tuple(activation.shape)
    (2, 32)
    """

    _arguments = ("rate", "seed")

    def __init__(self, rate: float, *, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not checks.is_number(rate) or not 0 <= rate < 1:
            raise ValueError(
                f"Expected `rate` to be at least 0 and below 1. Received: rate={rate!r}"
            )
        self.rate = float(rate)
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed)

    def call(
        self, inputs: Any, mask: Any = None, training: bool | None = None
    ) -> Tensors:
        pose, activation = self._read(inputs, mask)
        if training and self.rate:
            draws = keras.random.uniform(
                ops.shape(activation), dtype="float32", seed=self.seed_generator
            )
            activation = activation * ops.cast(draws >= self.rate, activation.dtype)
        return self._as_capsules(pose, activation)

    def compute_output_shape(self, input_shape: Any) -> tuple:
        return self._shapes(input_shape)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return grid_masks.of_capsules(grid_masks.positions(inputs, previous_mask))
