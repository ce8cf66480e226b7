"""The kernels of the routings that pool their votes by agreement with a query."""

from types import SimpleNamespace
from typing import Any, ClassVar

from keras_caps.ops.fused import blocks
from keras_caps.ops.fused.kernels import Kernels
from keras_caps.ops.fused.pools import Terms, pool_of
from keras_caps.ops.fused.sweep import Bundle, Counts, Tile
from keras_caps.ops.lanes import Arena, Array, Index, loop, when


def weigh(bundle: Bundle, table: Array) -> None:
    for row, j in bundle.cells():
        table[row, j] *= bundle.activation[j]


class Pooling(Kernels):
    """Each round sums `softmax(<vote, query>) * vote`, the votes being weighted.

    The first query is zero, and the next is the parents' `answer` to that sum. If the
    routing `remembers`, the answer adds to the last query. If it `detaches` its
    couplings, no gradient goes through them.
    """

    remembers: ClassVar[bool]
    detaches: ClassVar[bool] = False

    @property
    def _first_differentiated(self) -> int:
        return self.algorithm.iterations - 1 if self.detaches else 0

    def offset(self, bundle: Bundle, couplings: Array) -> None:
        """May add to the couplings of each round after the first."""

    def offset_gradient(
        self, bundle: Bundle, grad_couplings: Array, grad_settings: Array
    ) -> None:
        """Adds to the gradient of the settings that `offset` read."""

    def answer(self, tile: Tile, kept: Any, t: Index) -> None:
        """From the sums in `kept.direction[t]`, makes any next query."""
        raise NotImplementedError

    def answer_gradient(
        self, tile: Tile, kept: Any, work: Any, t: Index, grad_settings: Array
    ) -> None:
        """From the next round's `work.grad_query` to `work.grad_total[t]`."""
        raise NotImplementedError

    def conclude(self, tile: Tile, kept: Any) -> None:
        """Makes the results, once the last round is answered."""
        raise NotImplementedError

    def conclude_gradient(
        self, tile: Tile, kept: Any, work: Any, grad_settings: Array
    ) -> None:
        """From the results' gradients to the last of `work.grad_total`."""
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
            grad_total=new(rounds, parents, counts.dim),
            grad_pooled=new(rounds, parents, counts.width),
            grad_wanted=new(rounds, parents, counts.width),
            grad_pose=new(parents, counts.dim),
            grad_query=new(parents, counts.dim),
            grad_activation=new(parents),
            grad_logits=new(rounds - 1, counts.pairs),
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
                    weigh(bundle, table)
                    bundle.softmax(table)
                    bundle.save(table, kept.couplings[t - 1])
                bundle.return_couplings(table, last - t)
                with when(0, t):
                    self.offset(bundle, table)
                weigh(bundle, table)
                votes.pool(bundle, table, kept.pooled[t])
            total = kept.direction[t]
            blocks.clear(total, tile.parents * dim)
            votes.unfold(kept.pooled[t], total)
            self.answer(tile, kept, t)
        self.conclude(tile, kept)

    def backward(self, tile: Tile, kept: Any, work: Any, grad_settings: Array) -> None:
        dim, last, votes = tile.sizes.dim, self.algorithm.iterations - 1, pool_of(tile)
        self.conclude_gradient(tile, kept, work, grad_settings)
        first = self._first_differentiated
        for done in loop(last - first):
            t = last - done
            votes.fold(work.grad_total[t], work.grad_pooled[t])
            blocks.clear(work.grad_wanted[t], tile.parents * tile.sizes.width)
            for bundle in tile.bundles():
                couplings, table = bundle.table(), bundle.table()
                bundle.load(kept.couplings[t - 1], couplings)
                votes.agree(bundle, work.grad_pooled[t], table)
                weigh(bundle, table)
                self.offset_gradient(bundle, table, grad_settings)
                bundle.add_upstream(table, done)
                bundle.softmax_gradient(couplings, table)
                bundle.save(table, work.grad_logits[t - 1])
                weigh(bundle, table)
                votes.pool(bundle, table, work.grad_wanted[t])
            with when(done, 1 if self.remembers else last):
                blocks.clear(work.grad_query, tile.parents * dim)
            votes.unfold(work.grad_wanted[t], work.grad_query)
            self.answer_gradient(tile, kept, work, t - 1, grad_settings)
        votes.fold(work.grad_total[first], work.grad_pooled[first])

    def pull(
        self, bundle: Bundle, kept: Any, work: Any, grad_activation: Array
    ) -> None:
        rounds, votes = self.algorithm.iterations, pool_of(bundle.tile)
        couplings, grad_logits = bundle.table(rounds), bundle.table(rounds - 1)
        bundle.spread_evenly(couplings[0])
        first = self._first_differentiated
        count = rounds - first
        for t in loop(rounds - 1, start=max(first - 1, 0)):
            bundle.load(kept.couplings[t], couplings[t + 1])
            self.offset(bundle, couplings[t + 1])
            if not self.detaches:
                bundle.load(work.grad_logits[t], grad_logits[t])
        parts = [
            Terms(couplings.at(first), work.grad_pooled.at(first), count),
            Terms(grad_logits, kept.wanted.at(1), count - 1),
        ]
        votes.pull(bundle, parts, grad_activation)
        votes.pull_weights(
            bundle, kept.pooled.at(first), work.grad_total.at(first), count
        )
        votes.pull_weights(bundle, work.grad_wanted.at(1), kept.query.at(1), count - 1)
