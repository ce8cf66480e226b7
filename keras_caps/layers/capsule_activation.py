from typing import Any

import keras
from keras import ops

from keras_caps.layers.base import saveable
from keras_caps.layers.head import Head
from keras_caps.ops import checks
from keras_caps.ops.backend import Tensor


@saveable
class CapsuleActivation(Head):
    """Picks the activations of capsules: `[batch, ..., capsules]`.

    Args:
        logits: Return their logits, between about -16 and 16, for instance to add a
            skip connection to.

    Example:

    >>> capsules = np.ones((2, 25, 15)), np.ones((2, 25))
    >>> tuple(keras_caps.CapsuleActivation()(capsules).shape)
    (2, 25)
    """

    _arguments = ("logits",)

    def __init__(self, *, logits: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.logits = checks.one_of("logits", logits, (True, False))

    def call(self, inputs: Any, mask: Any = None) -> Tensor:
        _, activation = self._read(inputs, mask)
        if self.logits:
            epsilon = keras.config.epsilon()
            absence = 1 - activation
            activation = ops.log(activation + epsilon) - ops.log(
                ops.relu(absence) + epsilon
            )
        return self._narrow(activation)[0]

    def compute_output_shape(self, input_shape: Any) -> tuple:
        return self._shapes(input_shape)[1]
