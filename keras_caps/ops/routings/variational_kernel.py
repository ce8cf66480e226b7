"""The fused path of variational routing. `kept.variance` is the posterior's scale."""

import math
from collections.abc import Iterator
from typing import Any

from keras_caps.ops.fused import blocks
from keras_caps.ops.fused.functions import exp, log
from keras_caps.ops.fused.gaussians import Gaussians
from keras_caps.ops.fused.sweep import Counts, Tile
from keras_caps.ops.lanes import Arena, Array, Index, Lanes, Variable, constants, loop
from keras_caps.ops.routings.variational import SHIFT


def _digamma(x: Lanes) -> Lanes:
    """As `posterior.digamma`."""
    inverse = 1 / (x + SHIFT)
    squared = inverse * inverse
    series = log(x + SHIFT) - inverse * 0.5 - squared * (1 / 12 - squared * (1 / 120))
    return series - blocks.total([1 / (x + step) for step in range(SHIFT)])


def _trigamma(x: Lanes) -> Lanes:
    """The slope of that."""
    inverse = 1 / (x + SHIFT)
    series = 1 + inverse * (0.5 + inverse * (1 / 6 - inverse * inverse * (1 / 30)))
    steps = [1 / ((x + step) * (x + step)) for step in range(SHIFT)]
    return inverse * series + blocks.total(steps)


def _halves(dim: int, count: Lanes) -> Iterator[tuple[Index, Lanes]]:
    """Each entry, and half the degrees of freedom that are left to it."""
    left = constants([dim - d for d in range(dim)])
    for d in loop(dim):
        yield d, (count + left[d]) * 0.5


def _groups(tile: Tile, weight: Array) -> Iterator[tuple[Index, Lanes]]:
    """Each group's first parent, and the sum of its parents' counts."""
    for group in loop(tile.given.groups):
        first = group * tile.sizes.parents
        yield first, tile.total(weight.at(first)) + tile.parents_in_group


class VariationalKernels(Gaussians):
    def parent_effort(self, dim: int) -> int:
        return 80 * dim * self.sweeps

    def kept(self, new: Arena, counts: Counts) -> Any:
        kept = super().kept(new, counts)
        kept.share = new(counts.parents)
        return kept

    def fit(self, tile: Tile, kept: Any, t: Index) -> None:
        dim, mean, scale = tile.sizes.dim, kept.mean[t], kept.variance[t]
        for first, all_counts in _groups(tile, kept.weight[t]):
            log_total = _digamma(all_counts)
            for p in loop(first + tile.sizes.parents, start=first):
                count, log_determinant = 1 + kept.weight[t, p], Variable()
                shrink = kept.weight[t, p] / count
                for d, half in _halves(dim, count):
                    # The prior's own vote, at 0, joins the scatter.
                    scale[p, d] += 1 + shrink * mean[p, d] * mean[p, d]
                    mean[p, d] *= shrink
                    kept.precision[t, p, d] = (count + dim) / (2 * scale[p, d])
                    log_determinant += _digamma(half) + math.log(2) - log(scale[p, d])
                log_share = _digamma(count) - log_total
                entropy = (dim * math.log(2 * math.pi * math.e) - log_determinant) * 0.5
                kept.prior[t, p] = log_share + (log_determinant - dim / count) * 0.5
                kept.share[p] = share = exp(log_share)
                kept.activation[p] = -share * entropy

    def fit_gradient(
        self, tile: Tile, kept: Any, work: Any, t: Index, grad_settings: Array
    ) -> None:
        # `share` and `activation` are the last round's, and no other has upstream.
        dim = tile.sizes.dim
        for first, all_counts in _groups(tile, kept.weight[t]):
            grad_log_total, end = Variable(), first + tile.sizes.parents
            for p in loop(end, start=first):
                count, grad_prior = 1 + kept.weight[t, p], work.grad_prior[p]
                grad_log_share = (
                    grad_prior + work.grad_activation[p] * kept.activation[p]
                )
                grad_determinant = (
                    grad_prior + work.grad_activation[p] * kept.share[p]
                ) / 2
                grad_count = Variable(grad_prior * (dim / 2) / (count * count))
                grad_count += grad_log_share * _trigamma(count)
                for d, half in _halves(dim, count):
                    inverse = 1 / kept.variance[t, p, d]
                    upstream = work.grad_precision[p, d]
                    grad_half = grad_determinant * _trigamma(half)
                    grad_count += (grad_half + upstream * inverse) * 0.5
                    grad_log = grad_determinant + upstream * kept.precision[t, p, d]
                    # The mean is where the scale is least, so it adds nothing to it.
                    work.grad_variance[t, p, d] = -grad_log * inverse
                    work.grad_mean[t, p, d] = work.grad_pose[p, d] / count
                work.grad_weight[t, p] = grad_count
                grad_log_total += -grad_log_share
            grad_all = grad_log_total * _trigamma(all_counts)
            for p in loop(end, start=first):
                work.grad_weight[t, p] += grad_all
