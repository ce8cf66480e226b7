"""The kernels of the routings that pool their votes by agreement with a query."""

from types import SimpleNamespace
from typing import Any, ClassVar

from keras_caps.ops.fused import blocks
from keras_caps.ops.fused.functions import inverse_root
from keras_caps.ops.fused.kernels import Kernels
from keras_caps.ops.fused.pools import Terms, pool_of
from keras_caps.ops.fused.sweep import Bundle, Counts, Tile
from keras_caps.ops.lanes import Arena, Array, Index, Lanes, Whole, loop, when


def _weigh(bundle: Bundle, table: Array) -> None:
    for row, j in bundle.cells():
        table[row, j] *= bundle.activation[j]


class Pooling(Kernels):
    """Each round sums `softmax(<vote, query>) * vote`, the votes being weighted.

    The first query is zero. The next is `gain` times the sum's direction, added to the
    last query if the routing `remembers`. If it `detaches` its couplings, no gradient
    goes through them.
    """

    remembers: ClassVar[bool]
    detaches: ClassVar[bool] = False

    @property
    def _first_differentiated(self) -> int:
        return self.algorithm.iterations - 1 if self.detaches else 0

    def offset(self, bundle: Bundle, couplings: Array) -> None:
        """May add to the couplings of each round after the first."""

    def offset_gradient(
        self, bundle: Bundle, of_couplings: Array, of_settings: Array
    ) -> None:
        """Adds to the gradient of the settings that `offset` read."""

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

    def kept(self, new: Arena, counts: Counts) -> Any:
        """`wanted` is a query, and `pooled` a sum, as they are for the children."""
        rounds, parents = self.algorithm.iterations, counts.parents
        direction = new(rounds, parents, counts.dim)
        return SimpleNamespace(
            direction=direction,
            pose=direction and direction[rounds - 1],
            query=new(rounds, parents, counts.dim),
            wanted=new(rounds, parents, counts.width),
            pooled=new(rounds, parents, counts.width),
            length=new(rounds, parents),
            activation=new(parents),
            couplings=new(rounds - 1, counts.pairs),  # from the second round on
        )

    def work(self, new: Arena, counts: Counts) -> Any:
        rounds, parents = self.algorithm.iterations, counts.parents
        return SimpleNamespace(
            of_total=new(rounds, parents, counts.dim),
            of_pooled=new(rounds, parents, counts.width),
            of_wanted=new(rounds, parents, counts.width),
            of_pose=new(parents, counts.dim),
            of_query=new(parents, counts.dim),
            of_activation=new(parents),
            of_logits=new(rounds - 1, counts.pairs),
        )

    def forward(self, tile: Tile, kept: Any) -> None:
        dim, last, votes = tile.sizes.dim, self.algorithm.iterations - 1, pool_of(tile)
        blocks.clear(kept.query, tile.parents * dim)
        for t in loop(last + 1):
            with when(0, t):
                votes.fold(kept.query[t], kept.wanted[t])
            blocks.clear(kept.pooled[t], tile.parents * tile.sizes.width)
            for bundle in tile.bundles():
                table = bundle.table()
                with when(t, 1):
                    bundle.spread_evenly(table)
                with when(0, t):
                    votes.agree(bundle, kept.wanted[t], table)
                    _weigh(bundle, table)
                    bundle.softmax(table)
                    bundle.save(table, kept.couplings[t - 1])
                bundle.return_couplings(table, last - t)
                with when(0, t):
                    self.offset(bundle, table)
                _weigh(bundle, table)
                votes.pool(bundle, table, kept.pooled[t])
            total = kept.direction[t]
            blocks.clear(total, tile.parents * dim)
            votes.unfold(kept.pooled[t], total)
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

    def backward(self, tile: Tile, kept: Any, work: Any, of_settings: Array) -> None:
        dim, last, votes = tile.sizes.dim, self.algorithm.iterations - 1, pool_of(tile)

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
        first = self._first_differentiated
        for done in loop(last - first):
            t = last - done
            votes.fold(work.of_total[t], work.of_pooled[t])
            blocks.clear(work.of_wanted[t], tile.parents * tile.sizes.width)
            for bundle in tile.bundles():
                couplings, table = bundle.table(), bundle.table()
                bundle.load(kept.couplings[t - 1], couplings)
                votes.agree(bundle, work.of_pooled[t], table)
                _weigh(bundle, table)
                self.offset_gradient(bundle, table, of_settings)
                bundle.add_upstream(table, done)
                bundle.softmax_gradient(couplings, table)
                bundle.save(table, work.of_logits[t - 1])
                _weigh(bundle, table)
                votes.pool(bundle, table, work.of_wanted[t])
            with when(done, 1 if self.remembers else last):
                blocks.clear(work.of_query, tile.parents * dim)
            votes.unfold(work.of_wanted[t], work.of_query)
            for p in loop(tile.parents):
                length = kept.length[t - 1, p]
                of_gain = blocks.dot(dim, work.of_query[p], kept.direction[t - 1, p])
                of_length = self.gain_gradient(tile, t, length, of_gain, of_settings)
                to_total(
                    t - 1, p, work.of_query[p], self.gain(tile, t, length), of_length
                )
        votes.fold(work.of_total[first], work.of_pooled[first])

    def pull(self, bundle: Bundle, kept: Any, work: Any, of_activation: Array) -> None:
        rounds, votes = self.algorithm.iterations, pool_of(bundle.tile)
        couplings, of_logits = bundle.table(rounds), bundle.table(rounds - 1)
        bundle.spread_evenly(couplings[0])
        first = self._first_differentiated
        count = rounds - first
        for t in loop(rounds - 1, start=max(first - 1, 0)):
            bundle.load(kept.couplings[t], couplings[t + 1])
            self.offset(bundle, couplings[t + 1])
            if not self.detaches:
                bundle.load(work.of_logits[t], of_logits[t])
        parts = [
            Terms(couplings.at(first), work.of_pooled.at(first), count),
            Terms(of_logits, kept.wanted.at(1), count - 1),
        ]
        votes.pull(bundle, parts, of_activation)
        votes.pull_weights(
            bundle, kept.pooled.at(first), work.of_total.at(first), count
        )
        votes.pull_weights(bundle, work.of_wanted.at(1), kept.query.at(1), count - 1)
