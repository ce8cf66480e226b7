import math
from typing import Any

import keras
from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.layers.base import saveable
from keras_caps.layers.scaled_routing import (
    GaussianRouting,
)
from keras_caps.layers.scaling import Sizes
from keras_caps.ops import Children
from keras_caps.ops.routings.variational import Variational


@saveable
class VariationalRouting(GaussianRouting):
    """EM routing with priors, so that no parent's Gaussian collapses onto one vote.

    The pose is the Gaussian's posterior mean. The activation is the sigmoid of minus
    its entropy times its share of the children. As published, both are batch-normalised
    first, for each parent, so training then needs batches of more than one example.
    That cancels the paper's two betas, which are left out.

    The paper's transform is `"matrix"`.

    Args:
        num_capsules: The number of parents.
        capsule_dim: The size of a parent's pose.
        iterations: The number of updates of the posterior.
        return_couplings: Return the last couplings too, `[batch, parents, children]`.
        **kwargs: See `Routing`, which also gives the shapes. The transform is linear
            by default.

    Example:

    >>> layer = keras_caps.VariationalRouting(5, 16, transform="matrix")
    >>> tuple(layer(np.ones((2, 32, 16)))[0].shape)
    (2, 5, 16)

    Reference:
        Ribeiro, Leontidis and Kollias, 2020: Capsule routing via variational Bayes.
    """

    # Votes that are long beside the prior's fixed scale would harden the couplings.
    _vote_scale = 0.1

    def __init__(
        self,
        num_capsules: int,
        capsule_dim: int,
        *,
        iterations: int = 3,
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

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        # Only the published layer uses these, but any may be given its weights.
        self.pose_norm = self._add_norm("pose_norm", self.capsule_dim)
        self.activation_norm = self._add_norm("activation_norm")

    def _add_norm(self, name: str, *dim: int) -> keras.layers.Layer:
        norm = keras.layers.BatchNormalization(
            axis=1,
            momentum=0.9,
            epsilon=1e-5,
            center=False,
            scale=False,
            dtype=self._wide_dtype,
            trainable=self.trainable,
            name=name,
        )
        norm.build((None, self.num_capsules, *dim))
        return norm

    def make_parents(self, children: Children, training: bool | None) -> Tensors:
        algorithm = Variational(self.iterations)
        mean, logit, *couplings = self.run(algorithm, children, training=training)
        if not self.as_published:
            return mean, logit, *couplings
        activation = ops.sigmoid(self.activation_norm(logit, training=training))
        return self.pose_norm(mean, training=training), activation, *couplings

    def _published_gain(self, children: float | None, child_dim: int) -> float:
        # The published variance. Votes that are large beside the prior's scale make
        # the couplings so sharp that a stack does not learn.
        rows = math.isqrt(child_dim) if self.transform == "matrix" else child_dim
        fan = ((children or 1) + self.num_capsules) * self.capsule_dim
        return math.sqrt(2 * rows / fan)

    def _logit(self, measure: Tensor, sizes: Sizes, training: bool | None) -> Tensor:
        # The measure is a parent's share times an entropy, which grows with `dim`.
        return measure * self.num_capsules / self.capsule_dim + 0.5
