"""A routing and its gradient on NumPy arrays: what a framework calls back."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_caps.ops.algorithm import Wiring
from keras_caps.ops.fused.compiler import WIDTH
from keras_caps.ops.fused.kernels import Backward, Forward, Kernels, Pull
from keras_caps.ops.fused.launch import launch
from keras_caps.ops.fused.layout import Layout
from keras_caps.ops.fused.memory import empty
from keras_caps.ops.fused.transforms import UnitFrobenius

Arrays = Sequence[np.ndarray]
Arguments = dict[str, Any]

_layout_of = functools.lru_cache(maxsize=256)(Layout)


def _contiguous(x: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(x, np.float32)


def _numbered(name: str, arrays: Arrays) -> Arguments:
    return {f"{name}{i}": x for i, x in enumerate(arrays)}


def _normalize(kernel: np.ndarray, out: np.ndarray, pulls_back: bool) -> np.ndarray:
    children, rows, parents, columns = kernel.shape
    body = UnitFrobenius(rows, parents, columns, pulls_back)
    launch(body, children, kernel.size // 2, kernel=_contiguous(kernel), out=out)
    return out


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
        layout = _layout_of(self.kernels, self.wiring, self.couplings, shapes)
        keeps = not (self.recompute or layout.single)
        return [*layout.result_shapes, (layout.kept_floats if keeps else 1,)]

    def forward(self, *inputs: np.ndarray, out: Arrays | None = None) -> Arrays:
        out = out or [
            empty(*shape) for shape in self.shapes(*(x.shape for x in inputs))
        ]
        layout, given = self._arguments(inputs)
        keeps = not (self.recompute or layout.single)
        if layout.single:
            body, own, kept_floats = layout.single
            given |= own | {"parent_pose": out[0], "parent_activation": out[1]}
            launch(body, 1, 0, kept=empty(kept_floats), **given)
        else:
            kept = out[-1] if keeps else empty(layout.kept_floats)
            self._route(layout, self._normalized(given), out[:-1], kept)
        out[-1][:WIDTH] = keeps
        return out

    def backward(self, *arrays: np.ndarray, out: Arrays | None = None) -> Arrays:
        """Takes the inputs, `kept`, and the results' gradients."""
        count = len(arrays) - 3 - self.couplings
        inputs, kept, upstream = arrays[:count], arrays[count], arrays[count + 1 :]
        layout, given = self._arguments(inputs)
        given = self._normalized(given)
        if not kept[0]:
            kept = empty(layout.kept_floats)
            self._route(layout, given, [empty(*x) for x in layout.result_shapes], kept)
        # Whatever a graph passes, the kernel must find what it reads.
        upstream = tuple(map(np.broadcast_to, upstream, layout.result_shapes))
        names = "grad_pose", "grad_activation", "grad_couplings"
        given |= dict(zip(names, map(_contiguous, upstream), strict=False))
        given |= {"kept": _contiguous(kept)[WIDTH:], "work": empty(layout.work_floats)}

        out = out or [empty(*x.shape) for x in inputs]
        grad_weights, grad_settings = self.wiring.split(out[2:])
        by_child = self.kernels.settings_by_child
        self._back_to_parents(layout, given, () if by_child else grad_settings)
        sums = _numbered("grad_weight", grad_weights)
        sums |= _numbered("grad_setting", grad_settings if by_child else ())
        self._back_to_children(layout, given, out[:2], sums)
        if self._normalizes:
            _normalize(inputs[2], grad_weights[0], True)
        return out

    @property
    def _normalizes(self) -> bool:
        return bool(self.wiring.transform and self.wiring.transform.normalize)

    def _normalized(self, given: Arguments) -> Arguments:
        if not self._normalizes:
            return given
        kernel = given["weight0"]
        return given | {"weight0": _normalize(kernel, empty(*kernel.shape), False)}

    def _arguments(self, inputs: Arrays) -> tuple[Layout, Arguments]:
        shapes = tuple(x.shape for x in inputs)
        layout = _layout_of(self.kernels, self.wiring, self.couplings, shapes)
        pose, activation, *rest = map(_contiguous, inputs)
        weights, settings = self.wiring.split(rest)
        if any(map(sum, layout.margins)):
            pose = np.pad(pose, [(0, 0), *layout.margins, (0, 0), (0, 0)])
            activation = np.pad(activation, [(0, 0), *layout.margins, (0, 0)])
        if layout.repeats > 1:
            once, activation = activation, empty(*pose.shape[:3])
            activation[...] = once[:, None]
        given = layout.arguments | {"pose": pose, "activation": activation}
        return layout, given | _numbered("weight", weights) | _numbered(
            "setting", settings
        )

    def _route(
        self, layout: Layout, given: Arguments, results: Arrays, kept: np.ndarray
    ) -> None:
        names = "parent_pose", "parent_activation", "couplings"
        given = given | dict(zip(names, results, strict=False), kept=kept[WIDTH:])
        launch(
            Forward(self.kernels, layout.sizes),
            layout.tiles,
            layout.effort // 2,
            **given,
        )

    def _back_to_parents(
        self, layout: Layout, given: Arguments, grad_settings: Arrays
    ) -> None:
        ends = list(itertools.accumulate((x.size for x in grad_settings), initial=0))
        sums = np.zeros((layout.tiles, ends[-1], WIDTH), np.float32)
        given = given | {"grad_settings": sums, "setting_size": ends[-1]}
        launch(
            Backward(self.kernels, layout.sizes),
            layout.tiles,
            layout.effort // 2,
            **given,
        )
        sums = sums.sum(axis=(0, 2))
        for at, x in zip(ends, grad_settings, strict=False):
            x[...] = sums[at : at + x.size].reshape(x.shape)

    def _back_to_children(
        self, layout: Layout, given: Arguments, out: Arrays, sums: Arguments
    ) -> None:
        pulling, copies = layout.pulling
        # Where the children were padded or repeated, so is their gradient at first.
        grad_pose, grad_activation = (
            x if x.shape == given[name].shape else empty(*given[name].shape)
            for x, name in zip(out, ("pose", "activation"), strict=True)
        )
        parts = [x if copies == 1 else empty(copies, *x.shape) for x in sums.values()]
        for part in parts:
            part.fill(0)
        given = given | pulling | dict(zip(sums, parts, strict=True))
        given |= {
            "grad_child_pose": grad_pose,
            "grad_child_activation": grad_activation,
        }
        launch(
            Pull(self.kernels, layout.sizes),
            len(pulling["tasks"]),
            layout.effort,
            **given,
        )

        for part, x in zip(parts, sums.values(), strict=True) if copies > 1 else ():
            part.sum(axis=0, out=x)
        if layout.repeats > 1:
            grad_activation.sum(axis=1, out=out[1])
        elif grad_pose is not out[0]:
            inside = slice(None), *(slice(a, -b or None) for a, b in layout.margins)
            out[0][...], out[1][...] = grad_pose[inside], grad_activation[inside]
