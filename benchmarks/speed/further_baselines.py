"""The einsum versions of the routings that have no kernel, with linear transforms."""

import math

from keras import ops

from benchmarks.speed.baselines import (
    Tensor,
    agree,
    linear,
    pool,
    softmax_over_parents,
    unit_and_length,
)
from keras_caps.ops.routings.variational import posterior


def _standardized(x: Tensor, axis: int) -> Tensor:
    mean, variance = ops.moments(x, [axis], keepdims=True)
    return (x - mean) * ops.rsqrt(variance + 1e-5)


def self_attention(
    pose: Tensor, activation: Tensor, kernel: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    """The published code forms the votes' Gram matrix, which is far slower."""
    votes = linear(pose * activation[..., None], kernel)
    query = ops.sum(votes, axis=2) / math.sqrt(votes.shape[-1])
    couplings = softmax_over_parents(agree(votes, query)) + ops.transpose(bias)
    pose, length = unit_and_length(pool(couplings, votes))
    return pose, 1 - ops.exp(-length)


def self_routing(
    pose: Tensor, activation: Tensor, kernel: Tensor, router: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    logits = ops.einsum("bni,nip->bpn", pose, router) + ops.transpose(bias)
    shares = softmax_over_parents(logits) * activation[:, None]
    weight = ops.sum(shares, axis=-1)
    pose = pool(shares, linear(pose, kernel)) / weight[..., None]
    return pose, weight / ops.sum(activation, axis=-1, keepdims=True)


def variational(
    pose: Tensor, activation: Tensor, kernel: Tensor, training: bool
) -> tuple[Tensor, Tensor]:
    """It borrows `posterior`, which handles no vote and takes next to no time."""
    votes = linear(pose, kernel)
    logits = ops.zeros(ops.shape(votes)[:-1])
    for left in 2, 1, 0:
        shares = softmax_over_parents(logits) * activation[:, None]
        weight = ops.sum(shares, axis=-1, keepdims=True)
        mean = pool(shares, votes) / (1 + weight)
        squares = ops.square(votes - mean[:, :, None])
        fit = posterior(weight, mean, pool(shares, squares))
        if left:
            logits = fit.prior - agree(squares, fit.precision)
    if not training:  # an untrained batch norm changes nothing
        return mean, ops.sigmoid(fit.activation_logit)
    centre, variance = ops.moments(mean, [0, 2], keepdims=True)
    pose = (mean - centre) * ops.rsqrt(variance + 1e-5)
    return pose, ops.sigmoid(_standardized(fit.activation_logit, 0))


def inverted_attention(
    pose: Tensor, activation: Tensor, kernel: Tensor, *weights: Tensor
) -> tuple[Tensor, Tensor]:
    gamma, beta, head, head_bias = weights
    votes = linear(pose * activation[..., None], kernel)
    pose = _standardized(ops.sum(votes, axis=2) / votes.shape[1], -1) * gamma + beta
    logits = agree(votes, pose / math.sqrt(votes.shape[-1]))
    pose = _standardized(pool(softmax_over_parents(logits), votes), -1) * gamma + beta
    return pose, ops.sigmoid(ops.sum(pose * head[:, 0], axis=-1) + head_bias)


def interest(pose: Tensor, activation: Tensor, kernel: Tensor) -> tuple[Tensor, Tensor]:
    votes = linear(pose * activation[..., None], kernel)
    fixed, logits = ops.stop_gradient(votes), ops.zeros(ops.shape(votes)[:-1])
    for left in 2, 1, 0:
        total = pool(softmax_over_parents(logits), fixed if left else votes)
        pose, length = unit_and_length(total)
        activation = length**2 / (1 + length**2)
        if left:
            logits = logits + agree(fixed, pose * activation[..., None])
    return pose, activation
