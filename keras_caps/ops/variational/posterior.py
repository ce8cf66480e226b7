"""What follows for each parent from the weight, mean and scatter of its votes.

The priors are fixed: one pseudo-vote at 0, of identity scale, with `dim + 1` degrees
of freedom. Tensors are `[batch, parents, dim]`, or of size 1 along `dim`.
"""

import math
from typing import NamedTuple

from keras import ops

from keras_caps.backend import Tensor

SHIFT = 6


def digamma(x: Tensor) -> Tensor:
    """To 1e-7 from 1 on: the asymptotic series at `x + 6`, and the steps back."""
    steps = ops.expand_dims(x, -1) + ops.arange(SHIFT, dtype=x.dtype)
    inverse = 1 / (x + SHIFT)
    squared = inverse * inverse
    series = ops.log(x + SHIFT) - inverse / 2 - squared * (1 / 12 - squared / 120)
    return series - ops.sum(1 / steps, axis=-1)


class Posterior(NamedTuple):
    """A vote's logit is `prior - sum(precision * (vote - mean)^2)`."""

    prior: Tensor
    precision: Tensor
    activation_logit: Tensor


def posterior(weight: Tensor, mean: Tensor, scatter: Tensor) -> Posterior:
    dim, count = mean.shape[-1], 1 + weight
    freedom, scale = dim + count, 1 + mean * mean + scatter
    log_share = digamma(count) - digamma(ops.sum(count, axis=1, keepdims=True))
    halves = (freedom - ops.arange(dim, dtype=mean.dtype)) / 2
    log_determinant = ops.sum(digamma(halves) + ops.log(2 / scale), -1, keepdims=True)
    entropy = (dim * math.log(2 * math.pi * math.e) - log_determinant) / 2
    return Posterior(
        log_share + (log_determinant - dim / count) / 2,
        freedom / (2 * scale),
        ops.squeeze(-ops.exp(log_share) * entropy, -1),
    )
