"""Inverted dot-product attention routing (Tsai et al. 2020).

The formulas are those of the authors' code, for one layer.
"""

import dataclasses
import math
from typing import Any

from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.ops import checks, terms
from keras_caps.ops.algorithm import Algorithm, Children
from keras_caps.ops.vectors import agreement, pooled
from keras_caps.ops.votes import Routed, Votes


def _standardized(x: Tensor, axis: int, epsilon: float) -> Tensor:
    x = x - ops.mean(x, axis=axis, keepdims=True)
    return x * ops.rsqrt(ops.mean(x * x, axis=axis, keepdims=True) + epsilon)


@dataclasses.dataclass(frozen=True)
class InvertedAttention(Algorithm):
    """It takes the layer norm's `gamma` and `beta`, each `[dim]`.

    Its activations are all 1, or NaN where the pose is.
    """

    iterations: int
    epsilon: float = 1e-5  # of the layer norm
    needs = "sums"

    def __post_init__(self) -> None:
        checks.positive_int("iterations", self.iterations)

    def reference(self, children: Children, *tensors: Tensor) -> Tensors:
        (gamma, beta), votes = tensors, children.weighted_votes
        logits = None  # [batch, parents, children]
        for remaining in reversed(range(self.iterations)):
            couplings = children.softmax(logits)
            total = pooled(couplings, votes)
            pose = _standardized(total, -1, self.epsilon) * gamma + beta
            if remaining:
                query = pose / math.sqrt(gamma.shape[0])
                logits = agreement(votes, query)
        return pose, terms.full_like(ops.sum(pose, axis=-1), 1), couplings

    def portable(self, votes: Votes, gamma: Tensor, beta: Tensor) -> Routed:
        gamma, beta = ops.expand_dims(gamma, -1), ops.expand_dims(beta, -1)
        query = None
        for remaining in reversed(range(self.iterations)):
            pose = _standardized(votes.pool(query), 1, self.epsilon) * gamma + beta
            if remaining:
                query = pose / math.sqrt(gamma.shape[0])

        def couplings() -> Tensor:
            return votes.couplings(ops.zeros_like(pose) if query is None else query)

        return Routed(pose, terms.full_like(ops.sum(pose, axis=1), 1), couplings)

    def kernels(self) -> Any:
        from keras_caps.ops.routings import inverted_attention_kernel

        return inverted_attention_kernel.InvertedAttentionKernels(self)
