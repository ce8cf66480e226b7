"""The fused path of spectral routing: `top_eigenpair.by_squaring`, a matrix a lane.

It needs only the Gram matrix and the sum of the votes, which add up child by child.
"""

import operator
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from keras_caps.ops.fused import blocks
from keras_caps.ops.fused.functions import inverse_root
from keras_caps.ops.fused.kernels import Kernels
from keras_caps.ops.fused.sweep import Bundle, Counts, Tile
from keras_caps.ops.fused.transforms import times
from keras_caps.ops.lanes import (
    Arena,
    Array,
    Lanes,
    Variable,
    Whole,
    constants,
    loop,
    maximum,
    scratch,
    sqrt,
    when,
    where,
)
from keras_caps.ops.routings.spectral import CLEAR_OF_ROUNDING, fixed_direction
from keras_caps.ops.top_eigenpair import SMALLEST_TRACE, SQUARINGS


def _inverse(x: Lanes) -> Lanes:
    return where(x < SMALLEST_TRACE, 0, 1 / x)


def _trace(dim: int, matrix: Array) -> Lanes:
    return blocks.total([matrix[i, i] for i in range(dim)])


def _remove(dim: int, x: Array, unit: Array, out: Array, scale: Any = 1) -> None:
    along = blocks.dot(dim, x, unit)
    for i in loop(dim):
        out[i] = (x[i] - along * unit[i]) * scale


def _powers(
    dim: int, gram: Array, scale: Lanes, powers: Array
) -> Iterator[tuple[Whole, Array, Lanes]]:
    """Yields each `k`, a multiple of `gram` to the `2^k`, and its square's factor.

    The first has trace 1. `powers` holds two matrices, which take turns.
    """
    for i in loop(dim):
        for j in loop(i + 1):
            powers[0, i, j] = powers[0, j, i] = gram[i, j] * scale
    for k in loop(SQUARINGS + 1):
        power, square = powers[k % 2], powers[(k + 1) % 2]
        trace = _trace(dim, power)
        factor = _inverse(trace * trace)
        yield k, power, factor

        def put(
            i: Whole, j: Whole, x: Lanes, to: Array = square, by: Lanes = factor
        ) -> None:
            to[i, j] = to[j, i] = x * by

        with when(k, SQUARINGS):
            blocks.gram(dim, dim, power, put)


def _over_singular(dim: int, kept: Any, parent: Whole) -> Lanes:
    """`1 / s1`."""
    return inverse_root(kept.activation[parent] * _trace(dim, kept.gram[parent]))


def _left_vector(bundle: Bundle, kept: Any) -> Array:
    """A table of `<activation * vote, pose> / s1`, whose squares are the couplings."""
    table = bundle.table()
    bundle.measure(table, operator.mul, kept.pose)
    for row, parent, _ in bundle.parents():
        scale = _over_singular(bundle.sizes.dim, kept, parent)
        for j in loop(bundle.count):
            table[row, j] *= bundle.activation[j] * scale
    return table


def _grad_along_pose(bundle: Bundle, kept: Any, work: Any) -> Array:
    """A table of the gradient that the couplings give `<activation * vote, pose>`."""
    left, table = _left_vector(bundle, kept), bundle.table()
    for row, parent, _ in bundle.parents():
        for j in loop(bundle.count):
            table[row, j] = -work.mean_grad_couplings[parent]
    bundle.add_upstream(table, 0)
    for row, parent, _ in bundle.parents():
        scale = 2 * _over_singular(bundle.sizes.dim, kept, parent)
        for j in loop(bundle.count):
            table[row, j] *= left[row, j] * scale
    return table


def _add_vote(vote: Lanes, weight: Lanes, total: Variable) -> None:
    total += weight * vote


class SpectralKernels(Kernels):
    lone_parents = True
    bundle_lanes = 2560
    fewest_in_bundle = 16

    @property
    def sweeps(self) -> int:
        return 2

    def parent_effort(self, dim: int) -> int:
        return 2 * SQUARINGS * dim**3

    def kept(self, new: Arena, counts: Counts) -> Any:
        parents, dim = counts.parents, counts.dim
        return SimpleNamespace(
            gram=new(parents, dim, dim), pose=new(parents, dim), activation=new(parents)
        )

    def work(self, new: Arena, counts: Counts) -> Any:
        parents, dim = counts.parents, counts.dim
        return SimpleNamespace(
            grad_pose=new(parents, dim),
            grad_activation=new(parents),
            turn=new(parents, dim),
            mean_grad_couplings=new(parents),
        )

    def forward(self, tile: Tile, kept: Any) -> None:
        dim = tile.sizes.dim
        for p in loop(tile.parents):
            for i in loop(dim):
                blocks.clear(kept.gram[p, i], i + 1)
        blocks.clear(kept.pose, tile.parents * dim)
        weighted = scratch(tile.sizes.bundle, dim)
        for bundle in tile.bundles():
            for _, parent, votes in bundle.parents():
                for dims in blocks.pieces(dim, blocks.SUMS):
                    totals = {d: Variable() for d in dims}
                    for j in loop(bundle.count):
                        activation = bundle.activation[j]
                        for d in dims:
                            weighted[j, d] = vote = votes[j, d] * activation
                            totals[d] += vote
                    for d in dims:
                        kept.pose[parent, d] += totals[d]
                put = blocks.adding_to(kept.gram[parent])
                blocks.gram(dim, bundle.count, weighted, put)
        for p in loop(tile.parents):
            kept.activation[p] = self._solve(dim, kept.gram[p], kept.pose[p])
        for bundle in tile.bundles() if tile.sizes.couplings else ():
            table = _left_vector(bundle, kept)
            for row, j in bundle.cells():
                table[row, j] *= table[row, j]
            bundle.return_couplings(table, 0)

    def _solve(self, dim: int, gram: Array, pose: Array) -> Lanes:
        """Replaces `pose`, the sum of the votes, by the top vector. Gives its share."""
        scale, powers = _inverse(_trace(dim, gram)), scratch(2, dim, dim)
        list(_powers(dim, gram, scale, powers))
        power, vectors = powers[SQUARINGS % 2], scratch(2, dim)

        # Any fixed start can be orthogonal to the answer. The largest column cannot.
        top, unused = Variable(), Variable(1)
        for i in loop(dim):
            top.set(maximum(top, power[i, i]))
        for i in loop(dim):
            vectors[0, i] = where(power[i, i] < top, 0, unused)
            unused.set(unused - vectors[0, i])
        for k in loop(3):
            put = blocks.setting(vectors[(k + 1) % 2])
            times(vectors[k % 2], power, dim, dim, put)
        vector = vectors[1]
        shrink = sqrt(_inverse(blocks.dot(dim, vector, vector)))

        along = blocks.dot(dim, vector, pose) * shrink
        relative, absolute = CLEAR_OF_ROUNDING
        margin = along * along - relative * blocks.dot(dim, pose, pose)
        fixed = blocks.dot(dim, vector, constants([*map(fixed_direction, range(dim))]))
        shrink = where(
            where(margin * scale > absolute, along, fixed) < 0, -shrink, shrink
        )
        share = Variable()
        for i in loop(dim):
            pose[i] = entry = vector[i] * shrink
            share += entry * (2 * blocks.dot(i, gram[i], pose) + gram[i, i] * entry)
        return share * scale

    def _back_from_couplings(self, tile: Tile, kept: Any, work: Any) -> None:
        """Adds to the poses' gradient, and leaves the coupled mean of the couplings'.

        The mean's own part of that gradient lies along the pose, where it does nothing.
        """
        dim = tile.sizes.dim
        blocks.clear(work.mean_grad_couplings, tile.parents)
        blocks.clear(work.turn, tile.parents * dim)
        for bundle in tile.bundles():
            table = _grad_along_pose(bundle, kept, work)
            for row, j in bundle.cells():
                table[row, j] *= bundle.activation[j]
            bundle.gather(_add_vote, [table], [work.turn])
        for p in loop(tile.parents):
            work.mean_grad_couplings[p] = (
                blocks.dot(dim, work.turn[p], kept.pose[p]) / 2
            )
            for i in loop(dim):
                work.grad_pose[p, i] += work.turn[p, i]

    def backward(self, tile: Tile, kept: Any, work: Any, grad_settings: Array) -> None:
        dim = tile.sizes.dim
        if tile.sizes.couplings:
            self._back_from_couplings(tile, kept, work)
        powers, applied = scratch(2, dim, dim), scratch(dim)
        for p in loop(tile.parents):
            pose, share, turn = kept.pose[p], kept.activation[p], work.turn[p]
            scale, top = _inverse(_trace(dim, kept.gram[p])), Variable(share)
            _remove(dim, work.grad_pose[p], pose, turn)
            # 1 / (1 - q) = (1 + q)(1 + q^2)(1 + q^4)...
            for _, power, factor in _powers(dim, kept.gram[p], scale, powers):
                times(turn, power, dim, dim, blocks.setting(applied))
                inverse = _inverse(top)
                for i in loop(dim):
                    turn[i] += applied[i] * inverse
                top.set(top * top * factor)
            _remove(dim, turn, pose, turn, _inverse(share))
            # With this, the gradient of a vote y is
            # <y, turn> pose + <y, pose> turn - shrink y.
            grad_share = work.grad_activation[p]
            for i in loop(dim):
                turn[i] = (turn[i] + grad_share * pose[i]) * scale
            work.grad_activation[p] = 2 * grad_share * share * scale

    def pull(
        self, bundle: Bundle, kept: Any, work: Any, grad_activation: Array
    ) -> None:
        along_pose, along_turn = bundle.table(), bundle.table()
        bundle.measure(along_pose, operator.mul, kept.pose)
        bundle.measure(along_turn, operator.mul, work.turn)
        direct = (
            _grad_along_pose(bundle, kept, work) if bundle.sizes.couplings else None
        )
        for row, parent, j, vote, sums in bundle.gradients():
            activation, change = bundle.activation[j], [Variable(), Variable()]
            grad_pose, grad_turn, shrink = (
                x * activation
                for x in (
                    along_turn[row, j],
                    along_pose[row, j],
                    work.grad_activation[parent],
                )
            )
            if direct is not None:
                grad_pose = grad_pose + direct[row, j]
            for d in sums:
                grad_weighted = grad_pose * kept.pose[parent, d] - shrink * vote[d]
                grad_weighted = grad_weighted + grad_turn * work.turn[parent, d]
                change[d % 2] += grad_weighted * vote[d]
                sums[d].set(grad_weighted * activation)
            grad_activation[j] += change[0] + change[1]
