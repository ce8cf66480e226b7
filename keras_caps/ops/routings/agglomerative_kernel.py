"""The fused path of agglomerative routing. Its setting is each round's temperature."""

from collections.abc import Iterator

from keras_caps.ops.fused import blocks
from keras_caps.ops.fused.lengths import PoolingByLength
from keras_caps.ops.fused.sweep import Tile
from keras_caps.ops.lanes import Array, Index, Lanes, Variable, loop, maximum, where


def _groups(tile: Tile, *arrays: Array) -> Iterator[tuple]:
    """For each group, its longest of the first array, and its part of each."""
    parents = tile.sizes.parents
    for group in loop(tile.given.groups):
        parts, longest = [x.shaped(parents)[group] for x in arrays], Variable()
        for p in loop(parents):
            # The product lets a NaN through.
            longest.set(maximum(longest, parts[0][p]) + 0 * parts[0][p])
        yield tile.largest(longest), *parts


class AgglomerativeKernels(PoolingByLength):
    remembers = False

    def gain(self, tile: Tile, round_: Index, length: Lanes) -> Lanes:
        return 1 / tile.given.setting0[round_]

    def gain_gradient(
        self,
        tile: Tile,
        round_: Index,
        length: Lanes,
        grad_gain: Lanes,
        grad_settings: Array,
    ) -> float:
        gain = self.gain(tile, round_, length)
        grad_settings[round_] -= grad_gain * gain * gain
        return 0.0

    def activate(self, tile: Tile, length: Array, activation: Array) -> None:
        for longest, lengths, activations in _groups(tile, length, activation):
            for p in loop(tile.sizes.parents):
                activations[p] = lengths[p] / (1 + longest)

    def activate_gradient(
        self, tile: Tile, length: Array, grad_activation: Array
    ) -> None:
        parents = tile.sizes.parents
        for longest, lengths, upstream in _groups(tile, length, grad_activation):
            shrink, ties = 1 / (1 + longest), Variable()
            for p in loop(parents):
                ties += where(lengths[p] < longest, 0, 1)
            grad_longest = (
                -blocks.dot(parents, upstream, lengths) * shrink * shrink / ties
            )
            for p in loop(parents):
                own = where(lengths[p] < longest, 0, grad_longest)
                upstream[p] = upstream[p] * shrink + own
