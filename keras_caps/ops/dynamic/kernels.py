"""The fused path of dynamic routing."""

from keras_caps.ops.fused.lengths import PoolingByLength
from keras_caps.ops.fused.sweep import Tile
from keras_caps.ops.lanes import Array, Index, Lanes, loop


def _squashed(length: Lanes) -> Lanes:
    return length * length / (1 + length * length)


def _slope(length: Lanes) -> Lanes:
    shrink = 1 / (1 + length * length)
    return 2 * length * shrink * shrink


class DynamicKernels(PoolingByLength):
    remembers = True

    @property
    def kl_weight(self) -> float:
        return self.algorithm.kl_weight

    def gain(self, tile: Tile, round_: Index, length: Lanes) -> Lanes:
        return _squashed(length) / self.kl_weight

    def gain_gradient(
        self,
        tile: Tile,
        round_: Index,
        length: Lanes,
        of_gain: Lanes,
        of_settings: Array,
    ) -> Lanes:
        return of_gain * _slope(length) / self.kl_weight

    def activate(self, tile: Tile, length: Array, activation: Array) -> None:
        for p in loop(tile.parents):
            activation[p] = _squashed(length[p])

    def activate_gradient(
        self, tile: Tile, length: Array, of_activation: Array
    ) -> None:
        for p in loop(tile.parents):
            of_activation[p] *= _slope(length[p])
