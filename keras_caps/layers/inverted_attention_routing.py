import math
from typing import Any

from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.layers.base import normal, saveable
from keras_caps.layers.scaled_routing import (
    IterativeRouting,
    log_odds,
)
from keras_caps.layers.scaling import Sizes
from keras_caps.ops import Children, checks, terms
from keras_caps.ops.routings.inverted_attention import InvertedAttention


@saveable
class InvertedAttentionRouting(IterativeRouting):
    """Attention in which the parents compete for each child, with a layer norm.

    Couplings are `softmax(<vote, pose> / sqrt(dim))`, and the pose is the layer norm of
    the coupled sum of the votes. Its length says little, so the activation is
    `sigmoid(pose @ head_kernel + head_bias)`, with one head for all the parents.

    In a convolution a child's couplings sum to one within each window. A stack routes
    layer by layer, and not concurrently as the paper's does.

    Args:
        num_capsules: The number of parents.
        capsule_dim: The size of a parent's pose.
        iterations: Rounds of routing. The first has uniform couplings.
        use_head: If false, every activation is 1, as in the paper's hidden layers.
        return_couplings: Return the last couplings too, `[batch, parents, children]`.
        **kwargs: See `Routing`, which also gives the shapes. The transform is linear
            by default. The kernel and bias options apply to the head too.

    Example:

    >>> layer = keras_caps.InvertedAttentionRouting(10, 16)
    >>> tuple(layer(np.ones((2, 32, 8)))[0].shape)
    (2, 10, 16)

    Reference:
        Tsai, Srivastava, Goh and Salakhutdinov, 2020: Capsules with inverted
        dot-product attention routing.
    """

    _arguments = (*IterativeRouting._arguments, "use_head")
    _spans_windows = False
    _weighs_votes = True

    def __init__(
        self,
        num_capsules: int,
        capsule_dim: int,
        *,
        iterations: int = 2,
        use_head: bool = True,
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
        self.use_head = checks.one_of("use_head", use_head, (True, False))
        self._reads_pose = use_head
        if self.capsule_dim < 2:
            raise ValueError(
                "Expected `capsule_dim` to be at least 2, since the layer norm of one "
                f"number is a constant. Received: capsule_dim={capsule_dim}"
            )

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        dim = self.capsule_dim
        self.gamma, self.beta = (
            self.add_weight(shape=(dim,), initializer=start, name=name, autocast=False)
            for name, start in (("gamma", "ones"), ("beta", "zeros"))
        )
        if self.use_head:
            # All parents share the head, so a large one would push alike poses to one
            # extreme together. By default, each parent's own readout starts them apart.
            # The head is not zero, since LiteRT cannot convert a product with zeros.
            start = normal((1 if self.as_published else 0.01) / dim)
            self.head_kernel = self._add_matrices("head_kernel", (dim, 1), 0, start)
            self.head_bias = self._add_weight_of("bias", "head_bias", (1,))

    def make_parents(self, children: Children, training: bool | None) -> Tensors:
        # A larger epsilon lets a short sum stay short. Its direction is mostly noise,
        # which a stack of small capsules would otherwise amplify.
        algorithm = InvertedAttention(
            self.iterations, 1e-5 if self.as_published else 0.3
        )
        norm = self.gamma, self.beta
        pose, activation, *rest = self.run(
            algorithm, children, *norm, training=training
        )
        if self.use_head:
            kernel = ops.squeeze(self._wide(self.head_kernel), -1)
            logit = ops.sum(pose * kernel, axis=-1) + self._wide(self.head_bias)
            activation = ops.sigmoid(logit)
        return pose, activation, *rest

    def _published_gain(self, children: float | None, child_dim: int) -> float:
        return math.sqrt(self.num_capsules / children) if children else 1.0

    def _logit(self, measure: Tensor, sizes: Sizes, training: bool | None) -> Tensor:
        return log_odds(measure)

    def _activation(self, pose: Tensor, logit: Tensor, sizes: Sizes) -> Tensor:
        activation = super()._activation(pose, logit, sizes)
        # Without a head, the ones keep a NaN and give each weight a gradient.
        return activation if self.use_head else terms.full_like(activation, 1)
