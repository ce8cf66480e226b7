"""Agglomerative routing as it is printed, from poses of zero."""

from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.ops.algorithm import Children
from keras_caps.ops.vectors import direction_and_length, einsum


def route(children: Children, temperatures: list[Tensor]) -> Tensors:
    votes = children.weighted_votes
    pose = ops.zeros_like(ops.sum(votes, axis=2))  # [batch, parents, dim]
    for alpha in temperatures:
        couplings = children.softmax(einsum("bpnd,bpd->bpn", votes, pose / alpha))
        total = einsum("bpn,bpnd->bpd", couplings, votes)
        pose, length = direction_and_length(total, axis=-1)
    activation = length / (1 + ops.max(length, axis=1, keepdims=True))
    return pose, ops.squeeze(activation, -1), couplings
