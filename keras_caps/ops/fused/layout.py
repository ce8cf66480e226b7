"""What follows from the shapes of a kernel's inputs: its sizes, tables and tasks."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_caps.ops import transforms
from keras_caps.ops.algorithm import Wiring
from keras_caps.ops.fused import transforms as fused
from keras_caps.ops.fused.compiler import WIDTH
from keras_caps.ops.fused.kernels import Kernels
from keras_caps.ops.fused.links import Links, links_of, most_links
from keras_caps.ops.fused.single import Single
from keras_caps.ops.fused.sweep import Sizes
from keras_caps.ops.geometry import Grid, Window
from keras_caps.ops.lanes import Arena

Shapes = Sequence[tuple[int, ...]]
# Votes are kept once making them again costs this many multiplications an entry.
_DEARER_THAN_MEMORY = 100
# Shared weights' gradients are summed in this many parts, whatever the threads, so
# that their bits do not depend on those.
_PARTS = 8
_FOLDED_BUNDLE, _LARGEST_BUNDLE = 8, 64


def _cuts(count: int, parts: int) -> list[tuple[int, int]]:
    parts = max(1, min(parts, count))
    return list(itertools.pairwise(count * part // parts for part in range(parts + 1)))


def _check(wiring: Wiring, pose: tuple, activation: tuple, weights: Shapes) -> None:
    """A graph may have been traced without these sizes, and a kernel checks nothing."""
    if wiring.transform is None:
        fits = activation == (pose[0], pose[2])
    else:
        rows = 1, wiring.geometry.transforms(pose[-2])
        fits = activation == pose[:-1] and weights[0][0] in rows
    if not fits:
        raise ValueError(
            "Expected as many activations as children, and as many children as the "
            f"layer was built for. Received: pose.shape={pose}, "
            f"activation.shape={activation}"
        )


def _transform(wiring: Wiring, child_dim: int, weights: Shapes) -> fused.Linear | None:
    if wiring.transform is None:
        return None
    parents, dim = wiring.transform.vote_shape(weights)
    if isinstance(wiring.transform, transforms.Residual):
        return fused.Residual(child_dim, parents, dim, hidden=weights[2][-1])
    is_matrix = isinstance(wiring.transform, transforms.Matrix)
    return (fused.Matrix if is_matrix else fused.Linear)(child_dim, parents, dim)


class SingleLayout(NamedTuple):
    body: Single
    arguments: dict[str, Any]
    kept_floats: int


def _bundle(kernels: Kernels, folds: bool, lanes_each: int) -> int:
    bundle = max(kernels.bundle_lanes // lanes_each, kernels.fewest_in_bundle)
    return _FOLDED_BUNDLE if folds else min(bundle, _LARGEST_BUNDLE)


class Layout:
    """For the inputs of `Wiring`.

    Attributes:
        repeats: How many lanes an example fills: 1, or one for each parent.
        margins: The padding along each axis of the grid.
        arguments: Those of every stage, beside the inputs.
        effort: As `launch` takes it, for all the stages.
        single: The forward pass with parents for lanes, if that is the one to take.
    """

    def __init__(
        self, kernels: Kernels, wiring: Wiring, couplings: bool, shapes: Shapes
    ) -> None:
        pose, weights = shapes[0], wiring.split(shapes[2:])[0]
        _check(wiring, pose, shapes[1], weights)
        geometry, transform = wiring.geometry, _transform(wiring, pose[-1], weights)
        parents, dim = (transform.parents, transform.dim) if transform else pose[1::2]
        batch, *grid, types = shapes[1]
        self.repeats = parents if kernels.lone_parents and not transform else 1
        self.tiles = math.ceil(batch * self.repeats / WIDTH)
        self.arguments: dict[str, Any] = {}

        entries = geometry.entries if transform and isinstance(geometry, Grid) else ()
        if entries:
            places = np.indices([*grid, types])[:-1].reshape(len(grid), -1).T
            centres = np.ascontiguousarray((places + 0.5) / grid, np.float32)
            self.arguments["coordinates"] = centres
        window = geometry if isinstance(geometry, Window) else None
        self.margins = [
            window.margins(i) if window else (0, 0) for i in range(len(grid))
        ]
        grid = [size + sum(ends) for size, ends in zip(grid, self.margins, strict=True)]
        self._children, rows = math.prod(grid) * types, weights[0][0] if weights else 1
        self._places = (
            (window, tuple(grid), types) if window else (None, (), self._children)
        )
        self._shares_weights = bool(weights and (window or rows < self._children))

        is_one_matrix = type(transform) is fused.Linear and rows == 1
        folds = (
            kernels.algorithm.needs != "votes"
            and is_one_matrix
            and not (window or entries)
        )
        cost = transform.cost // (dim if folds else 1) if transform else 0
        own, links = parents // self.repeats, most_links(window)
        self.sizes = Sizes(
            parents=own,
            dim=dim,
            bundle=_bundle(kernels, folds, links * own * dim),
            links=links,
            transform=transform,
            weights=tuple(math.prod(shape[1:]) for shape in weights),
            coordinates=entries,
            holds=not folds and cost * (kernels.sweeps - 1) > _DEARER_THAN_MEMORY,
            folds=folds,
            couplings=couplings,
            lone_links=bool(window and not window.shares_children),
        )

        tables = self._links(self.sizes.bundle)
        first = batch * tables.groups, parents
        self.result_shapes = [(*first, dim), first, (*first, tables.slots)][
            : 2 + couplings
        ]
        counts = self.sizes.counts(tables.groups, tables.slots, self._children)
        kept, work = Arena(), Arena()
        self.sizes.held(kept, tables.groups, tables.slots)
        kernels.kept(kept, counts)
        kernels.work(work, counts)
        # One vector in front says whether the rest was filled.
        self.kept_floats = (1 + self.tiles * kept.size) * WIDTH
        self.work_floats = self.tiles * work.size * WIDTH
        each = tables.slots * dim * (cost + 8) * kernels.sweeps + kernels.parent_effort(
            dim
        )
        self.effort = self.tiles * tables.groups * own * each
        self.arguments |= tables._asdict() | {
            "batch": batch * self.repeats,
            "children": self._children,
            "weight_rows": rows,
            "kept_size": kept.size,
            "work_size": work.size,
            "bundle_count": len(tables.bundles),
        }
        is_single = batch * self.repeats == 1 and self._children and not couplings
        self.single = self._single(kernels, wiring, weights) if is_single else None

    def _single(
        self, kernels: Kernels, wiring: Wiring, weights: Shapes
    ) -> SingleLayout:
        tiled, transform = self.sizes, self.sizes.transform
        vectors = math.ceil(tiled.parents / WIDTH)
        sizes = dataclasses.replace(
            tiled,
            parents=vectors,
            bundle=_bundle(kernels, tiled.folds, tiled.links * vectors * tiled.dim),
            transform=transform and dataclasses.replace(transform, parents=vectors),
            holds=not tiled.folds,
        )
        axes = transform.parent_axes if transform else ()
        around = tuple(
            (math.prod(shape[1:axis]), math.prod(shape[axis + 1 :]))
            for shape, axis in zip(weights, axes, strict=False)
        )
        normalizes = bool(wiring.transform and wiring.transform.normalize)
        body = Single(kernels, sizes, tiled.parents, around, normalizes)

        tables, kept = self._links(sizes.bundle), Arena()
        sizes.held(kept, tables.groups, tables.slots)
        kernels.kept(kept, sizes.counts(tables.groups, tables.slots, self._children))
        own = {"sources": tables.sources(), "bundle_count": len(tables.bundles)}
        return SingleLayout(body, tables._asdict() | own, kept.size * WIDTH)

    def _links(self, bundle: int) -> Links:
        return links_of(*self._places, bundle)

    @functools.cached_property
    def pulling(self) -> tuple[dict[str, Any], int]:
        """The arguments of `Pull`, and its number of copies of the weights' sums."""
        shared = self._shares_weights
        if self.sizes.folds or not self.sizes.weights:
            # No child has weights to keep in the cache, so a task is whole tiles.
            tables = self._links(self.sizes.bundle)
            runs = [(0, len(tables.bundles))]
            tiles = _cuts(self.tiles, _PARTS if self.sizes.folds else self.tiles)
        else:
            tables = self._links(min(self.sizes.bundle, self._children // _PARTS or 1))
            runs = _cuts(len(tables.bundles), _PARTS if shared else len(tables.bundles))
            tiles = _cuts(self.tiles, _PARTS // len(runs))
        tasks = [
            (*run, *some, t * len(runs) + r if shared else t)
            for t, some in enumerate(tiles)
            for r, run in enumerate(runs)
        ]
        arguments = tables._asdict() | {"tasks": np.array(tasks, np.int64)}
        return arguments, tasks[-1][-1] + 1
