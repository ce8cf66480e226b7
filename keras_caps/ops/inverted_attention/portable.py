"""The portable path of inverted attention routing."""

import math

from keras import ops

from keras_caps.backend import Tensor
from keras_caps.ops.inverted_attention.reference import standardized
from keras_caps.ops.votes import Routed, Votes


def route(votes: Votes, gamma: Tensor, beta: Tensor, iterations: int) -> Routed:
    gamma, beta = ops.expand_dims(gamma, -1), ops.expand_dims(beta, -1)
    query = None
    for left in reversed(range(iterations)):
        pose = standardized(votes.pool(query), 1) * gamma + beta
        if left:
            query = pose / math.sqrt(gamma.shape[0])

    def couplings() -> Tensor:
        return votes.couplings(ops.zeros_like(pose) if query is None else query)

    return Routed(pose, 1 + 0 * ops.sum(pose, axis=1), couplings)
