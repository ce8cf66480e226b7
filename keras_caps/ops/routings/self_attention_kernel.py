"""The kernel of self-attention routing. Its setting is the couplings' bias."""

import math

from keras_caps.backend.native.ir import Index, loop
from keras_caps.ops.fused.biases import add_bias, add_bias_gradient
from keras_caps.ops.fused.bundle import Bundle
from keras_caps.ops.fused.functions import exp
from keras_caps.ops.fused.lanes import Array, Lanes, where
from keras_caps.ops.fused.lengths import PoolingByLength
from keras_caps.ops.fused.pools import pool_for
from keras_caps.ops.fused.tile import Tile


def _saturated(x: Lanes) -> Lanes:
    """`1 - exp(-x)`, by its series where the difference would lose its digits."""
    series = x * (1 - x * (1 / 2 - x * (1 / 6 - x * (1 / 24))))
    return where(x < 0.05, series, 1 - exp(-x))


def _query_scale(tile: Tile) -> float:
    """The query is a plain sum, where the first iteration divides by the parents."""
    return tile.parents / math.sqrt(tile.sizes.dim)


class SelfAttentionKernels(PoolingByLength):
    settings_by_child = True

    def offset(self, bundle: Bundle, couplings: Array) -> None:
        add_bias(bundle, 0, couplings)

    def offset_gradient(self, bundle: Bundle) -> None:
        table = pool_for(bundle.sizes).agree(bundle, bundle.grad.pooled[1])
        add_bias_gradient(bundle, 0, bundle.weighted(table))

    def gain(self, tile: Tile, t: Index, length: Lanes) -> Lanes:
        return length * _query_scale(tile)

    def gain_gradient(
        self, tile: Tile, t: Index, length: Lanes, grad_gain: Lanes
    ) -> Lanes:
        return grad_gain * _query_scale(tile)

    def activate(self, tile: Tile, length: Array, activation: Array) -> None:
        for p in loop(tile.parents):
            activation[p] = _saturated(length[p])

    def activate_gradient(self, tile: Tile, length: Array, gradient: Array) -> None:
        for p in loop(tile.parents):
            gradient[p] *= exp(-length[p])
