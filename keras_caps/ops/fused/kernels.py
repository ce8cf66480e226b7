"""What an algorithm's kernels supply, and the three stages that are compiled of it."""

import dataclasses
from typing import Any, ClassVar

from keras_caps.ops.fused import blocks
from keras_caps.ops.fused.sweep import Bundle, Counts, Sizes, Tile
from keras_caps.ops.lanes import Arena, Array, Index, loop, scratch


@dataclasses.dataclass(frozen=True)
class Kernels:
    """The fused path of `algorithm`. Its settings are `tile.given.setting0` and so on.

    Attributes:
        lone_parents: No parent depends on another, so they can fill the lanes too.
        settings_by_child: The settings have rows as the transform's weights do, and
            `pull` adds to their gradients, `given.grad_setting0` and so on.
        bundle_lanes: About how many lanes of votes a bundle should have.
        fewest_in_bundle: Its children all the same.
    """

    algorithm: Any
    lone_parents: ClassVar[bool] = False
    settings_by_child: ClassVar[bool] = False
    bundle_lanes: ClassVar[int] = 1280
    fewest_in_bundle: ClassVar[int] = 4

    @property
    def sweeps(self) -> int:
        """How often the forward and backward passes together go over the votes."""
        return 2 * self.algorithm.iterations

    def parent_effort(self, dim: int) -> int:
        """About how many instructions a parent takes, beside its votes."""
        return 20 * dim * self.sweeps

    def kept(self, new: Arena, counts: Counts) -> Any:
        """Lays out what `forward` leaves, with `pose` and `activation` among it."""
        raise NotImplementedError

    def work(self, new: Arena, counts: Counts) -> Any:
        """Lays out `grad_pose` and `grad_activation`, and what `backward` leaves."""
        raise NotImplementedError

    def forward(self, tile: Tile, kept: Any) -> None:
        raise NotImplementedError

    def backward(self, tile: Tile, kept: Any, work: Any, grad_settings: Array) -> None:
        """Goes back as far as the parents, and adds to the flat `grad_settings`."""
        raise NotImplementedError

    def pull(
        self, bundle: Bundle, kept: Any, work: Any, grad_activation: Array
    ) -> None:
        """Makes `bundle.gradients`, and adds to those of its activations and poses."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class _Stage:
    kernels: Kernels
    sizes: Sizes

    def _kept(self, tile: Tile) -> Any:
        return self.kernels.kept(tile.new_kept, tile.counts)

    def _work(self, tile: Tile) -> Any:
        new = tile.arena(tile.given.work, tile.given.work_size)
        return self.kernels.work(new, tile.counts)


class Forward(_Stage):
    """A task is a tile."""

    def __call__(self, task: Index, given: Any) -> None:
        tile = Tile(self.sizes, given, task)
        kept = self._kept(tile)
        tile.hold_votes()
        self.kernels.forward(tile, kept)
        for source, array, size in [
            (kept.pose, given.parent_pose, tile.parents * self.sizes.dim),
            (kept.activation, given.parent_activation, tile.parents),
        ]:
            blocks.from_lanes(source, tile.count, size, tile.rows(array, size))


class Backward(_Stage):
    """A task is a tile."""

    def __call__(self, task: Index, given: Any) -> None:
        tile = Tile(self.sizes, given, task)
        work = self._work(tile)
        for out, array, size in [
            (work.grad_pose, given.grad_pose, tile.parents * self.sizes.dim),
            (work.grad_activation, given.grad_activation, tile.parents),
        ]:
            tile.read_upstream(tile.rows(array, size), size, out)
        grad_settings = given.grad_settings.shaped(given.setting_size, kind="lanes")[
            task
        ]
        self.kernels.backward(tile, self._kept(tile), work, grad_settings)


class Pull(_Stage):
    """A task is a row of: its bundles, its tiles, and its copy of the weights' sums."""

    def __call__(self, task: Index, given: Any) -> None:
        own, grad_activation = given.tasks.shaped(5)[task], scratch(self.sizes.bundle)
        # Tiles inside, so that a child's weights and their sums stay in the cache.
        for number in loop(own[1], start=own[0]):
            for tile_number in loop(own[3], start=own[2]):
                tile = Tile(self.sizes, given, tile_number)
                bundle, kept = tile.bundle(number, own[4]), self._kept(tile)
                blocks.clear(grad_activation, bundle.count)
                if transform := self.sizes.transform:
                    blocks.clear(bundle.grad_pose, bundle.count * transform.child_dim)
                self.kernels.pull(bundle, kept, self._work(tile), grad_activation)
                bundle.pull_back(grad_activation)
