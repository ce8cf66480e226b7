from typing import Any

from keras import ops

from keras_caps.backend import Tensor
from keras_caps.layers.any_capsules import AnyCapsulesLayer
from keras_caps.layers.base import saveable
from keras_caps.ops import checks


@saveable
class CapsulePose(AnyCapsulesLayer):
    """Picks the poses of capsules: `[batch, ..., capsules, dim]`.

    Args:
        weighted: Multiply each by its activation. That is the vector which the papers
            on dynamic and agglomerative routing return.

    Example:

    >>> capsules = np.ones((2, 25, 15)), np.ones((2, 25))
    >>> tuple(keras_caps.CapsulePose()(capsules).shape)
    (2, 25, 15)
    """

    _arguments = ("weighted",)

    def __init__(self, *, weighted: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.weighted = checks.one_of("weighted", weighted, (True, False))

    def call(self, inputs: Any, mask: Any = None) -> Tensor:
        pose, activation = self._read(inputs, mask)
        if self.weighted:
            pose = pose * ops.expand_dims(activation, -1)
        return self._narrow(pose)

    def compute_output_shape(self, input_shape: Any) -> tuple:
        return self._shapes(input_shape)[0]
