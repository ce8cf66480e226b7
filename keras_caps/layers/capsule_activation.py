from typing import Any

import keras
from keras import ops

from keras_caps.backend import Tensor
from keras_caps.layers import capsules
from keras_caps.layers.base import saveable
from keras_caps.layers.head import Head
from keras_caps.layers.non_finite import zero_or_nan
from keras_caps.ops import checks


def logit(activation: Tensor) -> Tensor:
    """Between about -16 and 16."""
    presence, absence = (
        ops.log(ops.relu(x) + keras.config.epsilon())
        for x in (activation, 1 - activation)
    )
    return presence - absence


@saveable
class CapsuleActivation(Head):
    """Picks the activations of capsules: `[batch, ..., capsules]`.

    Those of a lone pose are all 1, and it warns. For the lengths of squashed vectors,
    put `CapsulesFromVectors` before it.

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

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        capsules.warn_if_lone(self, input_shape)

    def call(self, inputs: Any, mask: Any = None) -> Tensor:
        pose, activation = self._read(inputs, mask)
        if capsules.is_lone(shape := capsules.shapes_of(inputs)):
            capsules.warn_if_lone(self, shape)
            activation = activation + ops.sum(zero_or_nan(pose), axis=-1)
        if self.logits:
            activation = logit(activation)
        return self._narrow(activation)[0]

    def compute_output_shape(self, input_shape: Any) -> tuple:
        return self._shapes(input_shape)[1]
