"""The fused path of self-attention routing. Its setting is the couplings' bias."""

import math
from collections.abc import Iterator

from keras_caps.ops.fused.functions import exp
from keras_caps.ops.fused.pooling import Pooling
from keras_caps.ops.fused.sweep import Bundle, Tile
from keras_caps.ops.lanes import Array, Index, Lanes, loop, where


def _saturated(x: Lanes) -> Lanes:
    """`1 - exp(-x)`, by its series where the difference would lose its digits."""
    series = x * (1 - x * (1 / 2 - x * (1 / 6 - x * (1 / 24))))
    return where(x < 0.05, series, 1 - exp(-x))


def _query_scale(tile: Tile) -> float:
    """The first round's sum has couplings of one over the parents."""
    return tile.parents_in_group / math.sqrt(tile.sizes.dim)


def _cells(bundle: Bundle) -> Iterator[tuple[Index, Index, Index]]:
    """Each parent and child, and where the child's row of the bias starts."""
    for j in loop(bundle.count):
        row = (bundle.first + j) % bundle.given.weight_rows
        for p in loop(bundle.sizes.parents):
            yield p, j, row * bundle.tile.parents_in_group


class SelfAttentionKernels(Pooling):
    remembers = False

    def offset(self, bundle: Bundle, couplings: Array) -> None:
        for p, j, start in _cells(bundle):
            couplings[p, j] += bundle.tile.of_parent(bundle.given.setting0.at(start), p)

    def offset_gradient(
        self, bundle: Bundle, of_couplings: Array, of_settings: Array
    ) -> None:
        for p, j, start in _cells(bundle):
            of_settings[start + p] += of_couplings[p, j]

    def gain(self, tile: Tile, round_: Index, length: Lanes) -> Lanes:
        return length * _query_scale(tile)

    def gain_gradient(
        self,
        tile: Tile,
        round_: Index,
        length: Lanes,
        of_gain: Lanes,
        of_settings: Array,
    ) -> Lanes:
        return of_gain * _query_scale(tile)

    def activate(self, tile: Tile, length: Array, activation: Array) -> None:
        for p in loop(tile.parents):
            activation[p] = _saturated(length[p])

    def activate_gradient(
        self, tile: Tile, length: Array, of_activation: Array
    ) -> None:
        for p in loop(tile.parents):
            of_activation[p] *= exp(-length[p])
