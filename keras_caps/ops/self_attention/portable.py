"""The portable path of self-attention routing."""

import math

from keras import ops

from keras_caps.backend import Tensor
from keras_caps.ops.self_attention.reference import saturated_length
from keras_caps.ops.vectors import direction_and_length
from keras_caps.ops.votes import Routed, Votes


def route(votes: Votes, bias: Tensor) -> Routed:
    evenly = votes.pool(None)
    query = evenly * (votes.parents / math.sqrt(evenly.shape[1]))
    couplings = votes.couplings(query)
    bias = ops.tile(ops.transpose(bias), (1, ops.shape(couplings)[1] // bias.shape[0]))
    total = votes.weigh(couplings + ops.expand_dims(bias, -1))
    pose, length = direction_and_length(total, axis=1)
    return Routed(pose, saturated_length(length[:, 0]), lambda: couplings)
