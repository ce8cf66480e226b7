"""The kernel of `ops.moments`. A task is an example, and lanes run along a vector."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from keras_caps.backend.native import ir, threads
from keras_caps.backend.native.compiler import WIDTH
from keras_caps.backend.native.ir import Index, Whole, distance, least, loop, most
from keras_caps.backend.native.program import Buffer, Program, Shape
from keras_caps.ops.fused.lanes import Array, Lanes, Variable, as_lanes, sum_of_lanes
from keras_caps.ops.fused.team import WORTH_A_THREAD

# The sums of so many runs of lanes stay in registers.
_RUNS_AT_ONCE = 8
Runs = list[tuple[int, int]]  # Where each run starts in a vector, and its floats.


@dataclasses.dataclass(frozen=True)
class _Pass(Program):
    dim: int
    with_sum: bool

    @property
    def _results(self) -> int:
        return 3 + self.with_sum

    def errors(self, shapes: Sequence[Shape]) -> Iterator[tuple[Whole, str]]:
        vectors = shapes[0]
        wrong = distance(vectors[3], self.dim)
        expected = [vectors[::2], (), vectors, *[vectors[:1]] * self._results]
        for shape, own in zip(shapes[1:], expected, strict=False):
            wrong += sum(map(distance, shape, own))
        yield wrong, "Expected as many activations as children."

    def _examples(self, shape: Shape) -> Iterator[Index]:
        effort = math.prod(shape[:3]) * 8 * ir.divide_up(self.dim, WIDTH)
        team = least(threads.wanted(), most(effort // WORTH_A_THREAD, 1))
        for example, _ in threads.parallel(shape[0], team):
            yield example

    def _groups(self) -> list[Runs]:
        runs = [(at, min(WIDTH, self.dim - at)) for at in range(0, self.dim, WIDTH)]
        return [runs[i : i + _RUNS_AT_ONCE] for i in range(0, len(runs), _RUNS_AT_ONCE)]


def _array(buffer: Buffer) -> Array:
    return Array.of(buffer.address).shaped(*buffer.shape[1:])


def _weighted(
    vectors: Array, activation: Array, children: Whole, runs: Runs
) -> tuple[list[Variable], Lanes]:
    """For some runs of one set: the sums of `a v`, and that of its square."""
    sums, squares = ([Variable() for _ in runs] for _ in range(2))
    for child in loop(children):
        weight = activation[child]
        for i, (at, count) in enumerate(runs):
            weighted = vectors.at(child, at).read(count) * weight
            sums[i] += weighted
            squares[i] += weighted * weighted
    return sums, sum(squares[1:], squares[0])


class Forward(_Pass):
    inputs = [(4, "float32"), (2, "float32")]

    @property
    def output_dtypes(self) -> list[str]:
        return ["float32"] * (1 + self._results) + ["int32"]

    def output_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return [shapes[0], *[shapes[0][:1]] * self._results, (1,)]

    def trace(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        _, sets, children, _ = shape = inputs[0].shape
        ir.store(outputs[-1].address, 0, "i32")  # The backward pass needs nothing.
        for example in self._examples(shape):
            vectors, activation = (_array(x)[example] for x in inputs)
            copy, floats = _array(outputs[0])[example], math.prod(shape[1:])
            for first in loop(floats, step=WIDTH):
                run = vectors.shaped().at(first).read(floats - first)
                copy.shaped().at(first).write(run, floats - first)
            total, squared, energy, together = (Variable() for _ in range(4))
            for first in loop(children, step=WIDTH):
                weights = activation.at(first).read(children - first)
                total += weights
                squared += weights * weights
            for own in loop(sets):
                for runs in self._groups():
                    sums, squares = _weighted(vectors[own], activation, children, runs)
                    energy += squares
                    for run_sum in sums:
                        together += run_sum * run_sum
            size = as_lanes(sets * self.dim)
            found = total, squared, energy / size, together / size
            for output, lanes in zip(outputs[1:-1], found, strict=False):
                _array(output).at(example).write(sum_of_lanes(lanes), 1)


class Backward(_Pass):
    output_dtypes = ["float32"] * 2

    @property
    def inputs(self) -> list[tuple[int, str]]:
        grads = [(4, "float32"), *[(1, "float32")] * self._results]
        return [*Forward.inputs, (1, "int32"), *grads]

    def output_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return list(shapes[:2])

    def trace(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        _, sets, children, _ = shape = inputs[0].shape
        for example in self._examples(shape):
            vectors, activation = (_array(x)[example] for x in inputs[:2])
            grad_vectors, grad_activation = (_array(x)[example] for x in outputs)
            upstream = (_array(x)[example] for x in inputs[3:])
            grad_copy, grad_total, grad_squared, *grads = upstream
            grad_energy, *grad_together = (
                2 * x / as_lanes(sets * self.dim) for x in grads
            )
            for first in loop(children, step=WIDTH):
                weights = activation.at(first).read(children - first)
                found = grad_total + 2 * weights * grad_squared
                grad_activation.at(first).write(found, children - first)
            for own in loop(sets):
                for runs in self._groups():
                    grad_sums: list[Lanes | float] = [0.0] * len(runs)
                    if self.with_sum:
                        sums, _ = _weighted(vectors[own], activation, children, runs)
                        grad_sums = [x * grad_together[0] for x in sums]
                    for child in loop(children):
                        weight, grad_weight = activation[child], Variable()
                        for (at, count), grad_sum in zip(runs, grad_sums, strict=True):
                            run = vectors.at(own, child, at).read(count)
                            grad_weighted = run * (weight * grad_energy) + grad_sum
                            grad_weight += grad_weighted * run
                            grad_run = grad_copy.at(own, child, at).read(count)
                            grad_run += grad_weighted * weight
                            grad_vectors.at(own, child, at).write(grad_run, count)
                        found = grad_activation[child] + sum_of_lanes(grad_weight)
                        grad_activation.at(child).write(found, 1)
