"""Self-attention routing as Efficient-CapsNet's code has it."""

import math

from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.ops.algorithm import Children
from keras_caps.ops.vectors import direction_and_length, einsum


def saturated_length(length: Tensor) -> Tensor:
    """`1 - exp(-length)`, exact near 0 too. `expm1` does not convert to LiteRT."""
    half = ops.tanh(length / 2)
    return 2 * half / (1 + half)


def route(children: Children, bias: Tensor) -> Tensors:
    votes = children.weighted_votes
    # The row sums of the votes' Gram matrix, which is never formed.
    query = ops.sum(votes, axis=2) / math.sqrt(votes.shape[-1])
    couplings = children.softmax(einsum("bpnd,bpd->bpn", votes, query))
    bias = ops.tile(ops.transpose(bias), (1, ops.shape(votes)[2] // bias.shape[0]))
    total = einsum("bpn,bpnd->bpd", couplings + bias, votes)
    pose, length = direction_and_length(total, axis=-1)
    return pose, saturated_length(ops.squeeze(length, -1)), couplings
