"""The forward pass for one example, in which a lane is a parent.

The algorithms' kernels run as they are, and take each vector of `WIDTH` parents for one
parent. Lanes past the last parent repeat it, and only the softmax leaves them out.
"""

import dataclasses
import math
import operator
from collections.abc import Iterator
from typing import Any

from keras_caps.ops.fused import blocks
from keras_caps.ops.fused.compiler import WIDTH
from keras_caps.ops.fused.functions import exp, inverse_root
from keras_caps.ops.fused.kernels import Kernels
from keras_caps.ops.fused.sweep import Bundle, Sizes, Tile
from keras_caps.ops.fused.transforms import Linear
from keras_caps.ops.lanes import (
    Array,
    Index,
    Lanes,
    Variable,
    Whole,
    across_lanes,
    keep_first,
    least,
    loop,
    maximum,
    scratch,
)

# How many floats ahead the weights are asked for.
_AHEAD = 1024


@dataclasses.dataclass(frozen=True)
class Single:
    """A kernel with one task: the weights' way from memory is most of its time.

    Attributes:
        sizes: With vectors of parents for parents.
        parents: Their true number.
        weights: For each, the floats of a child before and after the parents' axis.
    """

    kernels: Kernels
    sizes: Sizes
    parents: int
    weights: tuple[tuple[int, int], ...]
    normalizes: bool

    def vectors(self) -> Iterator[tuple[Index, Whole]]:
        """Each vector of parents, and how many of its lanes count."""
        for vector in loop(self.sizes.parents):
            first = vector * WIDTH if self.parents > WIDTH else 0
            yield vector, least(WIDTH, self.parents - first)

    def _turned_weights(self, given: Any, row: Whole) -> list[Array]:
        """Those of one child, flat and in lanes."""
        turned = []
        for number, (before, after) in enumerate(self.weights):
            own = getattr(given, f"weight{number}").shaped(before, self.parents, after)
            out = scratch(before, self.sizes.parents, after)
            for i in loop(before):
                for vector, count in self.vectors():
                    rows = own[row, i].at(vector * WIDTH)
                    blocks.to_lanes(rows, count, after, out[i, vector], _AHEAD)
            if self.normalizes:
                self._normalize(out, before, after)
            turned.append(out.shaped())
        return turned

    def _normalize(self, kernel: Array, rows: int, columns: int) -> None:
        for vector in loop(self.sizes.parents):
            matrix = kernel.across(vector)
            pieces = blocks.pieces(columns, blocks.SUMS)
            sums = [Variable() for _ in pieces[0]]
            for row in loop(rows):
                for column in range(columns):
                    entry = matrix[row, column]
                    sums[column % len(sums)] += entry * entry
            scale = inverse_root(blocks.total(sums))
            for row in loop(rows):
                for column in range(columns):
                    matrix[row, column] *= scale

    def _hold_given_votes(self, given: Any, held: Array) -> None:
        votes = given.pose.shaped(given.children, self.sizes.dim)
        for child in loop(given.children):
            for vector, count in self.vectors():
                rows = votes.at(vector * WIDTH).across(child)
                blocks.to_lanes(rows, count, self.sizes.dim, held[child, vector])

    def _hold_votes(self, given: Any, transform: Linear, held: Array) -> None:
        poses, entries = given.pose.shaped(transform.child_dim), self.sizes.coordinates
        for row in loop(given.weight_rows):
            weights = self._turned_weights(given, row)
            for turn in loop(given.groups * given.slots // given.weight_rows):
                slot = turn * given.weight_rows + row
                transform.vote(poses[given.sources[slot]], weights, held[slot])
                for axis, entry in enumerate(entries):
                    place = given.coordinates.shaped(len(entries))[slot, axis]
                    for vector in loop(self.sizes.parents):
                        held[slot, vector, entry] += place

    def __call__(self, task: Index, given: Any) -> None:
        sizes, tile = self.sizes, _Example(self, given, task)
        if sizes.folds:
            (given.weight0,) = self._turned_weights(given, 0)
        elif sizes.transform:
            self._hold_votes(given, sizes.transform, tile.held[0])
        else:
            self._hold_given_votes(given, tile.held[0])
        kept = self.kernels.kept(tile.new_kept, tile.counts)
        self.kernels.forward(tile, kept)
        for source, array, size in [
            (kept.pose, given.parent_pose, sizes.dim),
            (kept.activation, given.parent_activation, 1),
        ]:
            for group in loop(given.groups):
                for vector, count in self.vectors():
                    own = source.shaped(sizes.parents, size)[group, vector]
                    rows = array.shaped(size).at(group * self.parents + vector * WIDTH)
                    blocks.from_lanes(own, count, size, rows)


class _Example(Tile):
    def __init__(self, single: Single, given: Any, number: Index) -> None:
        super().__init__(single.sizes, given, number)
        self.single, self.parents_in_group = single, single.parents

    def bundle(self, number: Index, copy: Whole = 0) -> Bundle:
        bundle = _Children(self, number)
        if self.sizes.folds:
            bundle.make_votes()
        return bundle

    def parent_setting(self, setting: Array, parent: Index) -> Lanes:
        first, last = parent % self.sizes.parents * WIDTH, self.single.parents - 1
        count = self.single.parents - first
        return keep_first(count, setting.at(first).read(count), setting[last])

    def largest(self, x: Lanes) -> Lanes:
        return across_lanes(x, lambda a, b: maximum(a, b) + 0 * b)

    def total(self, group: Array) -> Lanes:
        total = Variable()
        for vector, count in self.single.vectors():
            total += keep_first(count, group[vector])
        return across_lanes(total, operator.add)


class _Children(Bundle):
    tile: _Example

    def _read(self, array: Array, each: int) -> Array:
        # A copy, since a product may run past a short bundle.
        out = scratch(math.ceil(self.sizes.bundle * each / WIDTH))
        for at, rest in blocks.spans(self.count * each):
            out[at // WIDTH] = array.at(self.first * each + at).read(rest)
        return out.shaped(each, kind="float")

    def save(self, table: Array, store: Array) -> None:
        """The backward pass starts again, with examples for lanes."""

    def _softmax(self, table: Array, links: Whole) -> None:
        # In three passes, each of which has independent children to overlap.
        each, rows = scratch(self.sizes.bundle), links * self.sizes.parents
        for j in loop(self.count):
            top = Variable(float("-inf"))
            for row in loop(rows):
                top.set(maximum(top, table[row, j]))
            each[j] = across_lanes(top, maximum)
        for j in loop(self.count):
            total = Variable()
            for link in loop(links):
                for vector, count in self.tile.single.vectors():
                    row = link * self.sizes.parents + vector
                    table[row, j] = weight = exp(table[row, j] - each[j])
                    total += keep_first(count, weight)
            each[j] = total
        for j in loop(self.count):
            inverse = 1 / across_lanes(each[j], operator.add)
            for row in loop(rows):
                table[row, j] *= inverse
