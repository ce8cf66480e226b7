"""The kernel of inverted attention routing. Its settings are `gamma` and `beta`.

`saved.direction` is a standardised sum, and `saved.length` its standard deviation.
"""

import math
from typing import Any

from keras_caps.backend.native.ir import Index, Whole, loop, when
from keras_caps.ops.fused import blocks
from keras_caps.ops.fused.lanes import (
    Arena,
    Array,
    Variable,
    sqrt,
)
from keras_caps.ops.fused.layout import Sizes
from keras_caps.ops.fused.pooling import Pooling
from keras_caps.ops.fused.tile import Tile


def _norm_gradient(tile: Tile, t: Whole, grad_pose: Array) -> None:
    dim, gamma, saved, grad = tile.sizes.dim, tile.settings[0], tile.saved, tile.grad
    for p in loop(tile.parents):
        standard, grad_total = saved.direction[t, p], grad.total[t, p]
        total, along = Variable(), Variable()
        for d in loop(dim):
            tile.grad_settings[d] += grad_pose[p, d] * standard[d]
            tile.grad_settings[d + dim] += grad_pose[p, d]
            grad_total[d] = grad_standard = grad_pose[p, d] * gamma[d]
            total += grad_standard
            along += grad_standard * standard[d]
        inverse = 1 / saved.length[t, p]
        for d in loop(dim):
            removed = (total + along * standard[d]) * (1 / dim)
            grad_total[d] = (grad_total[d] - removed) * inverse


class InvertedAttentionKernels(Pooling):
    def saved_for_backward(self, new: Arena, sizes: Sizes, steps: Whole) -> Any:
        saved = super().saved_for_backward(new, sizes, steps)
        saved.pose = new(sizes.parents, sizes.dim)
        return saved

    def next_query(self, tile: Tile, t: Index) -> None:
        dim, (gamma, beta), saved = tile.sizes.dim, tile.settings, tile.saved
        for p in loop(tile.parents):
            own, total = saved.direction[t, p], Variable()
            for d in loop(dim):
                total += own[d]
            mean = total / dim
            for d in loop(dim):
                own[d] -= mean
            variance = blocks.dot(dim, own, own) / dim
            saved.length[t, p] = deviation = sqrt(variance + self.algorithm.epsilon)
            inverse = 1 / deviation
            for d in loop(dim):
                own[d] *= inverse
                saved.pose[p, d] = own[d] * gamma[d] + beta[d]
            with when(t, self.sweeps - 1):
                for d in loop(dim):
                    saved.query[t + 1, p, d] = saved.pose[p, d] * (1 / math.sqrt(dim))

    def next_query_gradient(self, tile: Tile, t: Index) -> None:
        for i in loop(tile.parents * tile.sizes.dim):
            tile.grad.query.shaped()[i] *= 1 / math.sqrt(tile.sizes.dim)
        _norm_gradient(tile, t, tile.grad.query)

    def conclude(self, tile: Tile) -> None:
        for p in loop(tile.parents):
            activation = Variable(1)
            for d in loop(tile.sizes.dim):
                activation += 0 * tile.saved.pose[p, d]  # This passes NaN on.
            tile.saved.activation[p] = activation

    def conclude_gradient(self, tile: Tile) -> None:
        last = self.sweeps - 1
        _norm_gradient(tile, last, tile.grad.pose)
