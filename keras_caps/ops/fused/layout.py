"""What is compiled into a kernel, and how its work is cut up when it runs.

The cuts depend on the shapes alone. Threads only share the pieces out, so their number
changes no bit of a result.
"""

import dataclasses
from typing import TYPE_CHECKING, Any

from keras_caps.backend.native.compiler import WIDTH
from keras_caps.backend.native.ir import Whole, divide_up, least, most
from keras_caps.ops.fused.lanes import VECTOR_BYTES, Arena
from keras_caps.ops.fused.transforms import Linear

if TYPE_CHECKING:
    from keras_caps.ops.fused.kernels import Kernels

# The arrays of a wave should stay in the last cache.
_WAVE_VECTORS = 12 * 2**20 // VECTOR_BYTES
_MOST_TILES_IN_WAVE = 64
# A sweep is cut into 16 tasks if its blocks then have 8 steps, which pay for adding up
# their sums, and into more only if they have more steps.
_TASKS_AND_STEPS = (16, 8), (64, 64)
_MOST_BLOCKS = 64
# Tasks that add to the same weights' gradient each need a copy of it.
_MOST_COPIES = 16


@dataclasses.dataclass(frozen=True)
class Sizes:
    """What is compiled in. The batch, the children and the grid are not.

    Attributes:
        bundle: The most steps in a bundle.
        transform: None if the votes are given.
        by_child: For each array with a row for each child, the floats in a row. These
            are the transform's weights, and then the algorithm's own.
        settings: The floats of each of the algorithm's other tensors.
        coordinates: The entries of a vote that its child's position is added to.
        holds: A pass makes the votes once, and holds them for its sweeps.
        folds: The votes are never made: see `pools.FoldedPool`.
        couplings: The couplings are a result.
        shares_children: A child's couplings sum to one over all of its windows.
    """

    parents: int
    dim: int
    bundle: int
    transform: Linear | None
    by_child: tuple[int, ...]
    settings: tuple[int, ...]
    coordinates: tuple[int, ...]
    holds: bool
    folds: bool
    couplings: bool
    shares_children: bool

    @property
    def child_dim(self) -> int:
        return self.transform.child_dim if self.transform else 0

    @property
    def width(self) -> int:
        """The size of what a sweep pools: a vote, or a pose if the votes are folded."""
        return self.child_dim if self.folds else self.dim

    @property
    def padded_width(self) -> int:
        """The room for one pooled vector."""
        # A stride of a large power of two would put all parents in one cache set.
        return self.width + 2 * (self.folds and self.width % 16 == 0)

    @property
    def grain(self) -> int:
        """Bundles start at multiples of this, the height of a folded product."""
        return 4 if self.folds else 1

    @property
    def step_size(self) -> int:
        """The vectors of one step: its votes, or its pose if they are folded."""
        return self.child_dim if self.folds else self.parents * self.dim

    def held(self, new: Arena, steps: Whole) -> tuple[Any, Any]:
        """Lays out the activations of so many steps, and their votes or poses."""
        # A folded product has a fixed size, and so reads past a short bundle.
        return new(steps), new(steps + self.grain - 1, self.step_size)


def _power_of_two(at_most: Whole, limit: int) -> Whole:
    """The largest one within both bounds, and at least 1."""
    halves = [2**k for k in range(limit.bit_length() - 1)]
    return 1 + sum(half * least(at_most // (2 * half), 1) for half in halves)


def _size(lay_out: Any, *arguments: Any) -> Whole:
    lay_out(new := Arena(), *arguments)
    return new.size


class Layout:
    """The sizes of one call. Those named `*_size` count vectors, for one tile.

    Args:
        rows: Of the whole batch.
        children: Of one row.
        together: So many rows in a run must be in the same wave.
    """

    def __init__(
        self,
        kernels: "Kernels",
        sizes: Sizes,
        rows: Whole,
        children: Whole,
        together: Whole,
    ) -> None:
        self.kernels, self.sizes = kernels, sizes
        self.rows, self.children = rows, children
        self.slices = _power_of_two(WIDTH // most(rows, 1), WIDTH)
        self.rows_in_tile = WIDTH // self.slices
        self.steps = divide_up(children, self.slices)

        self.held_size = _size(sizes.held, self.steps) if sizes.holds else 0
        self.saved_size = _size(kernels.saved_for_backward, sizes, self.steps)
        self.grads_size = _size(kernels.backward_scratch, sizes, self.steps)
        self.sums_size = _size(kernels.block_sums, sizes)
        tile_size = self.held_size + self.saved_size + self.grads_size
        tiles = least(_WAVE_VECTORS // tile_size, _MOST_TILES_IN_WAVE)
        runs = most(most(tiles, 1) * WIDTH // most(together, 1), 1)
        self.rows_in_wave = most(least(runs * together, rows), 1)
        self.tiles_in_wave = divide_up(self.rows_in_wave, WIDTH)
        # Even an empty batch has a wave, which clears the weights' gradients.
        self.waves = most(divide_up(rows, self.rows_in_wave), 1)
        self.tiles = self.waves * self.tiles_in_wave
        # 1 if the votes of all tiles are few enough to be saved for the backward pass.
        self.saves_votes = least(_WAVE_VECTORS // (self.tiles * tile_size), 1)

    @property
    def saved_vectors(self) -> Whole:
        """The first one says whether the others were filled."""
        return 1 + self.tiles * (self.saved_size + self.saves_votes * self.held_size)

    @property
    def effort(self) -> Whole:
        """About how many vector instructions the forward pass takes."""
        sizes, sweeps = self.sizes, self.kernels.sweeps
        making = sizes.transform.cost if sizes.transform and not sizes.folds else 0
        step = sizes.parents * (sizes.width * (making + 4 * sweeps) + 20 * sweeps)
        parents = sizes.parents * self.kernels.parent_effort(sizes.dim)
        return self.tiles * (self.steps * step + parents)

    def sweep_blocks(self) -> Whole:
        """How many blocks a sweep cuts each tile into."""
        counts = (
            least(divide_up(tasks, self.tiles_in_wave), self.steps // steps)
            for tasks, steps in _TASKS_AND_STEPS
        )
        return _power_of_two(most(*counts), _MOST_BLOCKS)

    def weight_blocks(self, weight_rows: Whole) -> tuple[Whole, Whole, Whole]:
        """How a wave is cut where a task should keep a block's weights in its cache.

        Returns:
            The blocks; the sets of tiles, of which a task takes one; and the copies of
            the weights' gradient that the tasks add to.
        """
        if self.sizes.folds or not self.sizes.transform:
            return self.sweep_blocks(), self.tiles_in_wave, 1
        sharers = most(self.children // most(weight_rows, 1), 1)
        is_shared = least(sharers - 1, 1)
        allowed = is_shared * least(sharers, _MOST_COPIES)
        allowed += (1 - is_shared) * _MOST_BLOCKS
        bundles = divide_up(self.steps, self.sizes.bundle)
        blocks = _power_of_two(least(bundles, allowed), _MOST_BLOCKS)
        sets = least(self.tiles_in_wave, divide_up(_MOST_COPIES, blocks))
        return blocks, sets, sets * (1 + is_shared * (blocks - 1))
