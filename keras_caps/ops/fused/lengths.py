"""The kernels of the routings whose parents are a sum's direction and its length."""

from keras_caps.backend.native.ir import Index, Whole, loop, when
from keras_caps.ops.fused import blocks
from keras_caps.ops.fused.functions import inverse_root
from keras_caps.ops.fused.lanes import Array, Lanes, Number
from keras_caps.ops.fused.pooling import Pooling
from keras_caps.ops.fused.tile import Tile


class PoolingByLength(Pooling):
    """A parent's next query is `gain` times the direction of its sum."""

    def gain(self, tile: Tile, t: Index, length: Lanes) -> Lanes:
        """For the query of iteration `t`, from the length of the sum before it."""
        raise NotImplementedError

    def gain_gradient(
        self, tile: Tile, t: Index, length: Lanes, grad_gain: Lanes
    ) -> Number:
        """Gives the length's gradient, and adds to that of the settings."""
        raise NotImplementedError

    def activate(self, tile: Tile, length: Array, activation: Array) -> None:
        """Makes the parents' activations from the lengths of their last sums."""
        raise NotImplementedError

    def activate_gradient(self, tile: Tile, length: Array, gradient: Array) -> None:
        """Turns the activations' `gradient` into that of the lengths, in place."""
        raise NotImplementedError

    def next_query(self, tile: Tile, t: Index) -> None:
        dim, saved, total = tile.sizes.dim, tile.saved, tile.saved.direction[t]
        for p in loop(tile.parents):
            squared = blocks.dot(dim, total[p], total[p])
            inverse = inverse_root(squared)
            saved.length[t, p] = length = squared * inverse
            for d in loop(dim):
                total[p, d] *= inverse
            with when(t, self.sweeps - 1):
                gain = self.gain(tile, t + 1, length)
                for d in loop(dim):
                    old = saved.query[t, p, d] if self.accumulates else 0
                    saved.query[t + 1, p, d] = gain * total[p, d] + old

    def next_query_gradient(self, tile: Tile, t: Index) -> None:
        for p in loop(tile.parents):
            length, grad_query = tile.saved.length[t, p], tile.grad.query[p]
            grad_gain = blocks.dot(
                tile.sizes.dim, grad_query, tile.saved.direction[t, p]
            )
            grad_length = self.gain_gradient(tile, t + 1, length, grad_gain)
            gain = self.gain(tile, t + 1, length)
            _back_to_total(tile, t, p, grad_query, gain, grad_length)

    def conclude(self, tile: Tile) -> None:
        self.activate(tile, tile.saved.length[self.sweeps - 1], tile.saved.activation)

    def conclude_gradient(self, tile: Tile) -> None:
        last, grad_length = self.sweeps - 1, tile.grad.activation
        self.activate_gradient(tile, tile.saved.length[last], grad_length)
        for p in loop(tile.parents):
            _back_to_total(tile, last, p, tile.grad.pose[p], 1, grad_length[p])


def _back_to_total(
    tile: Tile, t: Whole, p: Index, upstream: Array, gain: Number, grad_length: Number
) -> None:
    """Makes `grad.total[t, p]`. `upstream` is the gradient of `gain * direction`."""
    dim, direction, length = (
        tile.sizes.dim,
        tile.saved.direction[t, p],
        tile.saved.length[t, p],
    )
    scale = gain * inverse_root(length * length)
    along = grad_length - scale * blocks.dot(dim, upstream, direction)
    for d in loop(dim):
        tile.grad.total[t, p, d] = scale * upstream[d] + along * direction[d]
