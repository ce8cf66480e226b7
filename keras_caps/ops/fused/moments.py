"""The kernel of `ops.moments`. A task is an example, and lanes run along a vector.

The vectors are a result even where they are not scaled. The backward pass then adds up
their gradients itself, several times faster than a TensorFlow graph does.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from keras_caps.backend.native import ir
from keras_caps.backend.native.compiler import WIDTH
from keras_caps.backend.native.ir import Index, Whole, loop
from keras_caps.backend.native.program import Buffer, Program, Shape, mismatch
from keras_caps.ops.fused import blocks
from keras_caps.ops.fused.lanes import Array, Lanes, Variable, as_lanes, sum_of_lanes
from keras_caps.ops.fused.tape import Tape
from keras_caps.ops.fused.team import Team
from keras_caps.ops.moments import Rescaling
from keras_caps.ops.terms import Formula

# The sums of so many runs of lanes stay in registers.
_RUNS_AT_ONCE = 8
Runs = list[tuple[int, int]]  # Where each run starts in a vector, and its floats.


def _own(buffer: Buffer, example: Index) -> Array:
    """An example's part of an array, flat."""
    return Array.of(buffer.address).at(example * math.prod(buffer.shape[1:]))


def _dot(a: Array, b: Array, size: Whole) -> Lanes:
    total = Variable()
    for at, count in blocks.spans(size):
        total += a.at(at).read(count) * b.at(at).read(count)
    return sum_of_lanes(total)


class _Example:
    """One example's children, and the factors that follow from their sums.

    The vectors are `[set, child, dim]`, where a set is a parent's votes or all poses.
    """

    def __init__(self, kernel: "_Pass", inputs: Sequence[Buffer], number: Index):
        self.kernel, rescaling = kernel, kernel.rescaling
        self.vectors, self.activation = (_own(x, number) for x in inputs[:2])
        self.floats, self.children = (math.prod(x.shape[1:]) for x in inputs[:2])
        self.sets = inputs[0].shape[1] if kernel.holds_votes else 1
        self.types = inputs[1].shape[-1] if rescaling.sums == "by_type" else 1
        self.entries = as_lanes(self.sets * kernel.dim)
        self.tape = Tape(kernel.formula)
        for step, value in zip(kernel.formula.inputs, self._sums(), strict=False):
            self.tape.values[step][0] = sum_of_lanes(value)
        self.tape.forward()
        self.factor, self.vector_factor, *self.sizes = (
            self.tape.values[step][0] for step in kernel.formula.results
        )

    def groups(self) -> Iterator[tuple[Whole, Whole, Runs]]:
        """The vectors that add up: where their set starts, their type, some entries."""
        dim = self.kernel.dim
        runs = [(at, min(WIDTH, dim - at)) for at in range(0, dim, WIDTH)]
        for own in loop(self.sets):
            for kind in loop(self.types):
                for i in range(0, len(runs), _RUNS_AT_ONCE):
                    yield own * self.children * dim, kind, runs[i : i + _RUNS_AT_ONCE]

    def children_of(self, start: Whole, kind: Whole) -> Iterator[tuple[Index, Index]]:
        """Each child of a type, and where its vector starts."""
        for child in loop(self.children, start=kind, step=self.types):
            yield child, start + child * self.kernel.dim

    def weighted(self, start: Whole, kind: Whole, runs: Runs) -> tuple[list, Lanes]:
        """For one group: the sums of `a v`, and that of its square."""
        sums, squares = ([Variable() for _ in runs] for _ in range(2))
        for child, place in self.children_of(start, kind):
            weight = self.activation[child]
            for i, (at, count) in enumerate(runs):
                weighted = self.vectors.at(place + at).read(count) * weight
                sums[i] += weighted
                squares[i] += weighted * weighted
        return sums, blocks.total(squares)

    def _sums(self) -> list[Lanes]:
        total, squared, energy, together = (Variable() for _ in range(4))
        for at, count in blocks.spans(self.children):
            weights = self.activation.at(at).read(count)
            total += weights
            squared += weights * weights
        for group in self.groups():
            sums, squares = self.weighted(*group)
            energy += squares
            for run_sum in sums:
                together += run_sum * run_sum
        return [total, squared, energy / self.entries, together / self.entries]

    def factors(self) -> tuple[Lanes | float, Lanes]:
        """What the vectors and the activations are multiplied by."""
        if self.kernel.rescaling.scales_vectors:
            return self.vector_factor, self.factor
        return 1.0, self.factor * self.vector_factor


@dataclasses.dataclass(frozen=True)
class _Pass(Program):
    rescaling: Rescaling
    vectors_rank: int
    activation_rank: int
    dim: int

    @property
    def holds_votes(self) -> bool:
        return self.vectors_rank > self.activation_rank + 1

    @property
    def formula(self) -> Formula:
        assert isinstance(self.rescaling.factors, Formula)
        return self.rescaling.factors

    @property
    def _size_count(self) -> int:
        return len(self.formula.results) - 2

    def _result_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return [*shapes[:2], *[(shapes[0][0], 1)] * self._size_count]

    def errors(self, shapes: Sequence[Shape]) -> Iterator[tuple[Whole, str]]:
        batch, *children = shapes[1]
        vectors = batch, *[None] * self.holds_votes, *children, self.dim
        wrong = mismatch(shapes[:1], [vectors])
        if upstream := shapes[3:]:
            wrong += mismatch(upstream, self._result_shapes(shapes))
        yield wrong, "Expected as many activations as children."

    def _examples(self, inputs: Sequence[Buffer]) -> Iterator[tuple[Index, _Example]]:
        batch, *rest = inputs[0].shape[:-1]
        team = Team(batch * math.prod(rest) * 8 * ir.divide_up(self.dim, WIDTH))
        with team.memory():
            for number in team.tasks(batch):
                yield number, _Example(self, inputs, number)


class Forward(_Pass):
    @property
    def inputs(self) -> list[tuple[int, str]]:
        return [(self.vectors_rank, "float32"), (self.activation_rank, "float32")]

    @property
    def handed_on(self) -> int:
        return 0 if self.rescaling.scales_vectors else 1

    @property
    def output_dtypes(self) -> list[str]:
        return ["float32"] * (2 + self._size_count - self.handed_on) + ["int32"]

    def output_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return [*self._result_shapes(shapes)[self.handed_on :], (1,)]

    def trace(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        ir.store(outputs[-1].address, 0, "i32")  # The backward pass needs nothing.
        for number, example in self._examples(inputs):
            results = (*inputs[: self.handed_on], *outputs[:-1])
            vectors, activation, *sizes = (_own(x, number) for x in results)
            vector_factor, factor = example.factors()
            for at, count in () if self.handed_on else blocks.spans(example.floats):
                scaled = example.vectors.at(at).read(count) * vector_factor
                vectors.at(at).write(scaled, count)
            for at, count in blocks.spans(example.children):
                scaled = example.activation.at(at).read(count) * factor
                activation.at(at).write(scaled, count)
            for out, size in zip(sizes, example.sizes, strict=True):
                out.write(size, 1)


class Backward(_Pass):
    output_dtypes = ["float32"] * 2

    @property
    def inputs(self) -> list[tuple[int, str]]:
        own = [(self.vectors_rank, "float32"), (self.activation_rank, "float32")]
        return [*own, (1, "int32"), *own, *[(2, "float32")] * self._size_count]

    def output_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return list(shapes[:2])

    def _sum_gradients(self, example: _Example, upstream: Sequence[Array]) -> list:
        vectors, activation, *sizes = upstream
        grad_factor = _dot(activation, example.activation, example.children)
        if self.rescaling.scales_vectors:
            grads = [grad_factor, _dot(vectors, example.vectors, example.floats)]
        else:
            grads = [grad_factor * example.vector_factor, grad_factor * example.factor]
        tape, formula = example.tape, self.formula
        tape.clear_gradients()
        grads += [size[0] for size in sizes]
        for step, grad in zip(formula.results, grads, strict=True):
            tape.grads[step][0] += grad
        tape.backward()
        return [tape.grads[step][0] for step in formula.inputs]

    def trace(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        for number, example in self._examples(inputs):
            grad_vectors, grad_activation = (_own(x, number) for x in outputs)
            upstream = [_own(x, number) for x in inputs[3:]]
            grad_total, grad_squared, *grads = self._sum_gradients(example, upstream)
            grad_energy, *grad_together = (2 * x / example.entries for x in grads)
            vector_factor, factor = example.factors()
            for at, count in blocks.spans(example.children):
                weights = example.activation.at(at).read(count)
                found = upstream[1].at(at).read(count) * factor + grad_total
                grad_activation.at(at).write(found + 2 * weights * grad_squared, count)
            for start, kind, runs in example.groups():
                grad_sums: list[Lanes | float] = [0.0] * len(runs)
                if grad_together:
                    sums, _ = example.weighted(start, kind, runs)
                    grad_sums = [x * grad_together[0] for x in sums]
                for child, place in example.children_of(start, kind):
                    weight, grad_weight = example.activation[child], Variable()
                    for (at, count), grad_sum in zip(runs, grad_sums, strict=True):
                        run = example.vectors.at(place + at).read(count)
                        grad_weighted = run * (weight * grad_energy) + grad_sum
                        grad_weight += grad_weighted * run
                        given = upstream[0].at(place + at).read(count) * vector_factor
                        grad_run = given + grad_weighted * weight
                        grad_vectors.at(place + at).write(grad_run, count)
                    found = grad_activation[child] + sum_of_lanes(grad_weight)
                    grad_activation.at(child).write(found, 1)
