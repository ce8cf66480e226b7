import functools
from typing import Any

from keras import ops

from keras_caps.backend import Tensors
from keras_caps.layers.base import saveable
from keras_caps.layers.merge import Merge

# Below this, the gradient of a quotient by the activation would overflow float32.
_FAINTEST = 1e-15


@saveable
class AddCapsules(Merge):
    """Adds sets of capsules, for a residual connection.

    Pose times activation is the sum of theirs, with no squash after it. The activation
    is the largest of theirs, so it stays a probability, and adding a masked capsule
    changes nothing.

    Input shape:
        A list of capsules, each `[batch, ..., capsules, dim]` and
        `[batch, ..., capsules]`.

    Output shape:
        Capsules of the same shapes.

    Example:

    >>> capsules = keras_caps.PrimaryCapsule(6, 8)(keras.Input((20,)))
    >>> change = keras_caps.DynamicRouting(6, 8)(capsules)
    >>> keras_caps.AddCapsules()([capsules, change])[0].shape
    (None, 6, 8)
    """

    _any_counts = False

    def call(self, inputs: Any, mask: Any = None) -> Tensors:
        sets = self._read(inputs, mask)
        largest = functools.reduce(ops.maximum, [activation for _, activation in sets])
        divisor = ops.where(largest < _FAINTEST, ops.ones_like(largest), largest)
        total = sum(pose * ops.expand_dims(own / divisor, -1) for pose, own in sets)
        return self._as_capsules(total, largest)
