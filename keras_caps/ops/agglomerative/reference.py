"""Agglomerative routing as it is printed, from poses of zero."""

from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.ops.algorithm import Children
from keras_caps.ops.vectors import agreement, direction_and_length, pooled


def route(children: Children, temperatures: list[Tensor]) -> Tensors:
    votes = children.weighted_votes
    logits = None  # [batch, parents, children]
    for alpha in [*temperatures[1:], None]:  # each is for the round after
        couplings = children.softmax(logits)
        pose, length = direction_and_length(pooled(couplings, votes), axis=-1)
        if alpha is not None:
            logits = agreement(votes, pose / alpha)
    activation = length / (1 + ops.max(length, axis=1, keepdims=True))
    return pose, ops.squeeze(activation, -1), couplings
