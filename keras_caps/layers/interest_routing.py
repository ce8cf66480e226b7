from typing import Any

import keras
from keras import ops

from keras_caps.backend import Tensors
from keras_caps.layers.base import saveable
from keras_caps.layers.dynamic_routing import squash_gain
from keras_caps.layers.scaled_routing import (
    IterativeRouting,
    SummingRouting,
)
from keras_caps.ops import Children, checks
from keras_caps.ops.routings.interest import Interest

# Children further apart than this in a history start from the same logits.
_RANKS = 256


@saveable
class InterestRouting(SummingRouting, IterativeRouting):
    """Sums up a user's history of items as a few interests, for a recommender.

    It is dynamic routing with no gradient through the couplings. The defaults are
    ComiRec-DR. MIND is `share_transform=True, tie_parents=True`. The papers train both
    with `LabelAwareAttention`. `examples/recommendation.py` shows how to weigh items by
    recency, and how to train on all interests at once.

    Args:
        num_capsules: The number of parents, or interests.
        capsule_dim: The size of a parent's pose.
        iterations: Rounds of routing.
        tie_parents: A child has one vote for all the parents, so votes are
            `[batch, 1, children, dim]`. Random first logits then tell the parents
            apart: new ones at each call in training, and otherwise the weight
            `first_logits`. They go by a child's rank among the active children, so
            padding changes nothing. Such parents cannot stand for classes.
        adaptive: With `n` active children, use only the first `floor(log2(1 + n))`
            parents, and at least one. The others repeat the first, so that they
            never give an item its best score. As published, they are zero.
        seed: Makes the draws of `tie_parents` repeatable.
        return_couplings: Return the last couplings too, `[batch, parents, children]`.
        **kwargs: See `Routing`, which also gives the shapes. The transform is linear
            by default.

    Example:

    >>> mind = keras_caps.InterestRouting(4, 64, share_transform=True, tie_parents=True)
    >>> tuple(mind(np.ones((2, 20, 64)))[0].shape)
    (2, 4, 64)

    Reference:
        Li et al., 2019: Multi-interest network with dynamic routing for recommendation
        at Tmall. Cen et al., 2020: Controllable multi-interest framework for
        recommendation.
    """

    _arguments = (*IterativeRouting._arguments, "tie_parents", "adaptive", "seed")
    starts_smooth = True

    def __init__(
        self,
        num_capsules: int,
        capsule_dim: int,
        *,
        iterations: int = 3,
        tie_parents: bool = False,
        adaptive: bool = False,
        seed: int | None = None,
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
        self.tie_parents = checks.one_of("tie_parents", tie_parents, (True, False))
        self.adaptive = checks.one_of("adaptive", adaptive, (True, False))
        self.seed = seed
        if tie_parents:
            self._voted_parents = 1
            self.seed_generator = keras.random.SeedGenerator(seed)
        elif seed is not None:
            raise ValueError(
                "Expected `seed` only with `tie_parents=True`, since nothing else is "
                f"drawn. Received: seed={seed!r}"
            )

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        if self.tie_parents:
            self.first_logits = self.add_weight(
                name="first_logits",
                shape=(_RANKS, self.num_capsules),
                initializer=keras.initializers.TruncatedNormal(0, 1, self.seed),
                trainable=False,
                autocast=False,
            )

    def make_parents(self, children: Children, training: bool | None) -> Tensors:
        if not self.tie_parents:
            logits = ops.zeros((1, self.num_capsules))
        elif training:
            shape = self.first_logits.shape
            logits = keras.random.truncated_normal(shape, seed=self.seed_generator)
        else:
            logits = self.first_logits
        algorithm = Interest(self.iterations, self.adaptive, self.tie_parents)
        return self.run(algorithm, children, logits, training=training)

    def _published_gain(self, children: float | None, child_dim: int) -> float:
        return squash_gain(self, children, child_dim)

    def _route_rows(self, *arguments: Any) -> Tensors:
        pose, activation, *couplings = super()._route_rows(*arguments)
        if self.adaptive and not self.as_published:
            # A zero interest would score 0 with every item, and so beat every negative
            # score. A copy of the first interest changes no maximum.
            is_spare = ops.all(ops.equal(pose, 0), axis=-1, keepdims=True)
            pose = ops.where(is_spare, pose[:, :1], pose)
            is_spare = ops.squeeze(is_spare, -1)
            activation = ops.where(is_spare, activation[:, :1], activation)
        return pose, activation, *couplings
