"""The fused path of EM routing. Its settings are `beta_u` and `beta_a`."""

from typing import Any

from keras_caps.ops.fused import blocks
from keras_caps.ops.fused.functions import log, log_sigmoid, sigmoid
from keras_caps.ops.fused.gaussians import Gaussians
from keras_caps.ops.fused.sweep import Counts, Tile
from keras_caps.ops.gaussians import EPSILON
from keras_caps.ops.lanes import (
    Arena,
    Array,
    Index,
    Lanes,
    Variable,
    constants,
    lanes,
    loop,
    maximum,
    when,
)


class EMKernels(Gaussians):
    def kept(self, new: Arena, counts: Counts) -> Any:
        kept = super().kept(new, counts)
        kept.log_sigma = new(self.algorithm.iterations, counts.parents)
        return kept

    def work(self, new: Arena, counts: Counts) -> Any:
        work = super().work(new, counts)
        work.grad_divisor = new(counts.parents)
        return work

    def _logit(self, tile: Tile, kept: Any, t: Index, p: Index) -> tuple[Lanes, ...]:
        """The activation's logit; lambda; the cost of a unit of data; its divisor."""
        dim, sharpness = tile.sizes.dim, constants(self.algorithm.lambdas)[t]
        unit = dim * tile.parent_setting(tile.given.setting0, p) + kept.log_sigma[t, p]
        normalize = self.algorithm.normalize_cost
        divisor = dim * (1 + kept.weight[0, p]) if normalize else lanes(1)
        cost = kept.weight[t, p] * unit / divisor
        offset = tile.parent_setting(tile.given.setting1, p)
        return sharpness * (offset - cost), sharpness, unit, divisor

    def fit(self, tile: Tile, kept: Any, t: Index) -> None:
        dim = tile.sizes.dim
        mean, variance, weights = kept.mean[t], kept.variance[t], kept.weight[t]
        for p in loop(tile.parents):
            inverse, logs = 1 / (weights[p] + EPSILON), Variable()
            for d in loop(dim):
                shift = mean[p, d] * (EPSILON * inverse)
                scatter = variance[p, d] + weights[p] * shift * shift
                mean[p, d] *= weights[p] * inverse
                variance[p, d] = maximum(scatter, 0) * inverse
                floored = variance[p, d] + self.algorithm.variance_floor
                kept.precision[t, p, d] = 0.5 / floored
                logs += log(floored)
            kept.log_sigma[t, p] = 0.5 * logs
            logit = self._logit(tile, kept, t, p)[0]
            kept.prior[t, p] = log_sigmoid(logit) - 0.5 * logs
            kept.activation[p] = sigmoid(logit)

    def backward(self, tile: Tile, kept: Any, work: Any, grad_settings: Array) -> None:
        blocks.clear(work.grad_divisor, tile.parents)
        super().backward(tile, kept, work, grad_settings)

    def fit_gradient(
        self, tile: Tile, kept: Any, work: Any, t: Index, grad_settings: Array
    ) -> None:
        for p in loop(tile.parents):
            self._m_step_gradient(tile, kept, work, t, p, grad_settings)

    def _m_step_gradient(
        self, tile: Tile, kept: Any, work: Any, t: Index, p: Index, grad_settings: Array
    ) -> None:
        dim, parents, weight = tile.sizes.dim, tile.sizes.parents, kept.weight[t, p]
        logit, sharpness, unit, divisor = self._logit(tile, kept, t, p)
        upstream = work.grad_prior[p] + work.grad_activation[p] * sigmoid(logit)
        grad_offset = upstream * sigmoid(-logit) * sharpness
        grad_cost = -grad_offset / divisor
        grad_settings[p % parents] += grad_cost * weight * dim
        grad_settings[p % parents + parents] += grad_offset
        grad_log_sigma = grad_cost * weight - work.grad_prior[p]
        grad_weight, inverse = Variable(grad_cost * unit), 1 / (weight + EPSILON)
        if self.algorithm.normalize_cost:
            work.grad_divisor[p] -= grad_cost * weight * unit / divisor
            with when(t, 1):
                grad_weight += work.grad_divisor[p] * dim
        for d in loop(dim):
            precision = kept.precision[t, p, d]
            grad_variance = precision * (
                grad_log_sigma - 2 * precision * work.grad_precision[p, d]
            )
            work.grad_variance[t, p, d] = grad_variance = grad_variance * inverse
            leak = 2 * EPSILON * grad_variance * kept.mean[t, p, d]
            work.grad_mean[t, p, d] = (work.grad_pose[p, d] - leak) * inverse
            grad_weight += -grad_variance * kept.variance[t, p, d]
        work.grad_weight[t, p] = grad_weight
