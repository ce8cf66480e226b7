"""The fused path of inverted attention routing. Its settings are `gamma` and `beta`.

`kept.direction` is a sum once standardised, and `kept.length` what it was divided by.
"""

import math
from typing import Any

from keras_caps.ops.fused import blocks
from keras_caps.ops.fused.pooling import Pooling
from keras_caps.ops.fused.sweep import Counts, Tile
from keras_caps.ops.inverted_attention.reference import EPSILON
from keras_caps.ops.lanes import Arena, Array, Index, Variable, Whole, loop, sqrt, when


def _norm_gradient(
    tile: Tile, kept: Any, work: Any, t: Whole, of_pose: Array, of_settings: Array
) -> None:
    dim, gamma = tile.sizes.dim, tile.given.setting0
    for p in loop(tile.parents):
        standard, of_total = kept.direction[t, p], work.of_total[t, p]
        total, along = Variable(), Variable()
        for d in loop(dim):
            of_settings[d] += of_pose[p, d] * standard[d]
            of_settings[d + dim] += of_pose[p, d]
            of_total[d] = of_standard = of_pose[p, d] * gamma[d]
            total += of_standard
            along += of_standard * standard[d]
        inverse = 1 / kept.length[t, p]
        for d in loop(dim):
            removed = (total + along * standard[d]) * (1 / dim)
            of_total[d] = (of_total[d] - removed) * inverse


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
        self, tile: Tile, kept: Any, work: Any, t: Index, of_settings: Array
    ) -> None:
        for i in loop(tile.parents * tile.sizes.dim):
            work.of_query.shaped()[i] *= 1 / math.sqrt(tile.sizes.dim)
        _norm_gradient(tile, kept, work, t, work.of_query, of_settings)

    def conclude(self, tile: Tile, kept: Any) -> None:
        for p in loop(tile.parents):
            activation = Variable(1)
            for d in loop(tile.sizes.dim):
                activation += 0 * kept.pose[p, d]  # NaN where the pose is
            kept.activation[p] = activation

    def conclude_gradient(
        self, tile: Tile, kept: Any, work: Any, of_settings: Array
    ) -> None:
        last = self.algorithm.iterations - 1
        _norm_gradient(tile, kept, work, last, work.of_pose, of_settings)
