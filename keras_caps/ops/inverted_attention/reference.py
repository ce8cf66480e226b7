"""Inverted attention routing as its authors' code has it, for one layer."""

import math

from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.ops.algorithm import Children
from keras_caps.ops.vectors import einsum

EPSILON = 1e-5


def standardized(x: Tensor, axis: int) -> Tensor:
    x = x - ops.mean(x, axis=axis, keepdims=True)
    return x * ops.rsqrt(ops.mean(x * x, axis=axis, keepdims=True) + EPSILON)


def route(children: Children, gamma: Tensor, beta: Tensor, iterations: int) -> Tensors:
    votes = children.weighted_votes
    logits = None  # [batch, parents, children]
    for left in reversed(range(iterations)):
        couplings = children.softmax(logits)
        total = einsum("bpn,bpnd->bpd", couplings, votes)
        pose = standardized(total, -1) * gamma + beta
        if left:
            logits = einsum("bpnd,bpd->bpn", votes, pose / math.sqrt(gamma.shape[0]))
    return pose, 1 + 0 * ops.sum(pose, axis=-1), couplings  # NaN where the pose is
