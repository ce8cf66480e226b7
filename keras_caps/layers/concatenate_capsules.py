from typing import Any

from keras import ops

from keras_caps.backend import Tensors
from keras_caps.layers.base import saveable
from keras_caps.layers.merge import Merge


@saveable
class ConcatenateCapsules(Merge):
    """Joins sets of capsules of one size, as the skip connections of a U-Net do.

    Input shape:
        A list of capsules, `[batch, ..., capsules, dim]` and `[batch, ..., capsules]`,
        which differ at most in `capsules`.

    Output shape:
        Capsules, with `capsules` the sum of theirs.

    Example:

    >>> sets = [np.ones((2, 7, 7, 4, 8)), np.ones((2, 7, 7, 2, 8))]
    >>> tuple(keras_caps.ConcatenateCapsules()(sets)[0].shape)
    (2, 7, 7, 6, 8)
    """

    _any_counts = True

    def call(self, inputs: Any, mask: Any = None) -> Tensors:
        poses, activations = zip(*self._read(inputs, mask), strict=True)
        return self._as_capsules(
            ops.concatenate(poses, -2), ops.concatenate(activations, -1)
        )
