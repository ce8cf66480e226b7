"""Variational Bayes routing (Ribeiro, Leontidis and Kollias 2020).

The priors are fixed: one pseudo-vote at 0, of identity scale, with `dim + 1` degrees
of freedom. The formulas are in log space, and never divide by a parent's weight.
"""

import dataclasses
import math
from typing import Any, NamedTuple

from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.ops import checks, gaussians
from keras_caps.ops.algorithm import Algorithm, Children
from keras_caps.ops.axes import batch_first, batch_last
from keras_caps.ops.vectors import agreement, pooled
from keras_caps.ops.votes import Routed, Votes

# The asymptotic series of the digamma function is evaluated this far to the right.
SHIFT = 6


def digamma(x: Tensor) -> Tensor:
    """Exact to 1e-7 for `x >= 1`: the series at `x + SHIFT`, less the steps back."""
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
    """The arguments are `[batch, parents, dim]`, and `weight` has a `dim` of 1."""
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


@dataclasses.dataclass(frozen=True)
class Variational(Algorithm):
    """It gives the mean and the activation's logit, which the layer then normalises."""

    iterations: int
    suits_accelerators = True

    def __post_init__(self) -> None:
        checks.positive_int("iterations", self.iterations)

    def reference(self, children: Children, *tensors: Tensor) -> Tensors:
        votes = children.votes
        logits = None  # [batch, parents, children]
        for remaining in reversed(range(self.iterations)):
            couplings = children.softmax(logits)
            shares = couplings * ops.expand_dims(children.activation, 1)
            weight = ops.sum(shares, axis=-1, keepdims=True)
            mean = pooled(shares, votes) / (1 + weight)
            squares = ops.square(votes - ops.expand_dims(mean, 2))
            fit = posterior(weight, mean, pooled(shares, squares))
            if remaining:
                logits = fit.prior - agreement(squares, fit.precision)
        return mean, fit.activation_logit, couplings

    def portable(self, votes: Votes) -> Routed:
        fitted: Tensors = ()
        for _ in range(self.iterations):
            previous = fitted
            weight, centre, variance = gaussians.moments(votes, *previous)
            mean = centre * weight / (1 + weight)  # the prior draws it towards 0
            scatter = weight * (variance + ops.square(centre - mean))
            fit = posterior(*map(batch_first, (weight, mean, scatter)))
            fitted = mean, batch_last(fit.precision), batch_last(fit.prior)[:, 0]
        return Routed(
            mean,
            batch_last(fit.activation_logit),
            lambda: gaussians.couplings(votes, mean, previous),
        )

    def kernels(self) -> Any:
        from keras_caps.ops.routings.variational_kernel import VariationalKernels

        return VariationalKernels(self)
