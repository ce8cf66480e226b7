"""The kernel of variational routing. `saved.variance` is the posterior's scale."""

import math
from collections.abc import Iterator
from typing import Any

from keras_caps.backend.native.ir import Index, Whole, loop
from keras_caps.ops.fused import blocks
from keras_caps.ops.fused.functions import exp, log
from keras_caps.ops.fused.gaussians import Gaussians
from keras_caps.ops.fused.lanes import (
    Arena,
    Lanes,
    Variable,
    constants,
)
from keras_caps.ops.fused.layout import Sizes
from keras_caps.ops.fused.tile import Tile
from keras_caps.ops.routings.variational import SHIFT


def _digamma(x: Lanes) -> Lanes:
    """As `variational.digamma`."""
    inverse = 1 / (x + SHIFT)
    squared = inverse * inverse
    series = log(x + SHIFT) - inverse * 0.5 - squared * (1 / 12 - squared * (1 / 120))
    return series - blocks.total([1 / (x + step) for step in range(SHIFT)])


def _trigamma(x: Lanes) -> Lanes:
    """The derivative of `_digamma`."""
    inverse = 1 / (x + SHIFT)
    series = 1 + inverse * (0.5 + inverse * (1 / 6 - inverse * inverse * (1 / 30)))
    steps = [1 / ((x + step) * (x + step)) for step in range(SHIFT)]
    return inverse * series + blocks.total(steps)


def _halves(dim: int, count: Lanes) -> Iterator[tuple[Index, Lanes]]:
    """Each entry, and half the degrees of freedom that are left to it."""
    left = constants([dim - d for d in range(dim)])
    for d in loop(dim):
        yield d, (count + left[d]) * 0.5


def _all_counts(tile: Tile, t: Index) -> Lanes:
    """The sum of the parents' weights, each with the prior's one vote."""
    total = Variable(tile.parents)
    for p in loop(tile.parents):
        total += tile.saved.weight[t, p]
    return total


class VariationalKernels(Gaussians):
    def parent_effort(self, dim: int) -> int:
        return 80 * dim * self.sweeps

    def saved_for_backward(self, new: Arena, sizes: Sizes, steps: Whole) -> Any:
        saved = super().saved_for_backward(new, sizes, steps)
        saved.share = new(sizes.parents)
        return saved

    def fit(self, tile: Tile, t: Index) -> None:
        dim, saved = tile.sizes.dim, tile.saved
        mean, scale = saved.mean[t], saved.variance[t]
        all_counts = _all_counts(tile, t)
        log_total = _digamma(all_counts)
        for p in loop(tile.parents):
            count, log_determinant = 1 + saved.weight[t, p], Variable()
            shrink = saved.weight[t, p] / count
            for d, half in _halves(dim, count):
                # The prior's own vote, at 0, joins the scatter.
                scale[p, d] += 1 + shrink * mean[p, d] * mean[p, d]
                mean[p, d] *= shrink
                saved.precision[t, p, d] = (count + dim) / (2 * scale[p, d])
                log_determinant += _digamma(half) + math.log(2) - log(scale[p, d])
            log_share = _digamma(count) - log_total
            entropy = (dim * math.log(2 * math.pi * math.e) - log_determinant) * 0.5
            saved.prior[t, p] = log_share + (log_determinant - dim / count) * 0.5
            saved.share[p] = share = exp(log_share)
            saved.activation[p] = -share * entropy

    def fit_gradient(self, tile: Tile, t: Index) -> None:
        # `saved.share` and `saved.activation` are the last iteration's. That will do,
        # since `grad.activation` is zero in the others.
        dim, saved, grad = tile.sizes.dim, tile.saved, tile.grad
        all_counts = _all_counts(tile, t)
        grad_log_total = Variable()
        for p in loop(tile.parents):
            count, grad_prior = 1 + saved.weight[t, p], grad.prior[p]
            grad_log_share = grad_prior + grad.activation[p] * saved.activation[p]
            grad_determinant = (grad_prior + grad.activation[p] * saved.share[p]) / 2
            grad_count = Variable(grad_prior * (dim / 2) / (count * count))
            grad_count += grad_log_share * _trigamma(count)
            for d, half in _halves(dim, count):
                inverse = 1 / saved.variance[t, p, d]
                upstream = grad.precision[p, d]
                grad_half = grad_determinant * _trigamma(half)
                grad_count += (grad_half + upstream * inverse) * 0.5
                grad_log = grad_determinant + upstream * saved.precision[t, p, d]
                # The mean is where the scale is least, so it adds nothing to it.
                grad.variance[t, p, d] = -grad_log * inverse
                grad.mean[t, p, d] = grad.pose[p, d] / count
            grad.weight[t, p] = grad_count
            grad_log_total += -grad_log_share
        grad_all = grad_log_total * _trigamma(all_counts)
        for p in loop(tile.parents):
            grad.weight[t, p] += grad_all
