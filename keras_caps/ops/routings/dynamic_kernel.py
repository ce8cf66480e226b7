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
        grad_gain: Lanes,
        grad_settings: Array,
    ) -> Lanes:
        return grad_gain * _slope(length) / self.kl_weight

    def activate(self, tile: Tile, length: Array, activation: Array) -> None:
        for p in loop(tile.parents):
            activation[p] = _squashed(length[p])

    def activate_gradient(
        self, tile: Tile, length: Array, grad_activation: Array
    ) -> None:
        for p in loop(tile.parents):
            grad_activation[p] *= _slope(length[p])
