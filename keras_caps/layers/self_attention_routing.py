import math
from typing import Any

from keras_caps.backend import Tensor, Tensors
from keras_caps.layers.base import saveable
from keras_caps.layers.scaled_routing import (
    SummingRouting,
    log,
)
from keras_caps.ops import Children
from keras_caps.ops.routings.self_attention import SelfAttention


@saveable
class SelfAttentionRouting(SummingRouting):
    """The routing of Efficient-CapsNet: one pass, with no iterations.

    Couplings are `softmax(<vote, sum of the parent's votes> / sqrt(dim))`. With `s` the
    sum of the votes times `coupling + bias`, the pose is `s / |s|` and the activation
    `1 - exp(-|s|)`. Their product is the paper's vector.

    In a convolution a child's couplings sum to one within each window.

    Args:
        num_capsules: The number of parents.
        capsule_dim: The size of a parent's pose.
        return_couplings: Return the couplings too, `[batch, parents, children]`,
            without the bias.
        **kwargs: See `Routing`, which also gives the shapes. The transform is linear
            by default. The bias options apply to `coupling_bias` too, which is
            `[children, parents]`, or one row if the children share their transform.

    Example:

    >>> pose, activation = keras_caps.SelfAttentionRouting(10, 16)(np.ones((2, 16, 8)))
    >>> tuple(pose.shape), tuple(activation.shape)
    ((2, 10, 16), (2, 10))

    Reference:
        Mazzia, Salvetti and Chiaberge, 2021: Efficient-CapsNet.
    """

    _spans_windows = False
    # Its couplings compare a vote with a sum that no coupling has divided.
    _longest_sum, _longest_vote = 0.3, 0.6

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        shape = self._weight_rows(input_shape), self.num_capsules
        self.coupling_bias = self._add_weight_of("bias", "coupling_bias", shape)

    def make_parents(self, children: Children, training: bool | None) -> Tensors:
        bias = self.coupling_bias
        return self.run(SelfAttention(), children, bias, training=training)

    def _published_gain(self, children: float | None, child_dim: int) -> float:
        # He's variance, with all the parents and children counted as inputs.
        return math.sqrt(2 / (self.num_capsules * (children or 1)))

    def _log_length(self, activation: Tensor) -> Tensor:
        return log(-log(1 - activation))
