"""A routing's forward and backward passes, as programs that a framework can call.

The forward pass takes the inputs of `Wiring` and the algorithm's settings, and gives
the results and an array `saved`. The backward pass takes the same inputs, `saved` and
the results' gradients, and gives the inputs' gradients. If `saved` is not what a
kernel's forward pass left there, it routes again.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from keras_caps.backend.native import ir
from keras_caps.backend.native.compiler import WIDTH
from keras_caps.backend.native.ir import Whole, distance, least, loop, when
from keras_caps.backend.native.program import Buffer, Program, Shape, mismatch
from keras_caps.ops import transforms
from keras_caps.ops.algorithm import Wiring
from keras_caps.ops.fused import transforms as fused
from keras_caps.ops.fused.call import Call
from keras_caps.ops.fused.kernels import Kernels
from keras_caps.ops.fused.lanes import (
    Arena,
    Array,
    chosen,
)
from keras_caps.ops.fused.layout import Layout, Sizes
from keras_caps.ops.fused.rows import ParentRows, Rows, WindowRows
from keras_caps.ops.fused.transposes import from_lanes
from keras_caps.ops.fused.wave import Wave
from keras_caps.ops.fused.weight_sums import WeightSums
from keras_caps.ops.geometry import Grid, Window

_FOLDED_BUNDLE, _LARGEST_BUNDLE = 16, 64


def passes(
    kernels: Kernels,
    wiring: Wiring,
    shapes: Sequence[Shape],
    couplings: bool,
    recompute: bool,
) -> tuple[Program, Program]:
    """Both passes for inputs of these shapes, in which some sizes may be unknown."""
    pose, activation, *rest = map(tuple, shapes)
    weights, settings = wiring.split(rest)
    geometry, transform = wiring.geometry, _transform(wiring, weights)
    parents, dim = (transform.parents, transform.dim) if transform else pose[1::2]
    window = geometry if transform and isinstance(geometry, Window) else None
    entries = geometry.entries if transform and isinstance(geometry, Grid) else ()
    folds = (
        kernels.algorithm.needs != "votes"
        and type(transform) is fused.Linear
        and weights[0][0] == 1
        and not entries
    )
    by_child = (*weights, *settings) if kernels.settings_by_child else weights
    small = () if kernels.settings_by_child else settings
    in_row = 1 if kernels.independent_parents and not transform else parents
    bundle = max(kernels.bundle_vectors // (in_row * dim), kernels.fewest_in_bundle)
    sizes = Sizes(
        parents=in_row,
        dim=dim,
        bundle=_FOLDED_BUNDLE if folds else min(bundle, _LARGEST_BUNDLE),
        transform=transform,
        by_child=tuple(math.prod(shape[1:]) for shape in by_child),
        settings=tuple(map(math.prod, small)),
        coordinates=entries,
        holds=kernels.sweeps > 1,
        folds=folds,
        couplings=couplings,
        # Independent parents have no softmax for windows to share.
        shares_children=bool(
            window and window.shares_children and not kernels.independent_parents
        ),
    )
    # None stands for a size that is not compiled in.
    grid = (None,) * len(activation)
    fixed = [
        (*grid, transform.child_dim) if transform else (None, parents, None, dim),
        grid,
        *((1 if folds else None, *shape[1:]) for shape in by_child),
        *small,
    ]
    normalizes = bool(wiring.transform and wiring.transform.normalize)
    routing = Routing(kernels, sizes, tuple(fixed), parents, window, normalizes)
    return Forward(routing, saves=not recompute), Backward(routing)


def _transform(wiring: Wiring, weights: Sequence[Shape]) -> fused.Linear | None:
    if wiring.transform is None:
        return None
    parents, dim = wiring.transform.vote_shape(weights)
    if isinstance(wiring.transform, transforms.Residual):
        _, child_dim, _, hidden = weights[3]
        return fused.Residual(child_dim, parents, dim, hidden)
    if isinstance(wiring.transform, transforms.Matrix):
        return fused.Matrix(dim, parents, dim)
    return fused.Linear(weights[0][1], parents, dim)


@dataclasses.dataclass(frozen=True)
class Routing:
    """What both passes know. `shapes` are the inputs', with None for a free size."""

    kernels: Kernels
    sizes: Sizes
    shapes: tuple[Shape, ...]
    parents: int  # of the layer, where `sizes` has those of a row
    window: Window | None
    normalizes: bool

    @property
    def measures_in_row(self) -> int:
        return self.sizes.parents * self.kernels.measures

    def rows(self, shapes: Sequence[Shape]) -> Rows:
        if self.window:
            return WindowRows(shapes[1], self.window, self.sizes.child_dim)
        if self.parents != self.sizes.parents:
            return ParentRows(shapes[1], self.parents)
        return Rows(shapes[1])

    def layout(self, rows: Rows) -> Layout:
        together = rows.together if self.sizes.shares_children else 1
        return Layout(self.kernels, self.sizes, rows.count, rows.children, together)

    def result_shapes(self, rows: Rows) -> list[Shape]:
        first = rows.count // (self.parents // self.sizes.parents), self.parents
        measures = first[0], self.parents * self.kernels.measures
        shapes = [(*first, self.sizes.dim), measures, (*first, rows.children)]
        return shapes[: 2 + self.sizes.couplings]

    def errors(self, shapes: Sequence[Shape]) -> Iterator[tuple[Whole, str]]:
        # A graph may have been traced without these sizes, so the kernel checks them.
        pose, activation, *rest = shapes
        children = pose[:-1] if self.sizes.transform else pose[::2]
        wrong = mismatch(shapes, self.shapes) + mismatch([activation], [children])
        if self.sizes.transform:
            own = self.window.transforms(pose[-2]) if self.window else pose[-2]
            wrong += least(distance(rest[0][0], 1), distance(rest[0][0], own))
            wrong += 1 - least(rest[0][0], 1)
            wrong += sum(
                distance(x[0], rest[0][0]) for x in rest[: len(self.sizes.by_child)]
            )
        yield (
            wrong,
            (
                "Expected as many activations as children, and as many children, of "
                "the same size, as the layer was built for."
            ),
        )

    def start(self, inputs: Sequence[Buffer], effort: int) -> Call:
        """`effort` is the pass's work as a multiple of the forward pass's."""
        rows = self.rows([x.shape for x in inputs])
        layout = self.layout(rows)
        call = Call(layout, rows, layout.effort * effort)
        call.weight_rows = inputs[2].shape[0] if self.sizes.transform else 1
        return call

    def lay_out(
        self, new: Arena, call: Call, inputs: Sequence[Buffer], spare: Whole
    ) -> None:
        """Lays out what both passes need. `spare` is 1 if `saved` needs memory too."""
        layout, sizes = call.layout, self.sizes
        pose, activation, *rest = (Array.of(x.address) for x in inputs)
        call.pose, call.activation = call.rows.lay_out(new, (pose, activation))
        call.by_child = [
            x.shaped(n) for x, n in zip(rest, sizes.by_child, strict=False)
        ]
        call.settings = rest[len(sizes.by_child) :]
        if self.normalizes:
            call.by_child[0] = new.floats(call.weight_rows, sizes.by_child[0])
        call.coordinates = new.floats(
            layout.children * bool(sizes.coordinates), len(sizes.coordinates)
        )
        call.saved = new(spare * layout.saved_vectors)
        call.held = new(
            (1 - layout.saves_votes) * layout.tiles_in_wave, layout.held_size
        )
        call.sums = new(layout.tiles_in_wave, call.blocks, layout.sums_size)
        if sizes.shares_children:
            call.shared = new.floats(layout.rows_in_wave, layout.children)
            call.evenly = new.floats(layout.rows_in_wave, layout.children)

    def waves(
        self, call: Call, inputs: Sequence[Buffer], has_votes: Whole
    ) -> Iterator[Wave]:
        """Prepares the inputs, and then each wave. `call.saved` is at first flat."""
        layout, sizes = call.layout, self.sizes
        call.saved = call.saved.at(1).shaped(layout.saved_size)
        saved_votes = call.saved[layout.tiles].shaped(layout.held_size)
        call.held = chosen(0, layout.saves_votes, saved_votes, call.held)
        pose, activation, *rest = (Array.of(x.address) for x in inputs)
        call.rows.gather(call.team, (pose, activation), (call.pose, call.activation))
        if sizes.coordinates:
            call.rows.place(call.team, call.coordinates)
        if self.normalizes:
            for child in call.team.each(call.weight_rows):
                own = rest[0].shaped(sizes.by_child[0])[child]
                fused.normalize(self.shapes[2][1:], own, call.by_child[0][child])
        for number in loop(layout.waves):
            wave = Wave(call, number)
            if sizes.holds:
                with when(has_votes, 1):
                    wave.hold_votes()
            if sizes.shares_children:
                wave.count_windows()
            yield wave


@dataclasses.dataclass(frozen=True)
class Forward(Program):
    """Unless it `saves`, its array `saved` holds a single zero."""

    routing: Routing
    saves: bool

    @property
    def inputs(self) -> list[tuple[int, str]]:
        return [(len(shape), "float32") for shape in self.routing.shapes]

    @property
    def output_dtypes(self) -> list[str]:
        # `saved` has gaps, which a check for NaN would trip over if they were floats.
        return ["float32"] * (2 + self.routing.sizes.couplings) + ["int32"]

    def errors(self, shapes: Sequence[Shape]) -> Iterator[tuple[Whole, str]]:
        return self.routing.errors(shapes)

    def float_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return self.routing.result_shapes(self.routing.rows(shapes))

    def output_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        rows = self.routing.rows(shapes)
        saved = self.routing.layout(rows).saved_vectors * WIDTH if self.saves else 1
        return [*self.float_shapes(shapes), (saved,)]

    def trace(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        routing, sizes, saved = self.routing, self.routing.sizes, outputs[-1]
        call = routing.start(inputs, 1)
        # Reading this from the shape lets both values of `saves` share their code.
        saves = least(saved.shape[0] - 1, 1)
        with call.team.memory(
            lambda new: routing.lay_out(new, call, inputs, 1 - saves)
        ):
            call.saved = chosen(0, saves, Array.of(saved.address, "lanes"), call.saved)
            pose, activation, *couplings = (Array.of(x.address) for x in outputs[:-1])
            if couplings:
                (call.couplings,) = couplings
            for wave in routing.waves(call, inputs, 0):
                routing.kernels.forward(wave)
                for tile in wave.tiles():
                    lines = tile.lines(pose, sizes.parents * sizes.dim)
                    from_lanes(tile.saved.pose, lines)
                    lines = tile.lines(activation, routing.measures_in_row)
                    from_lanes(tile.saved.activation, lines)
        ir.store(saved.address, saves, "i32")


@dataclasses.dataclass(frozen=True)
class Backward(Program):
    routing: Routing

    @property
    def _count(self) -> int:
        return len(self.routing.shapes)

    @property
    def inputs(self) -> list[tuple[int, str]]:
        results = [(rank, "float32") for rank in (3, 2, 3)]
        own = Forward(self.routing, True).inputs
        return [*own, (1, "int32"), *results[: 2 + self.routing.sizes.couplings]]

    @property
    def output_dtypes(self) -> list[str]:
        return ["float32"] * self._count

    def errors(self, shapes: Sequence[Shape]) -> Iterator[tuple[Whole, str]]:
        yield from self.routing.errors(shapes[: self._count])
        results = self.routing.result_shapes(self.routing.rows(shapes))
        message = "Expected the gradient of each result to have that result's shape."
        yield mismatch(shapes[self._count + 1 :], results), message

    def output_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return list(shapes[: self._count])

    def trace(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        routing, sizes = self.routing, self.routing.sizes
        inputs, (saved, *upstream) = inputs[: self._count], inputs[self._count :]
        call = routing.start(inputs, 2)
        layout, saved_floats = call.layout, call.layout.saved_vectors * WIDTH
        found = ir.Counter()
        with when(distance(saved.shape[0], saved_floats), 1):
            found.set(ir.load(saved.address, "i32"))
        is_saved = ir.choose(distance(found.get(), 1), 1, 1, 0)
        sums = WeightSums(call, outputs[2:])
        results: list[Array] = []

        def lay_out(new: Arena) -> None:
            routing.lay_out(new, call, inputs, 1 - is_saved)
            results[:] = [
                new.floats((1 - is_saved) * math.prod(x.shape)) for x in upstream
            ]
            call.grads = new(layout.tiles_in_wave, layout.grads_size)
            call.grad_pose, call.grad_activation = call.rows.lay_out(new, gradients)
            sums.lay_out(new)

        gradients = Array.of(outputs[0].address), Array.of(outputs[1].address)
        with call.team.memory(lay_out):
            with when(is_saved, 1):
                again = [
                    Buffer(x.address, y.shape)
                    for x, y in zip(results, upstream, strict=True)
                ]
                again.append(Buffer(call.saved.address, (saved_floats,)))
                with when(0, Forward(routing, True).call(inputs, again)):
                    call.team.release()
                    ir.leave(1)
            call.saved = chosen(
                0, is_saved, Array.of(saved.address, "lanes"), call.saved
            )
            pose, activation, *couplings = (Array.of(x.address) for x in upstream)
            if couplings:
                (call.couplings,) = couplings
            sums.clear()
            for wave in routing.waves(call, inputs, layout.saves_votes):
                for tile in wave.tiles():
                    lines = tile.lines(pose, sizes.parents * sizes.dim)
                    tile.read_gradient(lines, tile.grad.pose)
                    lines = tile.lines(activation, routing.measures_in_row)
                    tile.read_gradient(lines, tile.grad.activation)
                routing.kernels.backward(wave)
                sums.back_to_children(wave)
            call.rows.scatter(
                call.team, (call.grad_pose, call.grad_activation), gradients
            )
            sums.add_up()
            if routing.normalizes:
                kernel, gradient = (Array.of(x[2].address) for x in (inputs, outputs))
                for child in call.team.each(call.weight_rows):
                    own, out = (
                        x.shaped(sizes.by_child[0])[child] for x in (kernel, gradient)
                    )
                    fused.normalize(routing.shapes[2][1:], own, out, backward=True)
