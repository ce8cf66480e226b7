"""The text layer that is copied between Kaggle notebooks."""

import keras

from keras_caps.backend import Tensor
from keras_caps.compat.base import TextStandIn

__all__ = ["Capsule"]


@keras.saving.register_keras_serializable("keras_caps", "KaggleCapsule")
class Capsule(TextStandIn):
    """Stands in for Kaggle's `Capsule`, whose output vectors all have length 1.

    Its one weight is `capsule_kernel`, `[1, child_dim, num_capsule * dim_capsule]`.
    Unlike the original it leaves out masked steps, so give a stored model no mask.

    Args:
        num_capsule: The number of parents.
        dim_capsule: The size of a parent.
        routings: Rounds of routing.
        share_weights: If false, the weight's first axis has an entry for each step.

    Example:

    >>> from keras_caps.compat.kaggle import Capsule
    >>> layer = Capsule(num_capsule=10, dim_capsule=16, routings=5)
    >>> tuple(layer(np.ones((2, 30, 64))).shape)
    (2, 10, 16)
    """

    def call(
        self, inputs: Tensor, mask: Tensor | None = None, training: bool | None = None
    ) -> Tensor:
        return self._narrow(self._parents(inputs, mask, training)[0])
