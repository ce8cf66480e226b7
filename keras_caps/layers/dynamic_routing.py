import math
from typing import Any

from keras_caps.backend import Tensors
from keras_caps.layers.base import saveable
from keras_caps.layers.routing import Routing
from keras_caps.layers.scaled_routing import (
    IterativeRouting,
    SummingRouting,
)
from keras_caps.ops import Children, checks
from keras_caps.ops.routings.dynamic import Dynamic


def squash_gain(layer: Routing, children: float | None, child_dim: int) -> float:
    """`vote_gain` for a routing that squashes the sum of its votes, as published.

    Squashing squares a short vector, so a stack dies unless each layer's sum of votes
    starts about as long as a child's pose.
    """
    if children is None:
        return 1.0
    gain = layer.num_capsules * math.sqrt(child_dim / (children * layer.capsule_dim))
    if layer.conv_window:
        # A child is spread over its windows, and the offsets' votes add up. With a
        # gain of 3 in all, lengths settle near 0.6 however deep the stack is.
        sizes = layer.conv_window.kernel_size
        windows = math.prod(
            max(k / s, 1) for k, s in zip(sizes, layer.conv_window.strides, strict=True)
        )
        return 3 * gain * windows / math.sqrt(math.prod(sizes))
    # With few children, larger votes would saturate the couplings instead.
    return min(gain, 1.0)


@saveable
class DynamicRouting(SummingRouting, IterativeRouting):
    """Routing by agreement, as in CapsNet.

    With `s` the coupled sum of a parent's votes, the pose is `s / |s|` and the
    activation `|s|^2 / (1 + |s|^2)`. Their product is the paper's squashed vector.

    Args:
        num_capsules: The number of parents.
        capsule_dim: The size of a parent's pose.
        iterations: Rounds of routing. The first has uniform couplings.
        kl_weight: Alpha in Equation 1 of Wang and Liu: how strongly the couplings are
            held to those of the round before. 1 is the original algorithm.
        return_couplings: Return the last couplings too, `[batch, parents, children]`.
        **kwargs: See `Routing`, which also gives the shapes. The transform is linear
            by default.

    Example:

    >>> layer = keras_caps.DynamicRouting(10, 16, return_couplings=True)
    >>> pose, activation, couplings = layer(np.ones((2, 32, 8)))
    >>> tuple(couplings.shape)
    (2, 10, 32)

    Reference:
        Sabour, Frosst and Hinton, 2017: Dynamic routing between capsules.
    """

    _arguments = (*IterativeRouting._arguments, "kl_weight")
    # Votes that cancel would have to be so long that they saturate the couplings.
    starts_smooth = True

    def __init__(
        self,
        num_capsules: int,
        capsule_dim: int,
        *,
        iterations: int = 3,
        kl_weight: float = 1.0,
        return_couplings: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            num_capsules,
            capsule_dim,
            iterations=iterations,
            return_couplings=return_couplings,
            **kwargs,
        )
        self.kl_weight = checks.positive_number("kl_weight", kl_weight)

    def make_parents(self, children: Children, training: bool | None) -> Tensors:
        algorithm = Dynamic(self.iterations, self.kl_weight)
        return self.run(algorithm, children, training=training)

    def _published_gain(self, children: float | None, child_dim: int) -> float:
        return squash_gain(self, children, child_dim)
