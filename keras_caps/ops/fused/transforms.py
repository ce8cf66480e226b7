"""The built-in transforms for one step of a tile, and their gradients.

A pose is `[child_dim]` and its votes are `[parents, dim]`, both in lanes. Each weight
is one child's row, flat. A backward function adds to the gradients that it is given.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from keras_caps.backend.native.compiler import WIDTH
from keras_caps.backend.native.ir import Index, Whole, loop, when
from keras_caps.ops.fused import blocks
from keras_caps.ops.fused.functions import inverse_root
from keras_caps.ops.fused.lanes import (
    Array,
    Lanes,
    Variable,
    chosen,
    lanes,
    maximum,
    scratch,
    sum_of_lanes,
    where,
)
from keras_caps.ops.fused.weights import Run, StepWeights

Arrays = Sequence[Array]


def times(
    x: Array,
    matrix: Array,
    rows: int,
    columns: int,
    put: blocks.Put,
    ahead: bool = False,
) -> None:
    """Puts each entry of `x @ matrix`.

    With `ahead`, it prefetches as many floats as the matrix has, from its end on. The
    next child's matrix lies there.
    """

    def weight(k: Index, n: Whole) -> Lanes:
        # One prefetch serves a cache line of 16 floats.
        if ahead and (n if isinstance(n, int) else n.offset) % 16 == 0:
            matrix.shaped(columns).at(rows + k, n).prefetch()
        return matrix[k, n]

    blocks.product(
        1, columns, rows, lambda _, k: x[k], weight, lambda _, n, value: put(n, value)
    )


def _room_by_lane(size: int) -> Array:
    """`[WIDTH, size]` floats, with room to read or write a vector past each row."""
    vectors = math.ceil(size / WIDTH) + 1
    return scratch(WIDTH, vectors).shaped(vectors * WIDTH, kind="float")


def by_lane(x: Array, size: int) -> Array:
    """Transposes `size` vectors into floats `[WIDTH, size]`."""
    out = _room_by_lane(size)
    for at in loop(size, step=WIDTH):
        vectors = blocks.transposed([x.shaped()[at + i] for i in range(WIDTH)])
        for lane, vector in enumerate(vectors):
            out.at(lane, at).write(vector)
    return out


def _columns(size: int) -> Iterator[tuple[int, int, int]]:
    """The whole vectors of `size` floats, and then the rest: start, vectors, floats."""
    yield 0, size // WIDTH, WIDTH
    yield size - size % WIDTH, int(size % WIDTH > 0), size % WIDTH


def add_outer(
    x: Array | None,
    right: Array,
    rows: int,
    columns: int,
    matrix: Array,
    first_lane: Whole = 0,
    lane_count: Whole = WIDTH,
) -> None:
    """Adds to `matrix` the outer products of `x` and `right`, summed over some lanes.

    `x` is in lanes, or None for a single 1. `right` is as `by_lane` gives it.
    """
    left = x and x.shaped(WIDTH, kind="float").at(0, first_lane)
    right = right.at(first_lane)
    for start, vectors, floats in _columns(columns):

        def put(m: Whole, n: Whole, value: Lanes) -> None:
            place = matrix.at(m, start + n * WIDTH)
            place.write(place.read(floats) + value, floats)
            place.at(rows, 0).prefetch()  # The next child's gradient lies there.

        blocks.product(
            rows,
            vectors,
            lane_count,
            lambda m, lane: left[m, lane] if left else lanes(1),
            lambda lane, n: right.at(lane, start + n * WIDTH).read(),
            put,
        )


@dataclasses.dataclass(frozen=True)
class Linear:
    child_dim: int
    parents: int
    dim: int

    @property
    def weight_count(self) -> int:
        return 1

    @property
    def cost(self) -> int:
        """The multiplications for each entry of a vote."""
        return self.child_dim

    @property
    def size(self) -> int:
        return self.parents * self.dim

    def vote_step(self, pose: Array, weights: StepWeights, votes: Array) -> None:
        with when(weights.run_count, 2):
            for run in weights.runs(only_real=False):
                _linear(pose, run.weights[0], self.child_dim, self.size, votes)
        # Where lanes have different weights, each makes its votes as a row of floats.
        with when(1, weights.run_count):
            rows, floats = _room_by_lane(self.size), pose.shaped(WIDTH, kind="float")
            for run in weights.runs(only_real=False):
                for lane in loop(run.stop, start=run.start):
                    self._vote_in_row(floats.across(lane), run.weights[0], rows[lane])
            for at, count in blocks.spans(self.size):
                vectors = [rows.at(lane, at).read() for lane in range(WIDTH)]
                for i, vector in enumerate(blocks.transposed(vectors)[:count]):
                    votes.shaped()[at + i] = vector

    def _vote_in_row(self, pose: Array, kernel: Array, out: Array) -> None:
        kernel, whole = kernel.shaped(self.size), self.size // WIDTH
        for run in blocks.runs(
            math.ceil(self.size / WIDTH), blocks.SUMS, keep_last=True
        ):
            sums = [Variable() for _ in run]
            for i in loop(self.child_dim):
                for total, n in zip(sums, run, strict=True):
                    is_last = isinstance(n, int) and n == whole
                    place = kernel.at(i, n * WIDTH)
                    total += pose[i] * place.read(
                        self.size % WIDTH if is_last else WIDTH
                    )
            for total, n in zip(sums, run, strict=True):
                out.at(n * WIDTH).write(total)

    def backward_step(
        self, pose: Array, weights: StepWeights, grad_votes: Array, grad_pose: Array
    ) -> None:
        rows, shape = by_lane(grad_votes, self.size), (self.child_dim, self.size)
        # `partial[i, lane]` is a vector whose sum is that lane's `grad_pose[i]`.
        partial = scratch(self.child_dim, WIDTH)
        for run in weights.runs(only_real=True):
            kernel, gradient = (
                x[0].shaped(self.size) for x in (run.weights, run.gradients)
            )
            add_outer(pose, rows, *shape, gradient, run.start, run.stop - run.start)
            with when(weights.run_count, 2):
                put = blocks.adding_to(grad_pose)
                times(
                    grad_votes.shaped(), kernel.flipped(), *shape[::-1], put, ahead=True
                )
            with when(1, weights.run_count):
                for lane in loop(run.stop, start=run.start):
                    self._products_in_row(kernel, rows[lane], partial.across(lane))
        with when(1, weights.run_count):
            for i in loop(self.child_dim):
                vectors = blocks.transposed([partial[i, lane] for lane in range(WIDTH)])
                grad_pose[i] += blocks.total(vectors)

    def _products_in_row(self, kernel: Array, row: Array, out: Array) -> None:
        for run in blocks.runs(self.child_dim, blocks.SUMS):
            sums = [Variable() for _ in run]
            for at, count in blocks.spans(self.size):
                upstream = row.at(at).read(count)
                for total, i in zip(sums, run, strict=True):
                    total += upstream * kernel.at(i, at).read(count)
            for total, i in zip(sums, run, strict=True):
                out[i] = total


def _linear(x: Array, kernel: Array, rows: int, columns: int, out: Array) -> None:
    put = out.shaped().__setitem__
    times(x, kernel.shaped(columns), rows, columns, put, ahead=True)


class _ByRuns(Linear):
    """A transform that works on all lanes, once for each run of equal weights."""

    def vote(self, pose: Array, weights: Arrays, votes: Array) -> None:
        raise NotImplementedError

    def backward(
        self, pose: Array, run: Run, grad_votes: Array, grad_pose: Array
    ) -> None:
        raise NotImplementedError

    def vote_step(self, pose: Array, weights: StepWeights, votes: Array) -> None:
        own, flat = scratch(self.size), votes.shaped()
        for run in weights.runs(only_real=False):
            out = chosen(1, weights.run_count, own, flat)
            self.vote(pose, run.weights, out.shaped(self.dim))
            with when(1, weights.run_count):
                flags = run.flags()
                for i in loop(self.size):
                    flat[i] = where(flags, own[i], flat[i])

    def backward_step(
        self, pose: Array, weights: StepWeights, grad_votes: Array, grad_pose: Array
    ) -> None:
        own, flat = scratch(self.size), grad_votes.shaped()
        for run in weights.runs(only_real=True):
            with when(1, weights.run_count):
                flags = run.flags()
                for i in loop(self.size):
                    own[i] = where(flags, flat[i], 0)
            upstream = chosen(1, weights.run_count, own, flat)
            self.backward(pose, run, upstream.shaped(self.dim), grad_pose)


@dataclasses.dataclass(frozen=True)
class Matrix(_ByRuns):
    @property
    def cost(self) -> int:
        return math.isqrt(self.dim)

    def vote(self, pose: Array, weights: Arrays, votes: Array) -> None:
        side = self.cost
        pose, kernel = pose.shaped(side), weights[0].shaped(self.parents, side)
        for p in loop(self.parents):
            put = blocks.writing_to(votes[p].shaped(side))
            blocks.multiply(side, side, side, pose, kernel.across(p), put)

    def backward(
        self, pose: Array, run: Run, grad_votes: Array, grad_pose: Array
    ) -> None:
        side = self.cost
        kernel = run.weights[0].shaped(self.parents, side)
        grad_kernel, transposed = (
            scratch(side, self.parents, side),
            pose.shaped(side).flipped(),
        )
        for p in loop(self.parents):
            upstream = grad_votes[p].shaped(side)
            put = blocks.adding_to(grad_pose.shaped(side))
            blocks.multiply(side, side, side, upstream, kernel.across(p).flipped(), put)
            put = blocks.writing_to(grad_kernel.across(p))
            blocks.multiply(side, side, side, transposed, upstream, put)
        for at, count in blocks.spans(self.size):
            rows = blocks.transposed(
                [grad_kernel.shaped()[at + i] for i in range(WIDTH)]
            )
            place = run.gradients[0].at(at)
            place.write(place.read(count) + blocks.total(rows), count)


@dataclasses.dataclass(frozen=True)
class Residual(_ByRuns):
    """The weights are those of `ops.transforms.residual_votes`."""

    hidden: int

    @property
    def weight_count(self) -> int:
        return 4 + (self.child_dim != self.dim)

    @property
    def cost(self) -> int:
        shortcut = self.child_dim * (self.child_dim != self.dim)
        return self.child_dim * self.hidden // self.dim + self.hidden + shortcut

    def _hidden(self, pose: Array, weights: Arrays) -> Array:
        size, (bias, kernel) = self.parents * self.hidden, weights[2:4]
        hidden = scratch(size)

        def put(n: Whole, value: Lanes) -> None:
            hidden[n] = maximum(value + bias[n], 0)

        times(pose, kernel.shaped(size), self.child_dim, size, put, ahead=True)
        return hidden.shaped(self.hidden)

    def vote(self, pose: Array, weights: Arrays, votes: Array) -> None:
        bias = weights[0].shaped(self.dim)
        kernel = weights[1].shaped(self.hidden, self.dim)
        hidden, learned = self._hidden(pose, weights), weights[4:]
        if learned:
            _linear(pose, learned[0], self.child_dim, self.size, votes)
        for p in loop(self.parents):

            def put(d: Whole, value: Lanes) -> None:
                votes[p, d] = (votes[p, d] if learned else pose[d]) + value + bias[p, d]

            times(hidden[p], kernel[p], self.hidden, self.dim, put)

    def backward(
        self, pose: Array, run: Run, grad_votes: Array, grad_pose: Array
    ) -> None:
        weights, gradients = run.weights, run.gradients
        own_lanes = run.start, run.stop - run.start

        def back_through_linear(
            number: int, upstream: Array, rows: Array, size: int
        ) -> None:
            flipped, put = (
                weights[number].shaped(size).flipped(),
                blocks.adding_to(grad_pose),
            )
            times(upstream.shaped(), flipped, size, self.child_dim, put, ahead=True)
            gradient = gradients[number].shaped(size)
            add_outer(pose, rows, self.child_dim, size, gradient, *own_lanes)

        kernel, grad_kernel = (
            x[1].shaped(self.hidden, self.dim) for x in (weights, gradients)
        )
        hidden, rows = self._hidden(pose, weights), by_lane(grad_votes, self.size)
        add_outer(None, rows, 1, self.size, gradients[0].shaped(self.size), *own_lanes)
        for p in loop(self.parents):
            own = rows.at(0, p * self.dim)
            add_outer(hidden[p], own, self.hidden, self.dim, grad_kernel[p], *own_lanes)

            # From here on, `hidden` holds its own gradient.
            def put(h: Whole, value: Lanes) -> None:
                hidden[p, h] = where(hidden[p, h] > 0, value, 0)

            times(grad_votes[p], kernel[p].flipped(), self.dim, self.hidden, put)
        if weights[4:]:
            back_through_linear(4, grad_votes, rows, self.size)
        else:
            for p in loop(self.parents):
                for d in range(self.dim):
                    grad_pose[d] += grad_votes[p, d]
        inner = self.parents * self.hidden
        rows = by_lane(hidden, inner)
        add_outer(None, rows, 1, inner, gradients[2].shaped(inner), *own_lanes)
        back_through_linear(3, hidden, rows, inner)


def normalize(
    shape: Sequence[int], kernel: Array, out: Array, backward: bool = False
) -> None:
    """`ops.transforms.unit_frobenius` for one child, whose `kernel` has this shape.

    Going `backward`, it turns the result's gradient, in `out`, into the kernel's.
    """
    rows, parents, columns = shape
    kernel, out = kernel.shaped(parents, columns), out.shaped(parents, columns)

    def vectors(p: Index) -> Iterator[tuple[Lanes, Array, int]]:
        for row in loop(rows):
            for at in range(0, columns, WIDTH):
                count = columns - at
                yield kernel.at(row, p, at).read(count), out.at(row, p, at), count

    for p in loop(parents):
        squared, along = Variable(), Variable()
        for x, place, count in vectors(p):
            squared += x * x
            if backward:
                along += x * place.read(count)
        scale = inverse_root(sum_of_lanes(squared))
        shrink = sum_of_lanes(along) * scale * scale
        for x, place, count in vectors(p):
            place.write(
                (place.read(count) - x * shrink if backward else x) * scale, count
            )
