"""Dynamic routing as it is printed."""

from keras import ops

from keras_caps.backend import Tensors
from keras_caps.ops.algorithm import Children
from keras_caps.ops.vectors import direction_and_length, einsum, squashed_length


def route(children: Children, iterations: int, kl_weight: float) -> Tensors:
    votes = children.weighted_votes
    logits = ops.zeros(ops.shape(votes)[:-1], votes.dtype)  # [batch, parents, children]
    for left in reversed(range(iterations)):
        couplings = children.softmax(logits)
        total = einsum("bpn,bpnd->bpd", couplings, votes)
        pose, length = direction_and_length(total, axis=-1)
        activation = squashed_length(length)
        if left:
            logits = logits + einsum(
                "bpnd,bpd->bpn", votes, pose * (activation / kl_weight)
            )
    return pose, ops.squeeze(activation, -1), couplings
