"""Agglomerative routing as it is printed, from poses of zero."""

from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.ops.algorithm import Children
from keras_caps.ops.vectors import direction_and_length, einsum


def route(children: Children, temperatures: list[Tensor]) -> Tensors:
    votes = children.weighted_votes
    logits = ops.zeros(ops.shape(votes)[:-1], votes.dtype)  # [batch, parents, children]
    for alpha in [*temperatures[1:], None]:  # each is for the round after
        couplings = children.softmax(logits)
        total = einsum("bpn,bpnd->bpd", couplings, votes)
        pose, length = direction_and_length(total, axis=-1)
        if alpha is not None:
            logits = einsum("bpnd,bpd->bpn", votes, pose / alpha)
    activation = length / (1 + ops.max(length, axis=1, keepdims=True))
    return pose, ops.squeeze(activation, -1), couplings
