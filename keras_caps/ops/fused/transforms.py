"""The built-in transforms for one child of a tile, and their gradients.

A pose is `[child_dim]` and its votes are `[parents, dim]`, both in lanes. `weights`
are that child's own, flat. `pull_back` adds to the gradients that it is given.
"""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any, ClassVar

from keras_caps.ops.fused import blocks
from keras_caps.ops.fused.compiler import WIDTH
from keras_caps.ops.fused.functions import inverse_root
from keras_caps.ops.lanes import (
    Array,
    Index,
    Lanes,
    Variable,
    Whole,
    across_lanes,
    lanes,
    loop,
    maximum,
    scratch,
    where,
)

Arrays = Sequence[Array]


def times(
    x: Array,
    matrix: Array,
    rows: int,
    columns: int,
    put: blocks.Put,
    ahead: int = 0,
) -> None:
    """Puts each entry of `x @ matrix`, and asks for the weights that lie `ahead`."""

    def weight(k: Index, n: Whole) -> Lanes:
        # Once for each cache line.
        if ahead and matrix.kind == "float" and getattr(n, "offset", n) % 16 == 0:
            matrix.at(k, n + ahead).prefetch()
        return matrix[k, n]

    blocks.product(
        1, columns, rows, lambda _, k: x[k], weight, lambda _, n, value: put(n, value)
    )


def by_example(x: Array, size: int) -> Array:
    """`size` lanes as floats, `[WIDTH, size]`."""
    vectors = math.ceil(size / WIDTH)
    rows = scratch(WIDTH, vectors + 1).shaped((vectors + 1) * WIDTH, kind="float")
    blocks.from_lanes(x, WIDTH, vectors * WIDTH, rows)
    return rows


def add_outer(
    x: Array | None, examples: Array, rows: int, columns: int, matrix: Array
) -> None:
    """Adds the outer product of `x`, or of 1, with rows, summed over the examples."""

    def put(m: Whole, n: Whole, value: Lanes) -> None:
        place, rest = matrix.at(m, n * WIDTH), blocks.remaining(columns, n * WIDTH)
        place.write(place.read(rest) + value, rest)
        place.at(rows, 0).prefetch()  # the next child's

    blocks.product(
        rows,
        math.ceil(columns / WIDTH),
        WIDTH,
        lambda m, lane: x.shaped(WIDTH, kind="float")[m, lane] if x else lanes(1),
        lambda lane, n: examples.at(lane, n * WIDTH).read(),
        put,
    )


@dataclasses.dataclass(frozen=True)
class Linear:
    child_dim: int
    parents: int
    dim: int
    # Of each weight.
    parent_axes: ClassVar[tuple[int, ...]] = (2,)

    @property
    def cost(self) -> int:
        """The multiplications for each entry of a vote."""
        return self.child_dim

    @property
    def _size(self) -> int:
        return self.parents * self.dim

    def vote(self, pose: Array, weights: Arrays, votes: Array) -> None:
        kernel, put = weights[0].shaped(self._size), votes.shaped().__setitem__
        times(
            pose, kernel, self.child_dim, self._size, put, self.child_dim * self._size
        )

    def pull_back(
        self,
        pose: Array,
        weights: Arrays,
        grad_votes: Array,
        grad_pose: Array,
        grad_weights: Arrays,
    ) -> None:
        size = self._size
        rows = by_example(grad_votes, size)
        self._pull_back(
            pose, weights[0], grad_votes, rows, grad_pose, grad_weights[0], size
        )

    def _pull_back(
        self,
        pose: Array,
        kernel: Array,
        upstream: Array,
        examples: Array,
        grad_pose: Array,
        grad_kernel: Array,
        size: int,
    ) -> None:
        flipped, put = kernel.shaped(size).flipped(), blocks.adding_to(grad_pose)
        times(upstream.shaped(), flipped, size, self.child_dim, put)
        add_outer(pose, examples, self.child_dim, size, grad_kernel.shaped(size))


@dataclasses.dataclass(frozen=True)
class Matrix(Linear):
    @property
    def cost(self) -> int:
        return math.isqrt(self.dim)

    def vote(self, pose: Array, weights: Arrays, votes: Array) -> None:
        side = self.cost
        pose, kernel = pose.shaped(side), weights[0].shaped(self.parents, side)
        for p in loop(self.parents):
            put = blocks.setting(votes[p].shaped(side))
            blocks.multiply(side, side, side, pose, kernel.across(p), put)

    def pull_back(
        self,
        pose: Array,
        weights: Arrays,
        grad_votes: Array,
        grad_pose: Array,
        grad_weights: Arrays,
    ) -> None:
        side = self.cost
        kernel = weights[0].shaped(self.parents, side)
        grad_kernel = scratch(side, self.parents, side)
        for p in loop(self.parents):
            upstream, own = grad_votes[p].shaped(side), kernel.across(p)
            put = blocks.adding_to(grad_pose.shaped(side))
            blocks.multiply(side, side, side, upstream, own.flipped(), put)
            turned, put = (
                pose.shaped(side).flipped(),
                blocks.setting(grad_kernel.across(p)),
            )
            blocks.multiply(side, side, side, turned, upstream, put)
        for at, rest in blocks.spans(self._size):
            rows = blocks.transposed(
                [grad_kernel.shaped()[at + i] for i in range(WIDTH)]
            )
            place = grad_weights[0].at(at)
            place.write(place.read(rest) + blocks.total(rows), rest)


@dataclasses.dataclass(frozen=True)
class Residual(Linear):
    """The weights are those of `ops.transforms.residual_votes`."""

    hidden: int
    parent_axes = 1, 1, 1, 2, 2

    @property
    def cost(self) -> int:
        shortcut = self.child_dim * (self.child_dim != self.dim)
        return self.child_dim * self.hidden // self.dim + self.hidden + shortcut

    def _hidden(self, pose: Array, weights: Arrays) -> Array:
        size, (bias, kernel) = self.parents * self.hidden, weights[2:4]
        hidden = scratch(size)

        def put(n: Whole, value: Lanes) -> None:
            hidden[n] = maximum(value + bias[n], 0)

        times(
            pose, kernel.shaped(size), self.child_dim, size, put, self.child_dim * size
        )
        return hidden.shaped(self.hidden)

    def vote(self, pose: Array, weights: Arrays, votes: Array) -> None:
        bias = weights[0].shaped(self.dim)
        kernel = weights[1].shaped(self.hidden, self.dim)
        hidden, learned = self._hidden(pose, weights), weights[4:]
        if learned:
            super().vote(pose, learned, votes)
        for p in loop(self.parents):

            def put(d: Whole, value: Lanes, p: Index = p) -> None:
                votes[p, d] = (votes[p, d] if learned else pose[d]) + value + bias[p, d]

            times(hidden[p], kernel[p], self.hidden, self.dim, put)

    def pull_back(
        self,
        pose: Array,
        weights: Arrays,
        grad_votes: Array,
        grad_pose: Array,
        grad_weights: Arrays,
    ) -> None:
        size, inner = self._size, self.parents * self.hidden
        kernel, grad_kernel = (
            x[1].shaped(self.hidden, self.dim) for x in (weights, grad_weights)
        )
        hidden, rows = self._hidden(pose, weights), by_example(grad_votes, size)
        add_outer(None, rows, 1, size, grad_weights[0].shaped(size))
        for p in loop(self.parents):
            own = rows.at(0, p * self.dim)
            add_outer(hidden[p], own, self.hidden, self.dim, grad_kernel[p])

            def put(h: Whole, value: Lanes, p: Index = p) -> None:
                hidden[p, h] = where(hidden[p, h] > 0, value, 0)

            times(grad_votes[p], kernel[p].flipped(), self.dim, self.hidden, put)
        if weights[4:]:
            self._pull_back(
                pose, weights[4], grad_votes, rows, grad_pose, grad_weights[4], size
            )
        else:
            for p in loop(self.parents):
                for d in range(self.dim):
                    grad_pose[d] += grad_votes[p, d]
        rows = by_example(hidden, inner)
        add_outer(None, rows, 1, inner, grad_weights[2].shaped(inner))
        self._pull_back(
            pose, weights[3], hidden, rows, grad_pose, grad_weights[3], inner
        )


@dataclasses.dataclass(frozen=True)
class UnitFrobenius:
    """`ops.transforms.unit_frobenius`, or in place its gradient. A task is a child."""

    rows: int
    parents: int
    columns: int
    pulls_back: bool

    def __call__(self, child: Index, given: Any) -> None:
        shape = self.rows, self.parents, self.columns
        kernel, out = (x.shaped(*shape)[child] for x in (given.kernel, given.out))
        for p in loop(self.parents):

            def vectors(p: Index = p) -> Any:
                for row in loop(self.rows):
                    for at in range(0, self.columns, WIDTH):
                        rest = self.columns - at
                        yield kernel.at(row, p, at).read(rest), out.at(row, p, at), rest

            squared, along = Variable(), Variable()
            for x, place, rest in vectors():
                squared += x * x
                if self.pulls_back:
                    along += x * place.read(rest)
            scale = inverse_root(across_lanes(squared, operator.add))
            shrink = across_lanes(along, operator.add) * scale * scale
            for x, place, rest in vectors():
                value = place.read(rest) - x * shrink if self.pulls_back else x
                place.write(value * scale, rest)
