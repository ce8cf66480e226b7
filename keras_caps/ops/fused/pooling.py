"""The kernels of the routings that pool their votes by agreement with a query."""

import operator
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, ClassVar

from keras_caps.ops.fused import blocks
from keras_caps.ops.fused.functions import inverse_root
from keras_caps.ops.fused.kernels import Kernels
from keras_caps.ops.fused.sweep import Bundle, Tile
from keras_caps.ops.lanes import Arena, Array, Index, Lanes, Variable, Whole, loop, when


def _add_scaled(vote: Lanes, factor: Lanes, total: Variable) -> None:
    total += factor * vote


class Pooling(Kernels):
    """Each round sums `softmax(<vote, query>) * vote`, the votes being weighted.

    The first query is zero. The next is `gain` times the sum's direction, added to the
    last query if the routing `remembers`.
    """

    remembers: ClassVar[bool]

    def gain(self, tile: Tile, round_: Index, length: Lanes) -> Lanes:
        """For the query of `round_`, from the length of the sum before it."""
        raise NotImplementedError

    def gain_gradient(
        self,
        tile: Tile,
        round_: Index,
        length: Lanes,
        of_gain: Lanes,
        of_settings: Array,
    ) -> Any:
        """Gives the length's gradient, and adds to the settings'."""
        raise NotImplementedError

    def activate(self, tile: Tile, length: Array, activation: Array) -> None:
        raise NotImplementedError

    def activate_gradient(
        self, tile: Tile, length: Array, of_activation: Array
    ) -> None:
        """In place, to the gradient of the last round's lengths."""
        raise NotImplementedError

    def kept(self, new: Arena, parents: Whole, dim: int) -> Any:
        rounds = self.algorithm.iterations
        direction = new(rounds, parents, dim)
        return SimpleNamespace(
            direction=direction,
            pose=direction and direction[rounds - 1],
            query=new(rounds, parents, dim),
            length=new(rounds, parents),
            activation=new(parents),
        )

    def work(self, new: Arena, parents: Whole, dim: int) -> Any:
        of_total = new(self.algorithm.iterations, parents, dim)
        return SimpleNamespace(
            of_total=of_total,
            of_pose=new(parents, dim),
            of_query=new(parents, dim),
            of_activation=new(parents),
        )

    def _couple(
        self, bundle: Bundle, kept: Any, t: Index, couplings: Array, agreement: Array
    ) -> None:
        with when(t, 1):
            blocks.clear(agreement, bundle.rows * bundle.sizes.bundle)
        with when(0, t):
            bundle.measure(agreement, operator.mul, kept.query[t])
        for row, j in bundle.cells():
            couplings[row, j] = agreement[row, j] * bundle.activation[j]
        bundle.softmax(couplings)

    def forward(self, tile: Tile, kept: Any) -> None:
        dim, last = tile.sizes.dim, self.algorithm.iterations - 1
        blocks.clear(kept.query, tile.parents * dim)
        for t in loop(last + 1):
            total = kept.direction[t]
            blocks.clear(total, tile.parents * dim)
            for bundle in tile.bundles():
                share = bundle.table()
                self._couple(bundle, kept, t, share, share)
                bundle.return_couplings(share, last - t)
                for row, j in bundle.cells():
                    share[row, j] *= bundle.activation[j]
                bundle.gather(_add_scaled, [share], [total])
            for p in loop(tile.parents):
                squared = blocks.dot(dim, total[p], total[p])
                inverse = inverse_root(squared)
                kept.length[t, p] = length = squared * inverse
                for d in loop(dim):
                    total[p, d] *= inverse
                with when(t, last):
                    gain = self.gain(tile, t + 1, length)
                    for d in loop(dim):
                        old = kept.query[t, p, d] if self.remembers else 0
                        kept.query[t + 1, p, d] = gain * total[p, d] + old
        self.activate(tile, kept.length[last], kept.activation)

    def _round_gradient(
        self, bundle: Bundle, kept: Any, work: Any, t: Index, *tables: Array
    ) -> Iterator[tuple[Index, Lanes]]:
        """Fills the tables with the factors of `of_total` and `query` in `of_votes`.

        It yields each child with terms of its activation's gradient.
        """
        couplings, of_logits = tables
        agreement, reach = bundle.table(), bundle.table()
        self._couple(bundle, kept, t, couplings, agreement)
        bundle.measure(reach, operator.mul, work.of_total[t])
        for row, j in bundle.cells():
            of_logits[row, j] = reach[row, j] * bundle.activation[j]
        bundle.add_upstream(of_logits, self.algorithm.iterations - 1 - t)
        bundle.softmax_gradient(couplings, of_logits)
        for row, j in bundle.cells():
            coupling, of_logit = couplings[row, j], of_logits[row, j]
            yield j, coupling * reach[row, j] + of_logit * agreement[row, j]
            couplings[row, j] = coupling * bundle.activation[j]
            of_logits[row, j] = of_logit * bundle.activation[j]

    def backward(self, tile: Tile, kept: Any, work: Any, of_settings: Array) -> None:
        dim, last = tile.sizes.dim, self.algorithm.iterations - 1

        def to_total(
            t: Whole, p: Index, upstream: Array, gain: Any, of_length: Any
        ) -> None:
            direction, length = kept.direction[t, p], kept.length[t, p]
            scale = gain * inverse_root(length * length)
            along = of_length - scale * blocks.dot(dim, upstream, direction)
            for d in loop(dim):
                work.of_total[t, p, d] = scale * upstream[d] + along * direction[d]

        self.activate_gradient(tile, kept.length[last], work.of_activation)
        for p in loop(tile.parents):
            to_total(last, p, work.of_pose[p], 1, work.of_activation[p])
        for done in loop(last):
            t = last - done
            with when(done, 1 if self.remembers else last):
                blocks.clear(work.of_query, tile.parents * dim)
            for bundle in tile.bundles():
                tables = bundle.table(), bundle.table()
                list(self._round_gradient(bundle, kept, work, t, *tables))
                bundle.gather(_add_scaled, tables[1:], [work.of_query])
            for p in loop(tile.parents):
                length = kept.length[t - 1, p]
                of_gain = blocks.dot(dim, work.of_query[p], kept.direction[t - 1, p])
                of_length = self.gain_gradient(tile, t, length, of_gain, of_settings)
                to_total(
                    t - 1, p, work.of_query[p], self.gain(tile, t, length), of_length
                )

    def pull(self, bundle: Bundle, kept: Any, work: Any, of_activation: Array) -> None:
        rounds = self.algorithm.iterations
        shares, pulls = bundle.table(rounds), bundle.table(rounds)
        for t in loop(rounds):
            for j, term in self._round_gradient(
                bundle, kept, work, t, shares[t], pulls[t]
            ):
                of_activation[j] += term
        for row, parent, j, _, sums in bundle.gradients():
            for factors, vectors, first in (
                (shares, work.of_total, 0),
                (pulls, kept.query, 1),
            ):
                for t in loop(rounds, start=first):
                    factor, vector = factors[t, row, j], vectors[t, parent]
                    for d in sums:
                        sums[d] += factor * vector[d]
