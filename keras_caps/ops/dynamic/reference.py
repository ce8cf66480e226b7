"""Dynamic routing as it is printed."""

from keras import ops

from keras_caps.backend import Tensors
from keras_caps.ops.algorithm import Children
from keras_caps.ops.vectors import (
    agreement,
    direction_and_length,
    pooled,
    squashed_length,
)


def route(children: Children, iterations: int, kl_weight: float) -> Tensors:
    votes = children.weighted_votes
    logits = None  # [batch, parents, children]
    for left in reversed(range(iterations)):
        couplings = children.softmax(logits)
        pose, length = direction_and_length(pooled(couplings, votes), axis=-1)
        activation = squashed_length(length)
        if left:
            rise = agreement(votes, pose * (activation / kl_weight))
            logits = rise if logits is None else logits + rise
    return pose, ops.squeeze(activation, -1), couplings
