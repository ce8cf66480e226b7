"""The kernels of the routings whose parents are a sum's direction and its length."""

from typing import Any

from keras_caps.ops.fused import blocks
from keras_caps.ops.fused.functions import inverse_root
from keras_caps.ops.fused.pooling import Pooling
from keras_caps.ops.fused.sweep import Tile
from keras_caps.ops.lanes import Array, Index, Lanes, Whole, loop, when


class PoolingByLength(Pooling):
    """A parent answers with `gain` times its sum's direction."""

    def gain(self, tile: Tile, round_: Index, length: Lanes) -> Lanes:
        """For the query of `round_`, from the length of the sum before it."""
        raise NotImplementedError

    def gain_gradient(
        self,
        tile: Tile,
        round_: Index,
        length: Lanes,
        grad_gain: Lanes,
        grad_settings: Array,
    ) -> Any:
        """Gives the length's gradient, and adds to the settings'."""
        raise NotImplementedError

    def activate(self, tile: Tile, length: Array, activation: Array) -> None:
        raise NotImplementedError

    def activate_gradient(
        self, tile: Tile, length: Array, grad_activation: Array
    ) -> None:
        """In place, to the gradient of the last round's lengths."""
        raise NotImplementedError

    def answer(self, tile: Tile, kept: Any, t: Index) -> None:
        dim, total = tile.sizes.dim, kept.direction[t]
        for p in loop(tile.parents):
            squared = blocks.dot(dim, total[p], total[p])
            inverse = inverse_root(squared)
            kept.length[t, p] = length = squared * inverse
            for d in loop(dim):
                total[p, d] *= inverse
            with when(t, self.algorithm.iterations - 1):
                gain = self.gain(tile, t + 1, length)
                for d in loop(dim):
                    old = kept.query[t, p, d] if self.remembers else 0
                    kept.query[t + 1, p, d] = gain * total[p, d] + old

    def answer_gradient(
        self, tile: Tile, kept: Any, work: Any, t: Index, grad_settings: Array
    ) -> None:
        for p in loop(tile.parents):
            length, grad_query = kept.length[t, p], work.grad_query[p]
            grad_gain = blocks.dot(tile.sizes.dim, grad_query, kept.direction[t, p])
            grad_length = self.gain_gradient(
                tile, t + 1, length, grad_gain, grad_settings
            )
            gain = self.gain(tile, t + 1, length)
            _to_total(tile, kept, work, (t, p), grad_query, gain, grad_length)

    def conclude(self, tile: Tile, kept: Any) -> None:
        self.activate(tile, kept.length[self.algorithm.iterations - 1], kept.activation)

    def conclude_gradient(
        self, tile: Tile, kept: Any, work: Any, grad_settings: Array
    ) -> None:
        last, grad_length = self.algorithm.iterations - 1, work.grad_activation
        self.activate_gradient(tile, kept.length[last], grad_length)
        for p in loop(tile.parents):
            _to_total(tile, kept, work, (last, p), work.grad_pose[p], 1, grad_length[p])


def _to_total(
    tile: Tile,
    kept: Any,
    work: Any,
    place: tuple[Whole, Index],
    upstream: Array,
    gain: Lanes | float,
    grad_length: Lanes,
) -> None:
    """`upstream` is the gradient of `gain` times the direction."""
    dim, direction, length = tile.sizes.dim, kept.direction[place], kept.length[place]
    scale = gain * inverse_root(length * length)
    along = grad_length - scale * blocks.dot(dim, upstream, direction)
    for d in loop(dim):
        work.grad_total[place][d] = scale * upstream[d] + along * direction[d]
