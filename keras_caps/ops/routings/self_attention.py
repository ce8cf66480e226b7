"""Self-attention routing (Mazzia, Salvetti and Chiaberge 2021).

The formulas are those of Efficient-CapsNet's code.
"""

import dataclasses
import math
from typing import Any

from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.ops.algorithm import Algorithm, Children
from keras_caps.ops.vectors import (
    agreement,
    direction_and_length,
    pooled,
    saturated_length,
)
from keras_caps.ops.votes import Routed, Votes


def _for_each_child(bias: Tensor, children: int) -> Tensor:
    """`[rows, parents]` to `[parents, children]`."""
    return ops.tile(ops.transpose(bias), (1, children // bias.shape[0]))


@dataclasses.dataclass(frozen=True)
class SelfAttention(Algorithm):
    """It takes a bias, `[rows, parents]`. Child `i` has the row `i % rows`."""

    needs = "children"
    iterations = 2  # The kernel makes the plain sum, and then the coupled one.

    def reference(self, children: Children, *tensors: Tensor) -> Tensors:
        votes = children.weighted_votes
        # The logits are the row sums of the votes' Gram matrix, which is never formed.
        query = ops.sum(votes, axis=2) / math.sqrt(votes.shape[-1])
        couplings = children.softmax(agreement(votes, query))
        bias = _for_each_child(tensors[0], ops.shape(votes)[2])
        total = pooled(couplings + bias, votes)
        pose, length = direction_and_length(total, axis=-1)
        return pose, saturated_length(ops.squeeze(length, -1)), couplings

    def portable(self, votes: Votes, bias: Tensor) -> Routed:
        evenly = votes.pool(None)
        query = evenly * (votes.parents / math.sqrt(evenly.shape[1]))
        couplings = votes.couplings(query)
        bias = _for_each_child(bias, ops.shape(couplings)[1])
        total = votes.weigh(couplings + ops.expand_dims(bias, -1))
        pose, length = direction_and_length(total, axis=1)
        return Routed(pose, saturated_length(length[:, 0]), lambda: couplings)

    def kernels(self) -> Any:
        from keras_caps.ops.routings.self_attention_kernel import SelfAttentionKernels

        return SelfAttentionKernels(self)
