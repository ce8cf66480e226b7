from typing import Any

import keras
from keras import ops

from keras_caps.backend import Tensor
from keras_caps.layers.any_capsules import ActivationReader
from keras_caps.layers.base import saveable
from keras_caps.ops import checks


def logit(activation: Tensor) -> Tensor:
    """Between about -16 and 16."""
    presence, absence = (
        ops.log(ops.relu(x) + keras.config.epsilon())
        for x in (activation, 1 - activation)
    )
    return presence - absence


@saveable
class CapsuleActivation(ActivationReader):
    """Picks the activations of capsules: `[batch, ..., capsules]`.

    For the lengths of squashed vectors, put `CapsulesFromVectors` before it.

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
            activation = logit(activation)
        return self._narrow(activation)

    def compute_output_shape(self, input_shape: Any) -> tuple:
        return self._shapes(input_shape)[1]
