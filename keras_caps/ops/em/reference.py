"""Procedure 1 of Hinton et al., with a floor under the variance."""

from collections.abc import Sequence

from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.ops.algorithm import Children
from keras_caps.ops.vectors import agreement, pooled

# Added to a parent's weight, which may be zero.
EPSILON = 1e-7


def route(
    children: Children,
    beta_u: Tensor,
    beta_a: Tensor,
    lambdas: Sequence[float],
    normalize_cost: bool,
    variance_floor: float,
) -> Tensors:
    votes = children.votes
    dim = ops.cast(ops.shape(votes)[-1], votes.dtype)
    logits = None  # [batch, parents, children]
    for iteration, sharpness in enumerate(lambdas):
        couplings = children.softmax(logits)
        shares = couplings * ops.expand_dims(children.activation, 1)
        weight = ops.sum(shares, axis=-1)
        shares = shares / ops.expand_dims(weight + EPSILON, -1)
        mean = pooled(shares, votes)
        squares = ops.square(votes - ops.expand_dims(mean, 2))
        variance = pooled(shares, squares) + variance_floor
        log_sigma = 0.5 * ops.sum(ops.log(variance), axis=-1)
        if iteration == 0:
            divisor = dim * (1 + weight) if normalize_cost else 1.0
        logit = sharpness * (beta_a - weight * (dim * beta_u + log_sigma) / divisor)
        if iteration < len(lambdas) - 1:
            distance = agreement(squares, 0.5 / variance)
            prior = ops.log_sigmoid(logit) - log_sigma
            logits = ops.expand_dims(prior, -1) - distance
    return mean, ops.sigmoid(logit), couplings
