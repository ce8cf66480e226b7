"""The fused path of self-attention routing. Its setting is the couplings' bias."""

import math
from collections.abc import Iterator

from keras_caps.ops.fused.functions import exp
from keras_caps.ops.fused.lengths import PoolingByLength
from keras_caps.ops.fused.sweep import Bundle, Tile
from keras_caps.ops.lanes import Array, Index, Lanes, loop, where


def _saturated(x: Lanes) -> Lanes:
    """`1 - exp(-x)`, by its series where the difference would lose its digits."""
    series = x * (1 - x * (1 / 2 - x * (1 / 6 - x * (1 / 24))))
    return where(x < 0.05, series, 1 - exp(-x))


def _query_scale(tile: Tile) -> float:
    """The first round's sum has couplings of one over the parents."""
    return tile.parents_in_group / math.sqrt(tile.sizes.dim)


def _cells(bundle: Bundle) -> Iterator[tuple[Index, Index, Index, Index]]:
    """Each row and child, where the child's row of the bias starts, and the parent."""
    for link in loop(bundle.link_count):
        for j in loop(bundle.count):
            start = bundle.weight_row(link, j) * bundle.tile.parents_in_group
            for p in loop(bundle.sizes.parents):
                yield link * bundle.sizes.parents + p, j, start, p


class SelfAttentionKernels(PoolingByLength):
    remembers = False

    def offset(self, bundle: Bundle, couplings: Array) -> None:
        bias = bundle.given.setting0
        for row, j, start, p in _cells(bundle):
            couplings[row, j] += bundle.tile.parent_setting(bias.at(start), p)

    def offset_gradient(
        self, bundle: Bundle, grad_couplings: Array, grad_settings: Array
    ) -> None:
        for row, j, start, p in _cells(bundle):
            grad_settings[start + p] += grad_couplings[row, j]

    def gain(self, tile: Tile, round_: Index, length: Lanes) -> Lanes:
        return length * _query_scale(tile)

    def gain_gradient(
        self,
        tile: Tile,
        round_: Index,
        length: Lanes,
        grad_gain: Lanes,
        grad_settings: Array,
    ) -> Lanes:
        return grad_gain * _query_scale(tile)

    def activate(self, tile: Tile, length: Array, activation: Array) -> None:
        for p in loop(tile.parents):
            activation[p] = _saturated(length[p])

    def activate_gradient(
        self, tile: Tile, length: Array, grad_activation: Array
    ) -> None:
        for p in loop(tile.parents):
            grad_activation[p] *= exp(-length[p])
