"""A few steps of a tile, and what an algorithm can do with their votes.

A *table* holds a number for each parent and step, `[parent, step]`.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from keras_caps.backend.native.ir import Index, Whole, loop
from keras_caps.ops.fused import blocks
from keras_caps.ops.fused.functions import exp, log
from keras_caps.ops.fused.lanes import (
    VECTOR_BYTES,
    Array,
    Lanes,
    Variable,
    maximum,
    scratch,
)
from keras_caps.ops.fused.tile import Tile
from keras_caps.ops.fused.transposes import Lines, from_lanes, to_lanes
from keras_caps.ops.fused.weights import StepWeights


class Bundle:
    """`count` steps, from the step `first` on.

    A lane whose slice has run out of children has activation 0, and a pose of zeros.

    Attributes:
        activation: `[step]`.
        votes: `[step, parent, dim]`, unless they are folded.
        sums: In a sweep, those of its block.
        copy_number: In the backward pass, which copy of the weights' gradient is its.
    """

    sums: Any
    copy_number: Whole = 0

    def __init__(self, tile: Tile, first: Whole, count: Whole) -> None:
        self.tile, self.call, self.sizes = tile, tile.call, tile.sizes
        self.first, self.count = first, count
        sizes = self.sizes
        if sizes.holds:
            self.activation, values = (x.at(first) for x in tile.held)
        else:
            self.activation = scratch(sizes.bundle)
            values = scratch(sizes.bundle, sizes.step_size)
        self._values, self.votes = values, values.shaped(sizes.parents, sizes.dim)
        if not sizes.transform and not sizes.holds:
            # Given votes come parent by parent, and need no further copy this way.
            self.votes = self._by_parent(values)

    @property
    def saved(self) -> Any:
        return self.tile.saved

    @property
    def grad(self) -> Any:
        return self.tile.grad

    def _by_parent(self, memory: Array) -> Array:
        """`[step, parent, dim]`, laid out with each parent's votes in one run."""
        dim = self.sizes.dim
        return Array(memory.pointer, "lanes", (dim, self.sizes.bundle * dim, 1))

    def _prefetch(self, j: Index, p: Index, dims: range) -> None:
        """Asks for the same entries of the next bundle's votes, if those are held."""
        for d in dims[:: 64 // VECTOR_BYTES] if self.sizes.holds else ():
            self.votes.at(j + self.count, p, d).prefetch()

    # Between the arrays of the call and the lanes.

    def _lines(self, start: Array, row_stride: Whole, each: int) -> Lines:
        """`start` is the tile's first row, in which a child has `each` floats."""
        layout, address = self.call.layout, start.shaped(each)[self.first].address
        strides = row_stride, layout.steps * each
        rows = layout.rows_in_tile, self.tile.real_rows
        left = (layout.children - self.first) * each
        return Lines(address, *strides, *rows, self.count * each, left)

    def _children_in(self, array: Array, each: int) -> Lines:
        """The bundle's part of `[rows, children, each]`."""
        size = self.call.layout.children * each
        return self._lines(array.shaped(size)[self.tile.first_row], size, each)

    def _parents_in(self, array: Array, each: int) -> Iterator[tuple[Index, Lines]]:
        """Each parent's part of `[rows, parents, children, each]`."""
        size, parents = self.call.layout.children * each, self.sizes.parents
        for p in loop(parents):
            start = array.shaped(parents, size)[self.tile.first_row, p]
            yield p, self._lines(start, parents * size, each)

    def _read(self, lines: Lines, each: int, out: Array | None = None) -> Array:
        own = scratch(self.sizes.bundle, each)
        to_lanes(lines, own)
        # A transpose runs past its end, where another thread's steps may lie.
        for i in loop(self.count * each) if out else ():
            out.shaped()[i] = own.shaped()[i]  # type: ignore[union-attr]
        return own

    def poses(self) -> Array:
        """`[step, child_dim]`."""
        if self.sizes.folds:
            return self._values
        each = self.sizes.child_dim
        return self._read(self._children_in(self.call.pose, each), each)

    def _shared_lines(self, numbers: Array) -> Lines:
        start = numbers[self.tile.place * self.call.layout.rows_in_tile]
        return self._lines(start, self.call.layout.children, 1)

    def write_shared(self, numbers: Array) -> None:
        from_lanes(numbers, self._shared_lines(self.call.shared))

    def read_shared(self, numbers: Array, is_gradient: bool = False) -> Array:
        """`[step]`, from an array that the windows have exchanged."""
        out = scratch(self.sizes.bundle)
        read = self.tile.read_gradient if is_gradient else to_lanes
        read(self._shared_lines(numbers), out)
        return out

    def return_couplings(self, couplings: Array) -> None:
        """Writes them, if they are a result."""
        if self.sizes.couplings:
            for p, lines in self._parents_in(self.call.couplings, 1):
                own = scratch(self.sizes.bundle)
                for j in loop(self.count):
                    own[j] = couplings[p, j]
                from_lanes(own, lines)

    def add_upstream(self, grad_couplings: Array) -> None:
        """Adds the gradient of what `return_couplings` wrote."""
        if self.sizes.couplings:
            for p, lines in self._parents_in(self.call.couplings, 1):
                self.tile.read_gradient(lines, upstream := scratch(self.sizes.bundle))
                for j in loop(self.count):
                    grad_couplings[p, j] += upstream[j]

    # The votes, and their gradient.

    def weights(self, j: Whole) -> StepWeights:
        """The transform's weights for step `j`."""
        assert self.sizes.transform
        numbers = range(self.sizes.transform.weight_count)
        return StepWeights(self.call, numbers, self.first + j, self.copy_number)

    def settings(self, j: Whole, number: int) -> StepWeights:
        """One of the algorithm's settings that have a row for each child."""
        assert self.sizes.transform
        numbers = [self.sizes.transform.weight_count + number]
        return StepWeights(self.call, numbers, self.first + j, self.copy_number)

    def make_votes(self) -> None:
        call, sizes = self.call, self.sizes
        self._read(self._children_in(call.activation, 1), 1, self.activation)
        if sizes.folds:
            lines = self._children_in(call.pose, sizes.child_dim)
            if sizes.holds:
                self._read(lines, sizes.child_dim, self._values)
            else:
                to_lanes(lines, self._values)
        elif sizes.transform:
            pose = self.poses()
            for j in loop(self.count):
                sizes.transform.vote_step(pose[j], self.weights(j), self.votes[j])
            self._add_coordinates()
        else:
            self._read_given_votes()

    def _read_given_votes(self) -> None:
        for p, lines in self._parents_in(self.call.pose, self.sizes.dim):
            if not self.sizes.holds:
                to_lanes(lines, self.votes.at(0, p))
                continue
            own = self._read(lines, self.sizes.dim)
            for j in loop(self.count):
                for d in range(self.sizes.dim):
                    self.votes[j, p, d] = own[j, d]

    def _add_coordinates(self) -> None:
        if entries := self.sizes.coordinates:
            lines = self._lines(self.call.coordinates, 0, len(entries))
            places = self._read(lines, len(entries))
            for p, j in self.cells():
                for axis, entry in enumerate(entries):
                    self.votes[j, p, entry] += places[j, axis]

    def start_gradients(self) -> Array:
        """Makes room for the gradients. Returns that of the activations, `[step]`."""
        sizes = self.sizes
        self.grad_pose = scratch(sizes.bundle, sizes.child_dim)
        blocks.clear(self.grad_pose, self.count * sizes.child_dim)
        if sizes.holds and not sizes.folds:
            own = scratch(sizes.bundle, sizes.parents, sizes.dim)
            self._grad_votes = own if sizes.transform else self._by_parent(own)
        else:
            self._grad_votes = self.votes
        blocks.clear(grad_activation := scratch(sizes.bundle), self.count)
        return grad_activation

    def gradients(self) -> Iterator[tuple[Index, Index, Array, dict]]:
        """Each parent, each step, its vote, and sums by entry to add to.

        The sums become the vote's gradient, and may take the vote's place.
        """
        for p in loop(self.sizes.parents):
            for dims in blocks.pieces(self.sizes.dim, blocks.SUMS):
                for j in loop(self.count):
                    self._prefetch(j, p, dims)
                    sums = {d: Variable() for d in dims}
                    yield p, j, self.votes[j, p], sums
                    for d, value in sums.items():
                        self._grad_votes[j, p, d] = value

    def finish_gradients(self, grad_activation: Array) -> None:
        """Takes the votes' gradient to the children, and adds to the weights'."""
        call, sizes = self.call, self.sizes
        from_lanes(grad_activation, self._children_in(call.grad_activation, 1))
        if not sizes.transform:
            for p, lines in self._parents_in(call.grad_pose, sizes.dim):
                from_lanes(self._grad_votes.at(0, p), lines)
            return
        if not sizes.folds:
            pose = self.poses()
            for j in loop(self.count):
                sizes.transform.backward_step(
                    pose[j], self.weights(j), self._grad_votes[j], self.grad_pose[j]
                )
        from_lanes(self.grad_pose, self._children_in(call.grad_pose, sizes.child_dim))

    # Tables.

    def table(self, *leading: int) -> Array:
        return scratch(*leading, self.sizes.parents, self.sizes.bundle)

    def pairs(self, store: Array, first: Whole = None) -> Array:
        """The bundle's part of a tile's `[step, parent]`, as a table."""
        return store.at(self.first if first is None else first).flipped()

    def cells(self) -> Iterator[tuple[Index, Index]]:
        for j in loop(self.count):
            for p in loop(self.sizes.parents):
                yield p, j

    def copy(self, table: Array, out: Array) -> None:
        for p, j in self.cells():
            out[p, j] = table[p, j]

    def scale(self, table: Array, factors: Array, out: Array) -> Array:
        """Multiplies each step's numbers by its factor."""
        for j in loop(self.count):
            factor = factors[j]
            for p in loop(self.sizes.parents):
                out[p, j] = table[p, j] * factor
        return out

    def weighted(self, table: Array) -> Array:
        """A new table, of each number times its child's activation."""
        return self.scale(table, self.activation, self.table())

    def spread_evenly(self, table: Array) -> None:
        """Fills a table with uniform couplings."""
        shares = self.sizes.shares_children and self.read_shared(self.call.evenly)
        for p, j in self.cells():
            table[p, j] = (shares[j] if shares else 1) * (1 / self.sizes.parents)

    def softmax(
        self, logits: Array, out: Array, log_totals: Array | None = None
    ) -> None:
        """Over the parents. `log_totals` gets the logarithm of each step's divisor."""
        parents = self.sizes.parents
        for j in loop(self.count):
            top, total = Variable(float("-inf")), Variable()
            for p in loop(parents):
                top.set(maximum(top, logits[p, j]))
            for p in loop(parents):
                out[p, j] = weight = exp(logits[p, j] - top)
                total += weight
            inverse = 1 / total
            for p in loop(parents):
                out[p, j] *= inverse
            if log_totals:
                log_totals[j] = top + log(total)

    def coupled_means(self, couplings: Array, table: Array) -> Array:
        """`[step]`: the sum over the parents of the couplings times the table."""
        means = scratch(self.sizes.bundle)
        for j in loop(self.count):
            means[j] = blocks.dot(
                self.sizes.parents, couplings.across(j), table.across(j)
            )
        return means

    def softmax_gradient(
        self, couplings: Array, grad_couplings: Array, means: Array, out: Array
    ) -> None:
        """The logits' gradient. `means` are the `coupled_means` of the couplings'."""
        for p, j in self.cells():
            out[p, j] = couplings[p, j] * (grad_couplings[p, j] - means[j])

    # Sums over a vote's entries, and over the steps.

    def measure(self, term: Callable[..., Lanes], *vectors: Array) -> Array:
        """A table of the sums over `d` of `term(vote[d], *vectors[parent, d])`."""
        out = self.table()
        for p in loop(self.sizes.parents):
            for dims in blocks.pieces(self.sizes.dim, blocks.SUMS // len(vectors)):
                held = {d: [vector[p, d] for vector in vectors] for d in dims}
                for j in loop(self.count):
                    self._prefetch(j, p, dims)
                    terms = [term(self.votes[j, p, d], *held[d]) for d in dims]
                    terms += [out[p, j]] if dims.start else []
                    # There are two chains, since each addition waits for the last.
                    odd = [blocks.total(terms[1::2])] if terms[1:] else []
                    out[p, j] = blocks.total([blocks.total(terms[::2]), *odd])
        return out

    def gather(
        self,
        add: Callable[..., None],
        tables: Sequence[Array],
        sums: Sequence[Array],
        vectors: Sequence[Array] = (),
    ) -> None:
        """Calls `add(vote[d], *cells, *sums, *vectors)`, which changes the sums.

        Each of `sums` and `vectors` is `[parent, dim]`.
        """
        most = blocks.SUMS // (len(sums) + len(vectors))
        for p in loop(self.sizes.parents):
            for dims in blocks.pieces(self.sizes.dim, most):
                running = {d: [Variable(x[p, d]) for x in sums] for d in dims}
                held = {d: [vector[p, d] for vector in vectors] for d in dims}
                for j in loop(self.count):
                    cells = [table[p, j] for table in tables]
                    for d in dims:
                        add(self.votes[j, p, d], *cells, *running[d], *held[d])
                for d in dims:
                    for array, value in zip(sums, running[d], strict=True):
                        array[p, d] = value
