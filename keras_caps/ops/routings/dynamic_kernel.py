"""The kernel of dynamic routing."""

from keras_caps.backend.native.ir import Index, loop
from keras_caps.ops.fused.lanes import Array, Lanes
from keras_caps.ops.fused.lengths import PoolingByLength
from keras_caps.ops.fused.tile import Tile


def _squashed(length: Lanes) -> Lanes:
    return length * length / (1 + length * length)


def _squashed_slope(length: Lanes) -> Lanes:
    shrink = 1 / (1 + length * length)
    return 2 * length * shrink * shrink


class DynamicKernels(PoolingByLength):
    accumulates = True

    @property
    def kl_weight(self) -> float:
        return self.algorithm.kl_weight

    def gain(self, tile: Tile, t: Index, length: Lanes) -> Lanes:
        return _squashed(length) / self.kl_weight

    def gain_gradient(
        self, tile: Tile, t: Index, length: Lanes, grad_gain: Lanes
    ) -> Lanes:
        return grad_gain * _squashed_slope(length) / self.kl_weight

    def activate(self, tile: Tile, length: Array, activation: Array) -> None:
        for p in loop(tile.parents):
            activation[p] = _squashed(length[p])

    def activate_gradient(self, tile: Tile, length: Array, gradient: Array) -> None:
        for p in loop(tile.parents):
            gradient[p] *= _squashed_slope(length[p])
