"""The fused path of inverted attention routing. Its settings are `gamma` and `beta`.

`kept.direction` is a sum once standardised, and `kept.length` what it was divided by.
"""

import math
from typing import Any

from keras_caps.ops.fused import blocks
from keras_caps.ops.fused.pooling import Pooling
from keras_caps.ops.fused.sweep import Counts, Tile
from keras_caps.ops.lanes import Arena, Array, Index, Variable, Whole, loop, sqrt, when
from keras_caps.ops.routings.inverted_attention import EPSILON


def _norm_gradient(
    tile: Tile, kept: Any, work: Any, t: Whole, grad_pose: Array, grad_settings: Array
) -> None:
    dim, gamma = tile.sizes.dim, tile.given.setting0
    for p in loop(tile.parents):
        standard, grad_total = kept.direction[t, p], work.grad_total[t, p]
        total, along = Variable(), Variable()
        for d in loop(dim):
            grad_settings[d] += grad_pose[p, d] * standard[d]
            grad_settings[d + dim] += grad_pose[p, d]
            grad_total[d] = grad_standard = grad_pose[p, d] * gamma[d]
            total += grad_standard
            along += grad_standard * standard[d]
        inverse = 1 / kept.length[t, p]
        for d in loop(dim):
            removed = (total + along * standard[d]) * (1 / dim)
            grad_total[d] = (grad_total[d] - removed) * inverse


class InvertedAttentionKernels(Pooling):
    remembers = False

    def kept(self, new: Arena, counts: Counts) -> Any:
        kept = super().kept(new, counts)
        kept.pose = new(counts.parents, counts.dim)
        return kept

    def answer(self, tile: Tile, kept: Any, t: Index) -> None:
        dim, gamma, beta = tile.sizes.dim, tile.given.setting0, tile.given.setting1
        for p in loop(tile.parents):
            own, total = kept.direction[t, p], Variable()
            for d in loop(dim):
                total += own[d]
            mean = total / dim
            for d in loop(dim):
                own[d] -= mean
            variance = blocks.dot(dim, own, own) / dim
            kept.length[t, p] = deviation = sqrt(variance + EPSILON)
            inverse = 1 / deviation
            for d in loop(dim):
                own[d] *= inverse
                kept.pose[p, d] = own[d] * gamma[d] + beta[d]
            with when(t, self.algorithm.iterations - 1):
                for d in loop(dim):
                    kept.query[t + 1, p, d] = kept.pose[p, d] * (1 / math.sqrt(dim))

    def answer_gradient(
        self, tile: Tile, kept: Any, work: Any, t: Index, grad_settings: Array
    ) -> None:
        for i in loop(tile.parents * tile.sizes.dim):
            work.grad_query.shaped()[i] *= 1 / math.sqrt(tile.sizes.dim)
        _norm_gradient(tile, kept, work, t, work.grad_query, grad_settings)

    def conclude(self, tile: Tile, kept: Any) -> None:
        for p in loop(tile.parents):
            activation = Variable(1)
            for d in loop(tile.sizes.dim):
                activation += 0 * kept.pose[p, d]  # NaN where the pose is
            kept.activation[p] = activation

    def conclude_gradient(
        self, tile: Tile, kept: Any, work: Any, grad_settings: Array
    ) -> None:
        last = self.algorithm.iterations - 1
        _norm_gradient(tile, kept, work, last, work.grad_pose, grad_settings)
