"""Two ways for a kernel to pool votes: by making them, or by folding them away.

A vector "for the children" is one that `agree` takes or `pool` gives. `fold` makes one
from a parent's vector, and `unfold` is its transpose.
"""

import operator
from collections.abc import Sequence
from typing import NamedTuple

from keras_caps.ops.fused import blocks
from keras_caps.ops.fused.sweep import Bundle, Tile
from keras_caps.ops.fused.transforms import add_outer, by_example, times
from keras_caps.ops.lanes import Array, Lanes, Variable, Whole, loop, when


class Terms(NamedTuple):
    """Of a vote's gradient: each `factors[t, row, child] * vectors[t, parent]`."""

    factors: Array
    vectors: Array
    rounds: int


def _add_scaled(vote: Lanes, factor: Lanes, total: Variable) -> None:
    total += factor * vote


class MadePool:
    def __init__(self, tile: Tile) -> None:
        self.tile, self.sizes = tile, tile.sizes

    def fold(self, vectors: Array, out: Array) -> None:
        for i in loop(self.tile.parents * self.sizes.dim):
            out.shaped()[i] = vectors.shaped()[i]

    def unfold(self, vectors: Array, sums: Array) -> None:
        for i in loop(self.tile.parents * self.sizes.dim):
            sums.shaped()[i] += vectors.shaped()[i]

    def agree(self, bundle: Bundle, vectors: Array, table: Array) -> None:
        bundle.measure(table, operator.mul, vectors)

    def pool(self, bundle: Bundle, table: Array, sums: Array) -> None:
        bundle.gather(_add_scaled, [table], [sums])

    def pull(
        self, bundle: Bundle, parts: Sequence[Terms], grad_activation: Array
    ) -> None:
        """`parts` make up the gradient of the weighted votes."""
        for row, parent, j, vote, sums in bundle.gradients():
            for factors, vectors, count in parts:
                for t in loop(count):
                    factor, vector = factors[t, row, j], vectors[t, parent]
                    for d in sums:
                        sums[d] += factor * vector[d]
            grad_activation[j] += blocks.total([sums[d] * vote[d] for d in sums])
            activation = bundle.activation[j]
            for value in sums.values():
                value.set(value * activation)

    def pull_weights(
        self, bundle: Bundle, folded: Array, own: Array, count: int
    ) -> None:
        """Given pairs of vectors of which one met the other's gradient in a fold."""


class FoldedPool(MadePool):
    """For one matrix a parent: `<u W, q> = <u, W q>` and `sum c u W = (sum c u) W`."""

    def _kernel(self, array: Array, parent: Whole) -> Array:
        return array.shaped(self.sizes.parents, self.sizes.dim).across(parent)

    def fold(self, vectors: Array, out: Array) -> None:
        for p in loop(self.sizes.parents):
            kernel = self._kernel(self.tile.given.weight0, p).flipped()
            times(
                vectors[p], kernel, self.sizes.dim, self.sizes.width, out[p].__setitem__
            )

    def unfold(self, vectors: Array, sums: Array) -> None:
        for p in loop(self.sizes.parents):
            kernel, put = (
                self._kernel(self.tile.given.weight0, p),
                blocks.adding_to(sums[p]),
            )
            times(vectors[p], kernel, self.sizes.width, self.sizes.dim, put)

    # A product's sizes are fixed, so it runs past a short bundle, on whatever is there.

    def agree(self, bundle: Bundle, vectors: Array, table: Array) -> None:
        sizes = self.sizes.bundle, self.sizes.parents, self.sizes.width
        blocks.multiply(
            *sizes, bundle.pose, vectors.flipped(), blocks.setting(table.flipped())
        )

    def pool(self, bundle: Bundle, table: Array, sums: Array) -> None:
        sizes = self.sizes.parents, self.sizes.width, bundle.count
        blocks.multiply(*sizes, table, bundle.pose, blocks.adding_to(sums))

    def pull(
        self, bundle: Bundle, parts: Sequence[Terms], grad_activation: Array
    ) -> None:
        size, width, grad_pose = self.sizes.bundle, self.sizes.width, bundle.grad_pose
        for number, (factors, vectors, count) in enumerate(parts):
            put = blocks.adding_to(grad_pose) if number else blocks.setting(grad_pose)
            operands = factors.shaped(size).flipped(), vectors.shaped(width)
            blocks.multiply(size, width, count * self.sizes.parents, *operands, put)
        for j in loop(bundle.count):
            grad_activation[j] += blocks.dot(width, grad_pose[j], bundle.pose[j])
            for i in loop(width):
                grad_pose[j, i] *= bundle.activation[j]

    def pull_weights(
        self, bundle: Bundle, folded: Array, own: Array, count: int
    ) -> None:
        sizes = self.sizes
        with when(bundle.first, 1):  # once a tile
            (grad_kernel,) = bundle.grad_weights(0, 0)
            for t in loop(count):
                for p in loop(sizes.parents):
                    rows, out = (
                        by_example(own[t, p], sizes.dim),
                        self._kernel(grad_kernel, p),
                    )
                    add_outer(folded[t, p], rows, sizes.width, sizes.dim, out)


def pool_of(tile: Tile) -> MadePool:
    return (FoldedPool if tile.sizes.folds else MadePool)(tile)
