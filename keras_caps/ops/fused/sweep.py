"""A tile of examples, and what an algorithm can do with a bundle of its children.

A parent is numbered across all groups. A row is one parent of one of a bundle's links,
and a table holds a number for each row and child.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from keras_caps.ops.fused import blocks
from keras_caps.ops.fused.compiler import WIDTH
from keras_caps.ops.fused.functions import exp
from keras_caps.ops.fused.transforms import Linear
from keras_caps.ops.lanes import (
    Arena,
    Array,
    Index,
    Lanes,
    Variable,
    Whole,
    keep_first,
    least,
    loop,
    maximum,
    scratch,
    when,
)


class Counts(NamedTuple):
    """The sizes that a tile's arrays are laid out by.

    `parents` are those of all groups, and `pairs` those of a parent and a child of it.
    """

    parents: Whole
    children: Whole
    pairs: Whole
    dim: int
    width: int


@dataclasses.dataclass(frozen=True)
class Sizes:
    """What is compiled in. The batch, the children and the grid are arguments.

    Attributes:
        bundle: The most children in a bundle.
        links: The most links of a bundle.
        transform: None if the votes are given.
        weights: The floats of each weight for one child.
        coordinates: The entries of a vote that its child's position is added to.
        holds: The votes are made once and kept.
        folds: They are never made: see `pools.FoldedPool`.
        couplings: The couplings are a result.
        lone_links: A child's couplings sum to one in each window, and not over all.
    """

    parents: int
    dim: int
    bundle: int
    links: int
    transform: Linear | None
    weights: tuple[int, ...]
    coordinates: tuple[int, ...]
    holds: bool
    folds: bool
    couplings: bool
    lone_links: bool

    @property
    def width(self) -> int:
        """The size of what a sweep meets in place of a vote."""
        return self.transform.child_dim if self.transform and self.folds else self.dim

    def counts(self, groups: Whole, slots: Whole, children: Whole) -> Counts:
        parents = groups * self.parents
        return Counts(parents, children, parents * slots, self.dim, self.width)

    def held(self, new: Arena, groups: Whole, slots: Whole) -> Any:
        return new(groups, slots, self.parents, self.dim) if self.holds else None


class Tile:
    """`WIDTH` examples. `given` has the kernel's arguments."""

    def __init__(self, sizes: Sizes, given: Any, number: Index) -> None:
        self.sizes, self.given, self.number = sizes, given, number
        self.count = least(WIDTH, given.batch - number * WIDTH)
        self.counts = sizes.counts(given.groups, given.slots, given.children)
        self.parents, self.parents_in_group = self.counts.parents, sizes.parents
        self.new_kept = self.arena(given.kept, given.kept_size)
        self.held = sizes.held(self.new_kept, given.groups, given.slots)

    def arena(self, memory: Array, size: Index) -> Arena:
        return Arena(memory.shaped(size, kind="lanes")[self.number])

    def rows(self, array: Array, size: Whole, start: Whole = 0) -> Array:
        """The tile's part of `[batch, size]`, from the column `start` on."""
        return array.shaped(size).at(self.number * WIDTH, start)

    def read_upstream(self, rows: Array, size: Whole, out: Array) -> None:
        """Lanes past the batch get zero, and so add nothing to a weight's gradient."""
        blocks.to_lanes(rows, self.count, size, out)
        for i in loop(size):
            out.shaped()[i] = keep_first(self.count, out.shaped()[i])

    def parent_setting(self, setting: Array, parent: Index) -> Lanes:
        """From a setting that has a number for each parent of a group."""
        return setting[parent % self.sizes.parents]

    def largest(self, x: Lanes) -> Lanes:
        """Finishes a maximum over parents, which may lie in the lanes too."""
        return x

    def total(self, group: Array) -> Lanes:
        """The sum over the parents of a group."""
        total = Variable()
        for p in loop(self.sizes.parents):
            total += group[p]
        return total

    def hold_votes(self) -> None:
        for number in loop(self.given.bundle_count) if self.held else ():
            Bundle(self, number).make_votes()

    def bundles(self) -> Iterator["Bundle"]:
        for number in loop(self.given.bundle_count):
            yield self.bundle(number)

    def bundle(self, number: Index, copy: Whole = 0) -> "Bundle":
        """`copy` says which of the sums of the weights' gradients it adds to."""
        bundle = Bundle(self, number, copy)
        if not self.held:
            bundle.make_votes()
        return bundle


class Bundle:
    """A few children of a tile, with their `activation`, `[child]`, and their votes."""

    def __init__(self, tile: Tile, number: Index, copy: Whole = 0) -> None:
        self.tile, self.sizes, self.given = tile, tile.sizes, tile.given
        self._copy = copy
        sizes, row = self.sizes, self.given.bundles.shaped(4)[number]
        self.first, self.count, first_link = row[0], row[1], row[2]
        self.link_count = row[3] if sizes.links > 1 else least(row[3], 1)
        self.rows = self.link_count * sizes.parents
        self._links = self.given.links.shaped(2).at(first_link)
        self.activation = self._read(self.given.activation, 1).shaped()
        # Each order is the one that its votes are read or made in.
        if sizes.transform:
            self.grad_pose = scratch(sizes.bundle, sizes.transform.child_dim)
            self._votes = scratch(sizes.links, sizes.bundle, sizes.parents, sizes.dim)
        else:
            turned = scratch(1, sizes.parents, sizes.bundle, sizes.dim)
            link, parent, child, dim = turned.strides
            self._votes = Array(turned.pointer, "lanes", (link, child, parent, dim))

    def _own_rows(self, array: Array, each: int) -> Array:
        return self.tile.rows(array, self.given.children * each, self.first * each)

    def _read(self, array: Array, each: int) -> Array:
        out, size = scratch(self.sizes.bundle, each), self.count * each
        blocks.to_lanes(self._own_rows(array, each), self.tile.count, size, out, size)
        return out

    def _write(self, source: Array, array: Array, each: int) -> None:
        rows = self._own_rows(array, each)
        blocks.from_lanes(source, self.tile.count, self.count * each, rows)

    def _given_votes(self, array: Array) -> Iterator[tuple[Array, Array]]:
        """For each parent, its rows in `[batch, parents, children, dim]` and lanes."""
        each = self.given.children * self.sizes.dim
        for p in loop(self.sizes.parents):
            start = p * each + self.first * self.sizes.dim
            rows = self.tile.rows(array, each * self.sizes.parents, start)
            yield rows, self._votes.at(0, 0, p)

    def _votes_of(self, link: Index) -> Array:
        """`[child, parent, dim]`."""
        if self.tile.held:
            return self.tile.held[self._links[link, 0]].at(self._links[link, 1])
        return self._votes[link]

    def weight_row(self, link: Whole, child: Whole) -> Index:
        return (self._links[link, 1] + child) % self.given.weight_rows

    def gradient_row(self, link: Whole, child: Whole) -> Index:
        """That row in the bundle's own copy of the sums."""
        return self.weight_row(link, child) + self._copy * self.given.weight_rows

    def _weights(self, name: str, row: Index) -> list:
        return [
            getattr(self.given, f"{name}{i}").shaped(size)[row]
            for i, size in enumerate(self.sizes.weights)
        ]

    def grad_weights(self, link: Whole, child: Whole) -> list:
        return self._weights("grad_weight", self.gradient_row(link, child))

    def poses(self) -> Array:
        """`[child, child_dim]`. They were read already unless the votes are held."""
        assert self.sizes.transform
        each = self.sizes.transform.child_dim
        return self._read(self.given.pose, each) if self.tile.held else self.pose

    def make_votes(self) -> None:
        sizes, size = self.sizes, self.count * self.sizes.dim
        if not sizes.transform:
            for rows, votes in self._given_votes(self.given.pose):
                blocks.to_lanes(rows, self.tile.count, size, votes, size)
            return
        self.pose = self._read(self.given.pose, sizes.transform.child_dim)
        for link in () if sizes.folds else loop(self.link_count):
            votes = self._votes_of(link)
            for j in loop(self.count):
                weights = self._weights("weight", self.weight_row(link, j))
                sizes.transform.vote(self.pose[j], weights, votes[j])
                for axis, entry in enumerate(sizes.coordinates):
                    places = self.given.coordinates.shaped(len(sizes.coordinates))
                    for p in loop(sizes.parents):
                        votes[j, p, entry] += places[self.first + j, axis]

    def pull_back(self, grad_activation: Array) -> None:
        """Takes `gradients` to the inputs, and adds to one copy of the weights'."""
        transform, size = self.sizes.transform, self.count * self.sizes.dim
        self._write(grad_activation, self.given.grad_child_activation, 1)
        if not transform:
            for rows, grad_votes in self._given_votes(self.given.grad_child_pose):
                blocks.from_lanes(grad_votes, self.tile.count, size, rows)
            return
        if not self.sizes.folds:
            pose = self.poses()
            for link in loop(self.link_count):
                for j in loop(self.count):
                    transform.pull_back(
                        pose[j],
                        self._weights("weight", self.weight_row(link, j)),
                        self._votes[link, j],
                        self.grad_pose[j],
                        self.grad_weights(link, j),
                    )
        self._write(self.grad_pose, self.given.grad_child_pose, transform.child_dim)

    def table(self, *leading: int) -> Array:
        rows = self.sizes.links * self.sizes.parents
        return scratch(*leading, rows, self.sizes.bundle)

    def cells(self) -> Iterator[tuple[Index, Index]]:
        for row in loop(self.rows):
            for j in loop(self.count):
                yield row, j

    def _pairs(self, store: Array) -> Iterator[tuple[Index, Index, Array]]:
        """Each cell of a table, and its place in an array of all the tile's pairs."""
        parents = self.sizes.parents
        for link in loop(self.link_count):
            own = store.shaped(self.given.slots, parents)[self._links[link, 0]]
            for j in loop(self.count):
                for p in loop(parents):
                    yield link * parents + p, j, own.at(self._links[link, 1] + j, p)

    def save(self, table: Array, store: Array) -> None:
        for row, j, place in self._pairs(store):
            place.write(table[row, j])

    def load(self, store: Array, table: Array) -> None:
        for row, j, place in self._pairs(store):
            table[row, j] = place.read()
            place.at(self.count).prefetch()

    def _rivals(self) -> Iterator[tuple[Whole, Whole]]:
        """The first row, and the links, of each run that competes for a child."""
        if not self.sizes.lone_links:
            yield 0, self.link_count
            return
        for link in loop(self.link_count):
            yield link * self.sizes.parents, 1

    def spread_evenly(self, table: Array) -> None:
        rows = Variable()
        for _ in loop(1 if self.sizes.lone_links else self.link_count):
            rows += self.tile.parents_in_group
        share = 1 / rows
        for row, j in self.cells():
            table[row, j] = share

    def _each_row(self) -> Iterator[tuple[Index, Index, Index, Index]]:
        for link in loop(self.link_count):
            first = self._links[link, 0] * self.sizes.parents
            for p in loop(self.sizes.parents):
                yield link * self.sizes.parents + p, first + p, link, p

    def parents(self) -> Iterator[tuple[Index, Index, Array]]:
        """Each row, its parent, and its votes `[child, dim]`."""
        for row, parent, link, p in self._each_row():
            yield row, parent, self._votes_of(link).across(p)

    def measure(self, out: Array, term: Callable[..., Lanes], *vectors: Array) -> None:
        """Fills a table with the sums of `term(vote[d], *vectors[parent, d])`."""
        for row, parent, votes in self.parents():
            for dims in blocks.pieces(self.sizes.dim, blocks.SUMS // len(vectors)):
                held = {d: [vector[parent, d] for vector in vectors] for d in dims}
                for j in loop(self.count):
                    terms = [term(votes[j, d], *held[d]) for d in dims]
                    terms += [out[row, j]] if dims.start else []
                    # Two chains, since each addition waits for the one before.
                    odd = [blocks.total(terms[1::2])] if terms[1:] else []
                    out[row, j] = blocks.total([blocks.total(terms[::2]), *odd])

    def gather(
        self,
        step: Callable[..., None],
        tables: Sequence[Array],
        sums: Sequence[Array],
        vectors: Sequence[Array] = (),
    ) -> None:
        """Calls `step(vote[d], *cells, *sums, *vectors)`, which changes the sums."""
        most = blocks.SUMS // (len(sums) + len(vectors))
        for row, parent, votes in self.parents():
            for dims in blocks.pieces(self.sizes.dim, most):
                running = {d: [Variable(x[parent, d]) for x in sums] for d in dims}
                held = {d: [vector[parent, d] for vector in vectors] for d in dims}
                for j in loop(self.count):
                    cells = [table[row, j] for table in tables]
                    for d in dims:
                        step(votes[j, d], *cells, *running[d], *held[d])
                for d in dims:
                    for array, value in zip(sums, running[d], strict=True):
                        array[parent, d] = value

    def gradients(self) -> Iterator[tuple[Index, Index, Index, Array, dict]]:
        """Each row, its parent, each child, its vote, and sums by `d` to add to.

        The sums become the vote's gradient, and may take the vote's place.
        """
        for row, parent, link, p in self._each_row():
            votes, grad_votes = (
                self._votes_of(link).across(p),
                self._votes[link].across(p),
            )
            for dims in blocks.pieces(self.sizes.dim, blocks.SUMS):
                for j in loop(self.count):
                    sums = {d: Variable() for d in dims}
                    yield row, parent, j, votes[j], sums
                    for d, value in sums.items():
                        grad_votes[j, d] = value

    def softmax(self, table: Array) -> None:
        """In place, over the parents that compete for each child."""
        for first, links in self._rivals():
            self._softmax(table.at(first), links)

    def _softmax(self, table: Array, links: Whole) -> None:
        rows = links * self.sizes.parents
        for j in loop(self.count):
            top, total = Variable(float("-inf")), Variable()
            for row in loop(rows):
                top.set(maximum(top, table[row, j]))
            for row in loop(rows):
                table[row, j] = weight = exp(table[row, j] - top)
                total += weight
            inverse = 1 / total
            for row in loop(rows):
                table[row, j] *= inverse

    def softmax_gradient(self, couplings: Array, table: Array) -> None:
        """In place, from the couplings' gradient to that of their logits."""
        for first, links in self._rivals():
            own, part = couplings.at(first), table.at(first)
            rows = links * self.sizes.parents
            for j in loop(self.count):
                average = blocks.dot(rows, own.across(j), part.across(j))
                for row in loop(rows):
                    part[row, j] = own[row, j] * (part[row, j] - average)

    def _coupling_rows(self, array: Array) -> Iterator[tuple[Index, Array]]:
        slots = self.given.slots
        for row, parent, link, _ in self._each_row():
            start = parent * slots + self._links[link, 1]
            yield row, self.tile.rows(array, self.tile.parents * slots, start)

    def return_couplings(self, couplings: Array, rounds_left: Whole) -> None:
        """Writes those of the last round, if they are a result."""
        if self.sizes.couplings:
            with when(rounds_left, 1):
                for row, rows in self._coupling_rows(self.given.couplings):
                    blocks.from_lanes(couplings[row], self.tile.count, self.count, rows)

    def add_upstream(self, grad_couplings: Array, rounds_left: Whole) -> None:
        """Adds the gradient of what `return_couplings` wrote."""
        if self.sizes.couplings:
            upstream = scratch(self.sizes.bundle)
            with when(rounds_left, 1):
                for row, rows in self._coupling_rows(self.given.grad_couplings):
                    self.tile.read_upstream(rows, self.count, upstream)
                    for j in loop(self.count):
                        grad_couplings[row, j] += upstream[j]
