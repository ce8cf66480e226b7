"""The kernel of spectral routing: `top_eigenpair.by_squaring`, with a matrix a lane.

It needs only the Gram matrix and the sum of the votes, which add up child by child.
"""

import operator
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from keras_caps.backend.native.ir import Whole, loop, when
from keras_caps.ops.fused import blocks
from keras_caps.ops.fused.bundle import Bundle
from keras_caps.ops.fused.functions import inverse_root
from keras_caps.ops.fused.kernels import Kernels
from keras_caps.ops.fused.lanes import (
    Arena,
    Array,
    Lanes,
    Variable,
    constants,
    maximum,
    scratch,
    sqrt,
    where,
)
from keras_caps.ops.fused.layout import Sizes
from keras_caps.ops.fused.pools import add_scaled
from keras_caps.ops.fused.transforms import times
from keras_caps.ops.fused.wave import Wave
from keras_caps.ops.routings.spectral import CLEAR_OF_ROUNDING, fixed_direction
from keras_caps.ops.top_eigenpair import SMALLEST_TRACE, SQUARINGS

# The measures of a parent. Only `MeasuringSpectral` has the last two.
_RATIO, _ENERGY, _TOGETHER = range(3)


def _inverse(x: Lanes) -> Lanes:
    return where(x < SMALLEST_TRACE, 0, 1 / x)


def _trace(dim: int, matrix: Array) -> Lanes:
    return blocks.total([matrix[i, i] for i in range(dim)])


def _orthogonal(dim: int, x: Array, unit: Array, out: Array, scale: Any = 1) -> None:
    """Writes the part of `x` that is orthogonal to `unit`, times `scale`."""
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


def _inverse_singular_value(bundle: Bundle, p: Whole) -> Lanes:
    saved = bundle.saved
    energy = _trace(bundle.sizes.dim, saved.gram[p])
    return inverse_root(saved.activation[p, _RATIO] * energy)


def _left_vector(bundle: Bundle) -> Array:
    """A table of `<activation * vote, pose> / s1`, whose squares are the couplings."""
    table = bundle.measure(operator.mul, bundle.saved.pose)
    for p in loop(bundle.sizes.parents):
        scale = _inverse_singular_value(bundle, p)
        for j in loop(bundle.count):
            table[p, j] *= bundle.activation[j] * scale
    return table


def _grad_along_pose(bundle: Bundle) -> Array:
    """A table of the gradient that the couplings give `<activation * vote, pose>`."""
    left, table = _left_vector(bundle), bundle.table()
    for p, j in bundle.cells():
        table[p, j] = -bundle.grad.coupled_mean[p]
    bundle.add_upstream(table)
    for p in loop(bundle.sizes.parents):
        scale = 2 * _inverse_singular_value(bundle, p)
        for j in loop(bundle.count):
            table[p, j] *= left[p, j] * scale
    return table


class SpectralKernels(Kernels):
    independent_parents = True
    bundle_vectors = 5120
    fewest_in_bundle = 16
    sweeps = 1

    def parent_effort(self, dim: int) -> int:
        return SQUARINGS * dim**3

    def saved_for_backward(self, new: Arena, sizes: Sizes, steps: Whole) -> Any:
        parents, dim = sizes.parents, sizes.dim
        return SimpleNamespace(
            gram=new(parents, dim, dim),
            total=new(parents, dim),
            pose=new(parents, dim),
            activation=new(parents, self.measures),
        )

    def backward_scratch(self, new: Arena, sizes: Sizes, steps: Whole) -> Any:
        """`turn` is as in `top_eigenpair.Eigenpair`."""
        return SimpleNamespace(
            pose=new(sizes.parents, sizes.dim),
            activation=new(sizes.parents, self.measures),
            shrink=new(sizes.parents),
            turn=new(sizes.parents, sizes.dim),
            coupled_mean=new(sizes.parents),  # of the couplings' gradient
        )

    def block_sums(self, new: Arena, sizes: Sizes) -> Any:
        """Only the lower triangle of `gram` is used."""
        vectors = sizes.parents, sizes.dim
        return SimpleNamespace(gram=new(*vectors, sizes.dim), total=new(*vectors))

    def forward(self, wave: Wave) -> None:
        dim = wave.sizes.dim
        for bundle in wave.sweep():
            weighted = scratch(wave.sizes.bundle, dim)
            for p in loop(wave.sizes.parents):
                for dims in blocks.pieces(dim, blocks.SUMS):
                    totals = {d: Variable(bundle.sums.total[p, d]) for d in dims}
                    for j in loop(bundle.count):
                        activation = bundle.activation[j]
                        for d in dims:
                            weighted[j, d] = vote = bundle.votes[j, p, d] * activation
                            totals[d] += vote
                    for d in dims:
                        bundle.sums.total[p, d] = totals[d]
                put = blocks.adding_to(bundle.sums.gram[p])
                blocks.gram(dim, bundle.count, weighted, put)
        for tile, p in wave.parents():
            saved = tile.saved
            gram, total, measures = saved.gram[p], saved.total[p], saved.activation[p]
            tile.add_up(lambda sums: sums.gram[p], dim * dim, gram)
            tile.add_up(lambda sums: sums.total[p], dim, total)
            measures[_RATIO] = self._solve(dim, gram, total, saved.pose[p])
            if self.measures > 1:
                measures[_ENERGY] = _trace(dim, gram)
                measures[_TOGETHER] = blocks.dot(dim, total, total)
        for bundle in wave.bundles() if wave.sizes.couplings else ():
            table = _left_vector(bundle)
            for p, j in bundle.cells():
                table[p, j] *= table[p, j]
            bundle.return_couplings(table)

    def _solve(self, dim: int, gram: Array, total: Array, pose: Array) -> Lanes:
        """Writes the top vector, on the side of `total`, to `pose`. Gives its share."""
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
            put = blocks.writing_to(vectors[(k + 1) % 2])
            times(vectors[k % 2], power, dim, dim, put)
        vector = vectors[1]
        shrink = sqrt(_inverse(blocks.dot(dim, vector, vector)))

        along = blocks.dot(dim, vector, total) * shrink
        relative, absolute = CLEAR_OF_ROUNDING
        margin = along * along - relative * blocks.dot(dim, total, total)
        fixed = blocks.dot(dim, vector, constants([*map(fixed_direction, range(dim))]))
        shrink = where(
            where(margin * scale > absolute, along, fixed) < 0, -shrink, shrink
        )
        share = Variable()
        for i in loop(dim):
            pose[i] = entry = vector[i] * shrink
            share += entry * (2 * blocks.dot(i, gram[i], pose) + gram[i, i] * entry)
        return share * scale

    def _back_from_couplings(self, wave: Wave) -> None:
        """Adds to the poses' gradient, and makes `grad.coupled_mean`.

        That mean's own part of the gradient lies along the pose, where it does nothing.
        """
        parents, dim = wave.sizes.parents, wave.sizes.dim
        for tile in wave.tiles():
            blocks.clear(tile.grad.coupled_mean, parents)
        for bundle in wave.sweep():
            table = bundle.weighted(_grad_along_pose(bundle))
            bundle.gather(add_scaled, [table], [bundle.sums.total])
        for tile in wave.tiles():
            grad = tile.grad
            tile.add_up(lambda sums: sums.total, parents * dim, grad.turn)
            for p in loop(parents):
                grad.coupled_mean[p] = (
                    blocks.dot(dim, grad.turn[p], tile.saved.pose[p]) / 2
                )
                for i in loop(dim):
                    grad.pose[p, i] += grad.turn[p, i]

    def backward(self, wave: Wave) -> None:
        dim = wave.sizes.dim
        if wave.sizes.couplings:
            self._back_from_couplings(wave)
        for tile, p in wave.parents():
            saved, grad = tile.saved, tile.grad
            powers, applied = scratch(2, dim, dim), scratch(dim)
            pose, share, turn = saved.pose[p], saved.activation[p, _RATIO], grad.turn[p]
            scale, top = _inverse(_trace(dim, saved.gram[p])), Variable(share)
            _orthogonal(dim, grad.pose[p], pose, turn)
            # 1 / (1 - q) = (1 + q)(1 + q^2)(1 + q^4)...
            for _, power, factor in _powers(dim, saved.gram[p], scale, powers):
                times(turn, power, dim, dim, blocks.writing_to(applied))
                inverse = _inverse(top)
                for i in loop(dim):
                    turn[i] += applied[i] * inverse
                top.set(top * top * factor)
            _orthogonal(dim, turn, pose, turn, _inverse(share))
            # From here on, the gradient of a weighted vote `y` is
            # `<y, turn> pose + <y, pose> turn - shrink * y`, and that of `_TOGETHER`.
            grad_share = grad.activation[p, _RATIO]
            for i in loop(dim):
                turn[i] = (turn[i] + grad_share * pose[i]) * scale
            grad.shrink[p] = 2 * grad_share * share * scale
            if self.measures > 1:
                grad.shrink[p] -= 2 * grad.activation[p, _ENERGY]

    def vote_gradients(self, bundle: Bundle, grad_activation: Array) -> None:
        pose, turn = bundle.saved.pose, bundle.grad.turn
        along_pose, along_turn = (bundle.measure(operator.mul, x) for x in (pose, turn))
        direct = _grad_along_pose(bundle) if bundle.sizes.couplings else None
        for p, j, vote, sums in bundle.gradients():
            activation, change = bundle.activation[j], [Variable(), Variable()]
            pose_factor = along_turn[p, j] * activation
            turn_factor = along_pose[p, j] * activation
            shrink = bundle.grad.shrink[p] * activation
            if direct is not None:
                pose_factor = pose_factor + direct[p, j]
            for d in sums:
                grad_weighted = pose_factor * pose[p, d] - shrink * vote[d]
                grad_weighted = grad_weighted + turn_factor * turn[p, d]
                if self.measures > 1:
                    together = 2 * bundle.grad.activation[p, _TOGETHER]
                    grad_weighted = grad_weighted + together * bundle.saved.total[p, d]
                change[d % 2] += grad_weighted * vote[d]
                sums[d].set(grad_weighted * activation)
            grad_activation[j] += change[0] + change[1]
