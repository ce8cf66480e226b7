import math
from typing import Any

import keras

from keras_caps.backend import Tensor, Tensors
from keras_caps.layers.base import saveable
from keras_caps.layers.scaled_routing import (
    ScaledRouting,
    log,
)
from keras_caps.layers.scaling import Sizes
from keras_caps.ops import Children
from keras_caps.ops.routings.self_routing import SelfRouted


@saveable
class SelfRouting(ScaledRouting):
    """Each child chooses its parents from its own pose, as a mixture of experts does.

    Couplings are `softmax(pose @ route_kernel + route_bias)`. A parent's pose is the
    mean of its votes, weighted by coupling times activation, and its activation is its
    share of all that weight. As published, activations therefore sum to one, and
    cannot score one class alone or several labels at once.

    It needs the children's poses, and so refuses ready-made votes. In a convolution a
    child's couplings sum to one within each window.

    Args:
        num_capsules: The number of parents.
        capsule_dim: The size of a parent's pose.
        return_couplings: Return the couplings too, `[batch, parents, children]`.
        **kwargs: See `Routing`, which also gives the shapes. The transform is linear
            by default. The kernel and bias options apply to `route_kernel`,
            `[children, child_dim, parents]`, and to `route_bias` too. Both start at
            zero, and have one row if the children share their transform.

    Example:

    >>> pose, activation = keras_caps.SelfRouting(4, 16)(np.ones((1, 32, 8)))
    >>> tuple(activation.shape)
    (1, 4)

    Reference:
        Hahn, Pyeon and Kim, 2019: Self-routing capsule networks.
    """

    _spans_windows = False
    # The share that a parent gets does not depend on its votes.
    _reads_pose = True

    def _check_input(self, input_shape: Any) -> tuple[tuple, bool]:
        shape, holds_votes = super()._check_input(input_shape)
        if holds_votes:
            raise ValueError(
                "SelfRouting expects capsules, since its couplings come from the "
                "children's poses, which votes no longer hold. Pass the transform as "
                f"`transform=` instead. Received: votes, input_shape={input_shape}"
            )
        return shape, holds_votes

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        (_, _, child_dim), _ = self._check_input(input_shape)
        rows, parents = self._weight_rows(input_shape), self.num_capsules
        self.route_kernel = self._add_matrices(
            "route_kernel", (rows, child_dim, parents), 1, keras.initializers.Zeros()
        )
        self.route_bias = self._add_weight_of("bias", "route_bias", (rows, parents))

    def make_parents(self, children: Children, training: bool | None) -> Tensors:
        weights = self.route_kernel, self.route_bias
        return self.run(SelfRouted(), children, *weights, training=training)

    def _published_gain(self, children: float | None, child_dim: int) -> float:
        # A mean of so many unrelated votes then has the scale of a child's pose.
        return math.sqrt(children or 1)

    def _logit(self, measure: Tensor, sizes: Sizes, training: bool | None) -> Tensor:
        return log(measure * self.num_capsules)
