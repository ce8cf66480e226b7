"""A routing and its gradient on NumPy arrays: what a framework calls back."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_caps.ops import transforms
from keras_caps.ops.algorithm import Wiring
from keras_caps.ops.fused import transforms as fused
from keras_caps.ops.fused.compiler import WIDTH
from keras_caps.ops.fused.kernels import Backward, Forward, Kernels, Pull
from keras_caps.ops.fused.launch import launch
from keras_caps.ops.fused.links import links_of, most_links
from keras_caps.ops.fused.memory import empty
from keras_caps.ops.fused.sweep import Sizes
from keras_caps.ops.geometry import Grid, Window
from keras_caps.ops.lanes import Arena

Arrays = Sequence[np.ndarray]
# Votes are kept once making them again costs this many multiplications an entry.
_DEARER_THAN_MEMORY = 100
# Shared weights' gradients are summed in this many parts, whatever the threads, so
# that their bits do not depend on those.
_PARTS = 8


@dataclasses.dataclass(frozen=True)
class Fused:
    """`forward` gives the results and `kept`; `backward` gives the inputs' gradients.

    The inputs are those of `Wiring`, and then the algorithm's settings. Where `kept`
    starts with zero, `backward` routes again. Both fill `out`, if it is given.
    """

    kernels: Kernels
    wiring: Wiring
    couplings: bool
    recompute: bool

    def shapes(self, *shapes: tuple[int, ...]) -> list[tuple[int, ...]]:
        """Those of the results and of `kept`, from those of the inputs."""
        call = _call(self, shapes)
        return [*call.result_shapes, (1 if self.recompute else call.kept_floats,)]

    def forward(self, *inputs: np.ndarray, out: Arrays | None = None) -> Arrays:
        shapes = tuple(x.shape for x in inputs)
        call = _call(self, shapes)
        *results, kept = out = out or [empty(*shape) for shape in self.shapes(*shapes)]
        call.forward(call.arguments(inputs), results, None if self.recompute else kept)
        kept[:WIDTH] = not self.recompute
        return out

    def backward(self, *arrays: np.ndarray, out: Arrays | None = None) -> Arrays:
        """Takes the inputs, `kept`, and the results' gradients."""
        count = len(arrays) - 3 - self.couplings
        inputs, kept, upstream = arrays[:count], arrays[count], arrays[count + 1 :]
        call = _call(self, tuple(x.shape for x in inputs))
        arguments = call.arguments(inputs)
        if not kept[0]:
            kept = call.forward(arguments, [empty(*x.shape) for x in upstream], None)
        out = out or [empty(*x.shape) for x in inputs]
        call.backward(inputs, arguments, kept, upstream, out)
        return out


def _contiguous(x: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(x, np.float32)


def _cuts(count: int, parts: int) -> list[tuple[int, int]]:
    parts = max(1, min(parts, count))
    return list(itertools.pairwise(count * part // parts for part in range(parts + 1)))


def _fused_transform(
    transform: transforms.Linear, child_dim: int, weights: Sequence[tuple]
) -> fused.Linear:
    parents, dim = transform.vote_shape(weights)
    if isinstance(transform, transforms.Residual):
        return fused.Residual(child_dim, parents, dim, hidden=weights[2][-1])
    kind = fused.Matrix if isinstance(transform, transforms.Matrix) else fused.Linear
    return kind(child_dim, parents, dim)


class _Call:
    """All that follows from the inputs' shapes."""

    def __init__(self, routing: Fused, shapes: Sequence[tuple[int, ...]]) -> None:
        kernels, wiring, geometry = (
            routing.kernels,
            routing.wiring,
            routing.wiring.geometry,
        )
        self.kernels, self.wiring = kernels, wiring
        weights = shapes[2 : 2 + wiring.weight_count]
        self.window = geometry if isinstance(geometry, Window) else None
        # How many lanes an example fills.
        self.repeats, transform = 1, None
        if wiring.transform:
            batch, *grid, types, child_dim = shapes[0]
            transform = _fused_transform(wiring.transform, child_dim, weights)
            parents, dim = transform.parents, transform.dim
        else:
            (batch, parents, types, dim), grid = shapes[0], []
            self.repeats = parents if kernels.lone_parents else 1

        self.margins = [(0, 0)] * len(grid)
        entries = geometry.entries if transform and isinstance(geometry, Grid) else ()
        self.extras: dict[str, Any] = {}
        if entries:
            places = np.indices([*grid, types])[:-1].reshape(len(grid), -1).T
            self.extras["coordinates"] = _contiguous((places + 0.5) / grid)
        if self.window:
            self.margins = [self.window.margins(axis) for axis in range(len(grid))]
            grid = [size + sum(m) for size, m in zip(grid, self.margins, strict=True)]
        else:
            grid, types = [], math.prod(grid) * types

        links, own_parents = most_links(self.window), parents // self.repeats
        folds = (
            kernels.algorithm.pools
            and type(transform) is fused.Linear
            and weights[0][0] == 1
            and not (self.window or entries)
        )
        bundle = 8 if folds else kernels.bundle_lanes // (links * own_parents * dim)
        cost = 0 if transform is None else transform.cost // (dim if folds else 1)
        self.sizes = Sizes(
            parents=own_parents,
            dim=dim,
            bundle=min(max(bundle, kernels.fewest_in_bundle), 64),
            links=links,
            transform=transform,
            weights=tuple(math.prod(shape[1:]) for shape in weights),
            coordinates=entries,
            holds=not folds and cost * (kernels.sweeps - 1) > _DEARER_THAN_MEMORY,
            folds=folds,
            couplings=routing.couplings,
        )
        self._links_of = functools.partial(links_of, self.window, tuple(grid), types)
        tables = self._links_of(self.sizes.bundle)
        rows = batch * tables.groups
        shapes = (rows, parents, dim), (rows, parents), (rows, parents, tables.slots)
        self.result_shapes = shapes[: 2 + routing.couplings]

        kept, work = Arena(), Arena()
        self.sizes.held(kept, tables.groups, tables.slots)
        counts = self.sizes.counts(tables.groups, tables.slots, math.prod(grid) * types)
        kernels.kept(kept, counts)
        kernels.work(work, counts)
        self.tiles = math.ceil(batch * self.repeats / WIDTH)
        self.kept_floats = (1 + self.tiles * kept.size) * WIDTH
        votes = self.tiles * tables.groups * own_parents * tables.slots * dim
        self.effort = votes * (cost + 8) * kernels.sweeps
        self.effort += (
            self.tiles * tables.groups * own_parents * kernels.parent_effort(dim)
        )
        self.work_size = work.size
        self.extras |= {
            "batch": batch * self.repeats,
            "children": math.prod(grid) * types,
            "groups": tables.groups,
            "slots": tables.slots,
            "weight_rows": weights[0][0] if weights else 1,
            "kept_size": kept.size,
            "bundles": tables.bundles,
            "bundle_count": len(tables.bundles),
            "links": tables.links,
        }

    def _normalize(self, kernel: np.ndarray, out: np.ndarray, back: bool) -> np.ndarray:
        _, rows, parents, columns = kernel.shape
        body = fused.UnitFrobenius(rows, parents, columns, pulls_back=back)
        launch(body, len(kernel), kernel.size // 2, kernel=kernel, out=out)
        return out

    def arguments(self, inputs: Arrays) -> dict[str, Any]:
        pose, activation, *rest = map(_contiguous, inputs)
        weights, settings = self.wiring.split(rest)
        if any(map(sum, self.margins)):
            pose = np.pad(pose, [(0, 0), *self.margins, (0, 0), (0, 0)])
            activation = np.pad(activation, [(0, 0), *self.margins, (0, 0)])
        if self.repeats > 1:
            once, activation = activation, empty(len(pose), self.repeats, pose.shape[2])
            activation[...] = once[:, None]
        if self.wiring.transform and self.wiring.transform.normalize:
            weights = (self._normalize(weights[0], empty(*weights[0].shape), False),)
        return (
            {"pose": pose, "activation": activation}
            | {f"weight{i}": x for i, x in enumerate(weights)}
            | {f"setting{i}": x for i, x in enumerate(settings)}
            | self.extras
        )

    def forward(
        self, arguments: dict[str, Any], results: Arrays, kept: np.ndarray | None
    ) -> np.ndarray:
        names = "parent_pose", "parent_activation", "couplings"
        kept = empty(self.kept_floats) if kept is None else kept
        named = dict(zip(names, results, strict=False), kept=kept[WIDTH:])
        stage = Forward(self.kernels, self.sizes)
        launch(stage, self.tiles, self.effort // 2, **arguments, **named)
        return kept

    @functools.cached_property
    def _pulling(self) -> tuple[dict[str, Any], int]:
        """The arguments of `Pull`, and its number of copies of the weights' sums."""
        children = self.extras["children"]
        tables = self._links_of(min(self.sizes.bundle, math.ceil(children / _PARTS)))
        count = len(tables.bundles)
        shared = self.sizes.weights and (
            self.window or self.extras["weight_rows"] < children
        )
        runs = _cuts(count, _PARTS if shared else count)
        tiles = _cuts(self.tiles, _PARTS // len(runs) if shared or count < 4 else 1)
        if self.sizes.folds or not self.sizes.weights:
            # No child has weights to keep in the cache, so a task is whole tiles.
            tables = self._links_of(self.sizes.bundle)
            runs, tiles = (
                [(0, len(tables.bundles))],
                _cuts(self.tiles, _PARTS if shared else self.tiles),
            )
        tasks = [
            (*run, *some, t * len(runs) + r if shared else t)
            for t, some in enumerate(tiles)
            for r, run in enumerate(runs)
        ]
        found = {"bundles": tables.bundles, "links": tables.links}
        return found | {"tasks": np.array(tasks, np.int64)}, tasks[-1][-1] + 1

    def backward(
        self,
        inputs: Arrays,
        given: dict[str, Any],
        kept: np.ndarray,
        upstream: Arrays,
        out: Arrays,
    ) -> None:
        of_weights, of_settings = self.wiring.split(out[2:])
        names = "of_pose", "of_activation", "of_couplings"
        given = given | dict(zip(names, map(_contiguous, upstream), strict=False))
        given |= {"kept": _contiguous(kept)[WIDTH:], "work_size": self.work_size}
        given["work"] = empty(self.tiles * self.work_size * WIDTH)

        ends = list(itertools.accumulate((x.size for x in of_settings), initial=0))
        sums = np.zeros((self.tiles, ends[-1], WIDTH), np.float32)
        stage, more = Backward(self.kernels, self.sizes), {"setting_size": ends[-1]}
        launch(stage, self.tiles, self.effort // 2, **given, **more, of_settings=sums)
        sums = sums.sum(axis=(0, 2))
        for at, x in zip(ends, of_settings, strict=False):
            x.flat = sums[at : at + x.size]

        pulling, copies = self._pulling
        # Where the children were padded or repeated, so is their gradient at first.
        of_pose, of_activation = (
            x if x.shape == given[name].shape else empty(*given[name].shape)
            for x, name in zip(out, ("pose", "activation"), strict=False)
        )
        parts = [x if copies == 1 else empty(copies, *x.shape) for x in of_weights]
        for part in parts:
            part.fill(0)
        given |= pulling | {f"of_weight{i}": x for i, x in enumerate(parts)}
        given |= {"of_child_pose": of_pose, "of_child_activation": of_activation}
        tasks = len(pulling["tasks"])
        launch(Pull(self.kernels, self.sizes), tasks, self.effort, **given)

        for part, x in zip(parts, of_weights, strict=True) if copies > 1 else ():
            part.sum(axis=0, out=x)
        if self.wiring.transform and self.wiring.transform.normalize:
            self._normalize(_contiguous(inputs[2]), of_weights[0], True)
        if self.repeats > 1:
            of_activation.sum(axis=1, out=out[1])
        elif of_pose is not out[0]:
            inside = slice(None), *(slice(a, -b or None) for a, b in self.margins)
            out[0][...], out[1][...] = of_pose[inside], of_activation[inside]


_call = functools.lru_cache(maxsize=256)(_Call)
