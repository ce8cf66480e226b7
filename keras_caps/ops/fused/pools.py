"""Two ways for a kernel to pool votes: by making them, or by folding them away.

A *pooled* vector is one that `agree` takes or `pool` gives. `fold` makes one from a
parent's vector, and `unfold` is its transpose. If the votes are made, both only copy.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from keras_caps.backend.native.ir import Whole, loop, when
from keras_caps.ops.fused import blocks
from keras_caps.ops.fused.bundle import Bundle
from keras_caps.ops.fused.lanes import Array, Lanes, Variable
from keras_caps.ops.fused.layout import Sizes
from keras_caps.ops.fused.one_vector import matrix_times_one, one_times_matrix
from keras_caps.ops.fused.tile import Tile
from keras_caps.ops.fused.transforms import add_outer, by_lane, times
from keras_caps.ops.fused.wave import Wave

# From a tile to pairs of a pooled vector and a parent's vector, each `[parent, ...]`.
Pairs = Callable[[Tile], Iterator[tuple[Array, Array]]]


class Terms(NamedTuple):
    """Terms of a vote's gradient: `factors[t, parent, step] * vectors[t, parent]`."""

    factors: Array
    vectors: Array
    iterations: int


def add_scaled(vote: Lanes, factor: Lanes, total: Variable) -> None:
    total += factor * vote


class MadePool:
    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes

    def fold(self, tile: Tile, vectors: Array, out: Array) -> None:
        for i in loop(self.sizes.parents * self.sizes.dim):
            out.shaped()[i] = vectors.shaped()[i]

    def unfold(self, tile: Tile, vectors: Array, sums: Array) -> None:
        for i in loop(self.sizes.parents * self.sizes.dim):
            sums.shaped()[i] += vectors.shaped()[i]

    def agree(self, bundle: Bundle, vectors: Array) -> Array:
        """A table of each vote's product with its parent's vector."""
        return bundle.measure(operator.mul, vectors)

    def pool(self, bundle: Bundle, table: Array, sums: Array) -> None:
        """Adds each vote, times its number in the table, to its parent's sum."""
        bundle.gather(add_scaled, [table], [sums])

    def vote_gradients(
        self, bundle: Bundle, parts: Sequence[Terms], grad_activation: Array
    ) -> None:
        """`parts` make up the gradient of the weighted votes."""
        for p, j, vote, sums in bundle.gradients():
            for factors, vectors, count in parts:
                for t in blocks.unrolled_if_few(count):
                    factor, vector = factors[t, p, j], vectors[t, p]
                    for d in sums:
                        sums[d] += factor * vector[d]
            grad_activation[j] += blocks.total([sums[d] * vote[d] for d in sums])
            activation = bundle.activation[j]
            for value in sums.values():
                value.set(value * activation)

    def weight_gradient(self, wave: Wave, pairs: Pairs) -> None:
        """In each pair, one vector is a gradient that met the other in a fold."""


class FoldedPool(MadePool):
    """For one matrix a parent: `<u W, q> = <u, W q>` and `sum c u W = (sum c u) W`."""

    def _matrix(self, kernel: Array, parent: Whole) -> Array:
        return kernel.shaped(self.sizes.parents, self.sizes.dim).across(parent)

    def fold(self, tile: Tile, vectors: Array, out: Array) -> None:
        shape = self.sizes.width, self.sizes.dim
        for p in loop(self.sizes.parents):
            matrix = self._matrix(tile.call.by_child[0], p)
            put = blocks.writing_to(out[p])
            with when(1, tile.call.layout.rows_in_tile):
                times(vectors[p], matrix.flipped(), *shape[::-1], put)
            with when(tile.call.layout.rows_in_tile, 2):
                matrix_times_one(matrix, vectors[p], *shape, put)

    def unfold(self, tile: Tile, vectors: Array, sums: Array) -> None:
        shape = self.sizes.width, self.sizes.dim
        for p in loop(self.sizes.parents):
            matrix = self._matrix(tile.call.by_child[0], p)
            put = blocks.adding_to(sums[p])
            with when(1, tile.call.layout.rows_in_tile):
                times(vectors[p], matrix, *shape, put)
            with when(tile.call.layout.rows_in_tile, 2):
                one_times_matrix(vectors[p], matrix, *shape, put)

    # A product takes a whole grain of steps, so it may run past the end of a bundle.
    # What it makes there is never read.

    def agree(self, bundle: Bundle, vectors: Array) -> Array:
        sizes, table = self.sizes, bundle.table()
        for j in loop(bundle.count, step=sizes.grain):
            operands = bundle.poses().at(j), vectors.flipped()
            put = blocks.writing_to(table.flipped().at(j))
            blocks.multiply(sizes.grain, sizes.parents, sizes.width, *operands, put)
        return table

    def pool(self, bundle: Bundle, table: Array, sums: Array) -> None:
        sizes = self.sizes.parents, self.sizes.width, bundle.count
        blocks.multiply(*sizes, table, bundle.poses(), blocks.adding_to(sums))

    def vote_gradients(
        self, bundle: Bundle, parts: Sequence[Terms], grad_activation: Array
    ) -> None:
        sizes, width, grad_pose = self.sizes, self.sizes.width, bundle.grad_pose
        for j in loop(bundle.count, step=sizes.grain):
            for number, (factors, vectors, count) in enumerate(parts):
                put = (blocks.adding_to if number else blocks.writing_to)(
                    grad_pose.at(j)
                )
                left = factors.shaped(sizes.bundle).flipped().at(j)
                right = vectors.shaped(sizes.padded_width)
                blocks.multiply(
                    sizes.grain, width, count * sizes.parents, left, right, put
                )
        for j in loop(bundle.count):
            grad_activation[j] += blocks.dot(width, grad_pose[j], bundle.poses()[j])
            for i in loop(width):
                grad_pose[j, i] *= bundle.activation[j]

    def weight_gradient(self, wave: Wave, pairs: Pairs) -> None:
        call, sizes = wave.call, self.sizes
        # All slices of a row have the same vectors, so only the first is summed.
        own_lanes = 0, call.layout.rows_in_tile
        for p in call.team.tasks(sizes.parents):
            out = self._matrix(call.grad_by_child[0], p)
            for place in loop(wave.tile_count):
                for pooled, own in pairs(wave.tile(place)):
                    rows = by_lane(own[p], sizes.dim)
                    add_outer(pooled[p], rows, sizes.width, sizes.dim, out, *own_lanes)


def pool_for(sizes: Sizes) -> MadePool:
    return (FoldedPool if sizes.folds else MadePool)(sizes)
