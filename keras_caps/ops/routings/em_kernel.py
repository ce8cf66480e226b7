"""The kernel of EM routing. Its settings are `beta_u` and `beta_a`."""

from typing import Any

from keras_caps.backend.native.ir import Index, Whole, loop, when
from keras_caps.ops.fused import blocks
from keras_caps.ops.fused.functions import log, log_sigmoid, sigmoid
from keras_caps.ops.fused.gaussians import Gaussians
from keras_caps.ops.fused.lanes import (
    Arena,
    Lanes,
    Variable,
    constants,
    lanes,
    maximum,
)
from keras_caps.ops.fused.layout import Sizes
from keras_caps.ops.fused.tile import Tile
from keras_caps.ops.gaussians import EPSILON


class EMKernels(Gaussians):
    def saved_for_backward(self, new: Arena, sizes: Sizes, steps: Whole) -> Any:
        saved = super().saved_for_backward(new, sizes, steps)
        saved.log_sigma = new(self.sweeps, sizes.parents)
        return saved

    def backward_scratch(self, new: Arena, sizes: Sizes, steps: Whole) -> Any:
        grad = super().backward_scratch(new, sizes, steps)
        grad.divisor = new(sizes.parents)
        return grad

    def _logit(self, tile: Tile, t: Index, p: Index) -> tuple[Lanes, ...]:
        """The activation's logit, lambda, a unit of data's cost, and its divisor."""
        saved = tile.saved
        dim, sharpness = tile.sizes.dim, constants(self.algorithm.lambdas)[t]
        unit = dim * tile.settings[0][p] + saved.log_sigma[t, p]
        normalize = self.algorithm.normalize_cost
        divisor = dim * (1 + saved.weight[0, p]) if normalize else lanes(1)
        cost = saved.weight[t, p] * unit / divisor
        offset = tile.settings[1][p]
        return sharpness * (offset - cost), sharpness, unit, divisor

    def fit(self, tile: Tile, t: Index) -> None:
        dim, saved = tile.sizes.dim, tile.saved
        mean, variance, weights = saved.mean[t], saved.variance[t], saved.weight[t]
        for p in loop(tile.parents):
            inverse, logs = 1 / (weights[p] + EPSILON), Variable()
            for d in loop(dim):
                # The reference divides by `weight + EPSILON`, which shifts the mean.
                shift = mean[p, d] * (EPSILON * inverse)
                scatter = variance[p, d] + weights[p] * shift * shift
                mean[p, d] *= weights[p] * inverse
                variance[p, d] = maximum(scatter, 0) * inverse
                floored = variance[p, d] + self.algorithm.variance_floor
                saved.precision[t, p, d] = 0.5 / floored
                logs += log(floored)
            saved.log_sigma[t, p] = 0.5 * logs
            logit = self._logit(tile, t, p)[0]
            saved.prior[t, p] = log_sigmoid(logit) - 0.5 * logs
            saved.activation[p] = sigmoid(logit)

    def fit_gradient(self, tile: Tile, t: Index) -> None:
        with when(self.sweeps - 2, t):
            blocks.clear(tile.grad.divisor, tile.parents)
        for p in loop(tile.parents):
            self._m_step_gradient(tile, t, p)

    def _m_step_gradient(self, tile: Tile, t: Index, p: Index) -> None:
        dim, saved, grad = tile.sizes.dim, tile.saved, tile.grad
        weight = saved.weight[t, p]
        logit, sharpness, unit, divisor = self._logit(tile, t, p)
        upstream = grad.prior[p] + grad.activation[p] * sigmoid(logit)
        grad_offset = upstream * sigmoid(-logit) * sharpness
        grad_cost = -grad_offset / divisor
        tile.grad_settings[p] += grad_cost * weight * dim
        tile.grad_settings[tile.parents + p] += grad_offset
        grad_log_sigma = grad_cost * weight - grad.prior[p]
        grad_weight, inverse = Variable(grad_cost * unit), 1 / (weight + EPSILON)
        if self.algorithm.normalize_cost:
            grad.divisor[p] -= grad_cost * weight * unit / divisor
            with when(t, 1):
                grad_weight += grad.divisor[p] * dim
        for d in loop(dim):
            precision = saved.precision[t, p, d]
            grad_variance = precision * (
                grad_log_sigma - 2 * precision * grad.precision[p, d]
            )
            grad.variance[t, p, d] = grad_variance = grad_variance * inverse
            leak = 2 * EPSILON * grad_variance * saved.mean[t, p, d]
            grad.mean[t, p, d] = (grad.pose[p, d] - leak) * inverse
            grad_weight += -grad_variance * saved.variance[t, p, d]
        grad.weight[t, p] = grad_weight
