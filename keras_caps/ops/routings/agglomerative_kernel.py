"""The kernel of agglomerative routing. Its setting is each iteration's temperature."""

from keras_caps.backend.native.ir import Index, loop
from keras_caps.ops.fused import blocks
from keras_caps.ops.fused.lanes import Array, Lanes, Variable, maximum, where
from keras_caps.ops.fused.lengths import PoolingByLength
from keras_caps.ops.fused.tile import Tile


def _longest(tile: Tile, length: Array) -> Lanes:
    longest = Variable()
    for p in loop(tile.parents):
        # Adding `0 * length` passes NaN on.
        longest.set(maximum(longest, length[p]) + 0 * length[p])
    return longest


class AgglomerativeKernels(PoolingByLength):
    def gain(self, tile: Tile, t: Index, length: Lanes) -> Lanes:
        return 1 / tile.settings[0][t]

    def gain_gradient(
        self, tile: Tile, t: Index, length: Lanes, grad_gain: Lanes
    ) -> float:
        gain = self.gain(tile, t, length)
        tile.grad_settings[t] -= grad_gain * gain * gain
        return 0.0

    def activate(self, tile: Tile, length: Array, activation: Array) -> None:
        longest = _longest(tile, length)
        for p in loop(tile.parents):
            activation[p] = length[p] / (1 + longest)

    def activate_gradient(self, tile: Tile, length: Array, gradient: Array) -> None:
        longest, ties = _longest(tile, length), Variable()
        shrink = 1 / (1 + longest)
        for p in loop(tile.parents):
            ties += where(length[p] < longest, 0, 1)
        grad_longest = (
            -blocks.dot(tile.parents, gradient, length) * shrink * shrink / ties
        )
        for p in loop(tile.parents):
            gradient[p] = gradient[p] * shrink + where(
                length[p] < longest, 0, grad_longest
            )
