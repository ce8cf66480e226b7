"""The kernels of the routings that pool their votes by agreement with a query."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, ClassVar

from keras_caps.backend.native.ir import Index, Whole, loop, when
from keras_caps.ops.fused import blocks
from keras_caps.ops.fused.bundle import Bundle
from keras_caps.ops.fused.kernels import Kernels
from keras_caps.ops.fused.lanes import Arena, Array
from keras_caps.ops.fused.layout import Sizes
from keras_caps.ops.fused.pools import Terms, pool_for
from keras_caps.ops.fused.tile import Tile
from keras_caps.ops.fused.wave import Wave


class Pooling(Kernels):
    """Each iteration sums `softmax(<vote, query>) * vote`, the votes being weighted.

    The first query is zero, and `next_query` makes each later one from the sum.

    Attributes:
        accumulates: Each query adds to the last one, so the logits add up.
    """

    accumulates: ClassVar[bool] = False

    @property
    def first_differentiated(self) -> int:
        """The first iteration whose sum has a gradient."""
        return 0

    def offset(self, bundle: Bundle, couplings: Array) -> None:
        """May add to the couplings of each iteration after the first."""

    def offset_gradient(self, bundle: Bundle) -> None:
        """Adds to the gradient of the settings that `offset` read."""

    def next_query(self, tile: Tile, t: Index) -> None:
        """Takes the sums in `saved.direction[t]`, and makes any next query."""
        raise NotImplementedError

    def next_query_gradient(self, tile: Tile, t: Index) -> None:
        """Goes from `grad.query`, which is the next iteration's, to `grad.total[t]`."""
        raise NotImplementedError

    def conclude(self, tile: Tile) -> None:
        """Makes the results, after the last `next_query`."""
        raise NotImplementedError

    def conclude_gradient(self, tile: Tile) -> None:
        """Goes from the results' gradients to the last of `grad.total`."""
        raise NotImplementedError

    def saved_for_backward(self, new: Arena, sizes: Sizes, steps: Whole) -> Any:
        """`folded_query` and `pooled` are the query and the sum as pooled vectors."""
        count, parents = self.sweeps, sizes.parents
        direction = new(count, parents, sizes.dim)
        return SimpleNamespace(
            direction=direction,
            pose=direction and direction[count - 1],
            query=new(count, parents, sizes.dim),
            folded_query=new(count, parents, sizes.padded_width),
            pooled=new(count, parents, sizes.padded_width),
            length=new(count, parents),
            activation=new(parents),
            couplings=new(count - 1, steps, parents),  # from the second iteration on
        )

    def backward_scratch(self, new: Arena, sizes: Sizes, steps: Whole) -> Any:
        count, parents = self.sweeps, sizes.parents
        return SimpleNamespace(
            total=new(count, parents, sizes.dim),
            pooled=new(count, parents, sizes.padded_width),
            folded_query=new(count, parents, sizes.padded_width),
            pose=new(parents, sizes.dim),
            query=new(parents, sizes.dim),
            activation=new(parents),
            logits=new(count - 1, steps, parents),
        )

    def block_sums(self, new: Arena, sizes: Sizes) -> Any:
        return new(sizes.parents, sizes.padded_width)

    def forward(self, wave: Wave) -> None:
        sizes, votes = wave.sizes, pool_for(wave.sizes)
        for t in loop(self.sweeps):

            def logits(bundle: Bundle) -> Array:
                return bundle.weighted(
                    votes.agree(bundle, bundle.saved.folded_query[t])
                )

            for bundle, couplings in wave.coupled_sweep(t, logits):
                bundle.copy(couplings, shares := bundle.table())
                with when(0, t):
                    self.offset(bundle, shares)
                bundle.scale(shares, bundle.activation, shares)
                votes.pool(bundle, shares, bundle.sums)
            for tile in wave.tiles():
                saved = tile.saved
                tile.add_up(
                    lambda sums: sums,
                    sizes.parents * sizes.padded_width,
                    saved.pooled[t],
                )
                blocks.clear(saved.direction[t], sizes.parents * sizes.dim)
                votes.unfold(tile, saved.pooled[t], saved.direction[t])
                with when(t, 1):
                    blocks.clear(saved.query, sizes.parents * sizes.dim)
                self.next_query(tile, t)
                with when(t, self.sweeps - 1):
                    votes.fold(tile, saved.query[t + 1], saved.folded_query[t + 1])
                with when(self.sweeps - 2, t):
                    self.conclude(tile)

    def backward(self, wave: Wave) -> None:
        sizes, votes, last = wave.sizes, pool_for(wave.sizes), self.sweeps - 1
        for tile in wave.tiles():
            self.conclude_gradient(tile)
            votes.fold(tile, tile.grad.total[last], tile.grad.pooled[last])
        for done in loop(last - self.first_differentiated):
            t = last - done

            def grad_couplings(bundle: Bundle, _: Array) -> Array:
                return bundle.weighted(votes.agree(bundle, bundle.grad.pooled[t]))

            for bundle, grad_logits in wave.coupled_sweep_back(t, grad_couplings):
                votes.pool(bundle, bundle.weighted(grad_logits), bundle.sums)
            for tile in wave.tiles():
                grad, size = tile.grad, sizes.parents * sizes.padded_width
                tile.add_up(lambda sums: sums, size, grad.folded_query[t])
                with when(done, 1 if self.accumulates else last):
                    blocks.clear(grad.query, sizes.parents * sizes.dim)
                votes.unfold(tile, grad.folded_query[t], grad.query)
                self.next_query_gradient(tile, t - 1)
                votes.fold(tile, grad.total[t - 1], grad.pooled[t - 1])
        votes.weight_gradient(wave, self._folded_pairs)

    def _folded_pairs(self, tile: Tile) -> Iterator[tuple[Array, Array]]:
        for t in loop(self.sweeps, start=self.first_differentiated):
            yield tile.saved.pooled[t], tile.grad.total[t]
        for t in loop(self.sweeps, start=self.first_differentiated + 1):
            yield tile.grad.folded_query[t], tile.saved.query[t]

    def vote_gradients(self, bundle: Bundle, grad_activation: Array) -> None:
        saved, grad, first = bundle.saved, bundle.grad, self.first_differentiated
        couplings, grad_logits = bundle.table(self.sweeps), bundle.table(self.sweeps)
        bundle.spread_evenly(couplings[0])
        for t in loop(self.sweeps, start=max(first, 1)):
            bundle.copy(bundle.pairs(saved.couplings[t - 1]), couplings[t])
            self.offset(bundle, couplings[t])
        for t in loop(self.sweeps, start=first + 1):
            bundle.copy(bundle.pairs(grad.logits[t - 1]), grad_logits[t])
        self.offset_gradient(bundle)
        count = self.sweeps - first
        parts = [
            Terms(couplings.at(first), grad.pooled.at(first), count),
            Terms(
                grad_logits.at(first + 1), saved.folded_query.at(first + 1), count - 1
            ),
        ]
        pool_for(bundle.sizes).vote_gradients(bundle, parts, grad_activation)
