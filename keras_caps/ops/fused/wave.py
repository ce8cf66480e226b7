"""The parallel loops that an algorithm's kernel is made of."""

from collections.abc import Callable, Iterator

from keras_caps.backend.native.compiler import WIDTH
from keras_caps.backend.native.ir import (
    Index,
    Whole,
    divide_up,
    least,
    loop,
    most,
    when,
)
from keras_caps.ops.fused import blocks
from keras_caps.ops.fused.bundle import Bundle
from keras_caps.ops.fused.call import Call
from keras_caps.ops.fused.lanes import Array, chosen, scratch
from keras_caps.ops.fused.rows import WindowRows
from keras_caps.ops.fused.tile import Tile


class Wave:
    """Some tiles. Each of its loops runs in parallel, and ends before the next starts.

    The body of a loop can read the indices around it, but no `Lanes` from outside.
    """

    def __init__(self, call: Call, number: Index) -> None:
        self.call, self.sizes, self.number = call, call.sizes, number
        layout = call.layout
        self._rows = least(
            layout.rows - number * layout.rows_in_wave, layout.rows_in_wave
        )
        self.tile_count = divide_up(self._rows, WIDTH)

    def tile(self, place: Whole) -> Tile:
        return Tile(self.call, self.number, place)

    def tiles(self) -> Iterator[Tile]:
        for place in self.call.team.tasks(self.tile_count):
            yield self.tile(place)

    def parents(self) -> Iterator[tuple[Tile, Index]]:
        """Each parent of each tile, for work that is too much for one task a tile."""
        for task in self.call.team.tasks(self.tile_count * self.sizes.parents):
            yield self.tile(task // self.sizes.parents), task % self.sizes.parents

    def runs_of_steps(
        self, block: Whole, count: Whole
    ) -> Iterator[tuple[Index, Whole]]:
        """The first step and the size of each bundle in one of `count` blocks."""
        steps, grain = self.call.layout.steps, self.sizes.grain
        grains = divide_up(steps, grain)
        start, end = (grain * (grains * b // count) for b in (block, block + 1))
        # The bundles of a block have about the same size.
        bundles = most(divide_up(end - start, self.sizes.bundle), 1)
        size = grain * divide_up(end - start, bundles * grain)
        for first in loop(end, start=start, step=size):
            yield first, least(least(end, steps) - first, size)

    def bundles(self, with_sums: bool = False) -> Iterator[Bundle]:
        """Every bundle of every tile, with its votes."""
        call = self.call
        for task in call.team.tasks(self.tile_count * call.blocks):
            tile, block = self.tile(task // call.blocks), task % call.blocks
            if with_sums:
                blocks.clear(call.sums[tile.place, block], call.layout.sums_size)
            for first, count in self.runs_of_steps(block, call.blocks):
                bundle = Bundle(tile, first, count)
                bundle.sums = tile.block_sums(block) if with_sums else None
                if not self.sizes.holds:
                    bundle.make_votes()
                yield bundle

    def sweep(self) -> Iterator[Bundle]:
        """As `bundles`, with `bundle.sums` to add to. `Tile.add_up` totals them."""
        return self.bundles(with_sums=True)

    def hold_votes(self) -> None:
        call = self.call
        count, sets, _ = call.layout.weight_blocks(call.weight_rows)
        for task in call.team.tasks(sets * count):
            # The tiles are the inner loop, so that the weights are fetched only once.
            for first, size in self.runs_of_steps(task % count, count):
                for place in loop(self.tile_count, start=task // count, step=sets):
                    Bundle(self.tile(place), first, size).make_votes()

    def _exchange(self, numbers: Array, softmax: bool) -> None:
        assert isinstance(self.call.rows, WindowRows)
        self.call.rows.exchange(self.call.team, numbers, self._rows, softmax)

    def count_windows(self) -> None:
        """Fills `Call.evenly`, which is the softmax of zeros across the windows."""
        for row in self.call.team.each(self._rows):
            blocks.clear_floats(self.call.evenly[row], self.call.layout.children)
        self._exchange(self.call.evenly, softmax=True)

    def coupled_sweep(
        self, t: Index, logits: Callable[[Bundle], Array]
    ) -> Iterator[tuple[Bundle, Array]]:
        """A sweep with the couplings of iteration `t`, which must not be changed.

        They are uniform at first, and then the softmax of `logits(bundle)`, which goes
        to `saved.couplings[t - 1]`. Those of the last iteration may be a result.
        """
        call = self.call

        def softmax(bundle: Bundle, log_totals: Array | None = None) -> None:
            out = bundle.pairs(bundle.saved.couplings[t - 1])
            bundle.softmax(logits(bundle), out, log_totals)

        if self.sizes.shares_children:
            with when(0, t):
                for bundle in self.bundles():
                    softmax(bundle, log_totals := scratch(self.sizes.bundle))
                    bundle.write_shared(log_totals)
                self._exchange(call.shared, softmax=True)
        for bundle in self.sweep():
            stored = bundle.pairs(bundle.saved.couplings[t - 1])
            evenly = bundle.pairs(scratch(self.sizes.bundle, self.sizes.parents), 0)
            with when(t, 1):
                bundle.spread_evenly(evenly)
            with when(0, t):
                if self.sizes.shares_children:
                    bundle.scale(stored, bundle.read_shared(call.shared), stored)
                else:
                    softmax(bundle)
            couplings = chosen(0, t, stored, evenly)
            with when(call.kernels.sweeps - 2, t):
                bundle.return_couplings(couplings)
            yield bundle, couplings

    def coupled_sweep_back(
        self, t: Index, grad_couplings: Callable[[Bundle, Array], Array]
    ) -> Iterator[tuple[Bundle, Array]]:
        """A sweep with the gradient of iteration `t`'s logits, for `t` from 1 on.

        It follows from `grad_couplings(bundle, couplings)`, and goes to
        `grad.logits[t - 1]`.
        """
        call = self.call

        def stores(bundle: Bundle) -> tuple[Array, Array]:
            couplings, out = bundle.saved.couplings, bundle.grad.logits
            return bundle.pairs(couplings[t - 1]), bundle.pairs(out[t - 1])

        def gradient(bundle: Bundle, couplings: Array) -> tuple[Array, Array]:
            table = grad_couplings(bundle, couplings)
            with when(call.kernels.sweeps - 2, t):
                bundle.add_upstream(table)
            return table, bundle.coupled_means(couplings, table)

        if self.sizes.shares_children:
            for bundle in self.bundles():
                couplings, out = stores(bundle)
                table, means = gradient(bundle, couplings)
                bundle.copy(table, out)
                bundle.write_shared(means)
            self._exchange(call.shared, softmax=False)
        for bundle in self.sweep():
            couplings, out = stores(bundle)
            if self.sizes.shares_children:
                table, means = out, bundle.read_shared(call.shared, is_gradient=True)
            else:
                table, means = gradient(bundle, couplings)
            bundle.softmax_gradient(couplings, table, means, out)
            yield bundle, out
