"""A `terms.Formula` on lanes, and its gradient by the chain rule."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_caps.backend.native.ir import Whole, loop
from keras_caps.ops.fused import blocks, functions
from keras_caps.ops.fused.lanes import (
    Array,
    Lanes,
    Variable,
    lanes,
    maximum,
    scratch,
    where,
)
from keras_caps.ops.terms import REDUCTIONS, Formula, Step

Place = tuple[Whole, ...]


class _Rule(NamedTuple):
    """An operation on single entries.

    Attributes:
        value: Takes the operands. In a reduction, the result so far comes first.
        gradients: Takes the result's gradient, the result, and the operands.
    """

    value: Callable[..., Lanes]
    gradients: Callable[..., Sequence[Lanes]]


def _to_one_of_two(to_second: Lanes, grad: Lanes) -> tuple[Lanes, Lanes]:
    return where(to_second, 0, grad), where(to_second, grad, 0)


_RULES = {
    "add": _Rule(lambda a, b: a + b, lambda g, y, a, b: (g, g)),
    "subtract": _Rule(lambda a, b: a - b, lambda g, y, a, b: (g, -g)),
    "multiply": _Rule(lambda a, b: a * b, lambda g, y, a, b: (g * b, g * a)),
    "divide": _Rule(lambda a, b: a / b, lambda g, y, a, b: (g / b, -g * y / b)),
    "minimum": _Rule(
        lambda a, b: where(b < a, b, a), lambda g, y, a, b: _to_one_of_two(b < a, g)
    ),
    "maximum": _Rule(maximum, lambda g, y, a, b: _to_one_of_two(a < b, g)),
    "relu": _Rule(lambda x: maximum(x, 0), lambda g, y, x: [where(x > 0, g, 0)]),
    "log": _Rule(functions.log, lambda g, y, x: [g / x]),
    "sigmoid": _Rule(functions.sigmoid, lambda g, y, x: [g * y * (1 - y)]),
    "inverse_root": _Rule(
        functions.inverse_root, lambda g, y, x: [-0.5 * g * y * y * y]
    ),
    "is_not_positive": _Rule(lambda x: where(x > 0, 0, 1), lambda g, y, x: [lanes(0)]),
    "dot": _Rule(lambda y, a, b: y + a * b, lambda g, y, a, b: (g * b, g * a)),
    "total": _Rule(lambda y, x: y + x, lambda g, y, x: [g]),
    # Adding `x - x` passes NaN on.
    "largest": _Rule(
        lambda y, x: maximum(y, x) + (x - x), lambda g, y, x: [where(x < y, 0, g)]
    ),
}


def _places(shape: Sequence[int]) -> Iterator[Place]:
    if not shape:
        yield ()
        return
    for first in [0] if shape[0] == 1 else loop(shape[0]):
        for rest in _places(shape[1:]):
            yield first, *rest


def _offset(shape: Sequence[int], place: Place) -> Whole:
    """Where an entry lies in a flat array of `shape`, which broadcasts to `place`."""
    offset: Whole = 0
    for size, index in zip(shape, place[len(place) - len(shape) :], strict=True):
        offset = offset * size + index if size > 1 else offset
    return offset


class Tape:
    """Every step's value and gradient, each flat, in the running task's memory.

    The steps lie in order. So a transpose into one input may run over its end, as long
    as the later inputs are filled after it.
    """

    def __init__(self, formula: Formula) -> None:
        self._steps = formula.steps
        self.sizes = [math.prod(step.shape) for step in self._steps]
        *starts, self._size = itertools.accumulate(self.sizes, initial=0)
        for number, step in enumerate(self._steps):
            if step.name == "part":  # It is a view, and so needs no operation.
                offset = int(step.constant) * self.sizes[number]
                starts[number] = starts[step.operands[0]] + offset
        values, self._grads = scratch(self._size), scratch(self._size)
        self.values: list[Array] = [values.at(start) for start in starts]
        self.grads: list[Array] = [self._grads.at(start) for start in starts]

    def _operands(self, step: Step, place: Place) -> Iterator[Lanes]:
        for number in step.operands:
            own = self._steps[number]
            if own.name == "constant":
                yield lanes(own.constant)
            else:
                yield self.values[number][_offset(own.shape, place)]

    def _sources(self, step: Step, place: Place) -> Iterator[Place]:
        """The places in the operands from which one entry of a step is made."""
        if step.name not in REDUCTIONS:
            yield place
            return
        shape = np.broadcast_shapes(*(self._steps[i].shape for i in step.operands))
        for last in loop(shape[-1]):
            yield *place[: len(shape) - 1], last

    def _operations(self) -> list[tuple[int, Step]]:
        return [(i, step) for i, step in enumerate(self._steps) if step.name in _RULES]

    def forward(self) -> None:
        """Makes all values from those of the inputs."""
        for number, step in self._operations():
            for place in _places(step.shape):
                result = Variable()
                so_far: Any = [result] * (step.name in REDUCTIONS)
                for source in self._sources(step, place):
                    operands = self._operands(step, source)
                    result.set(_RULES[step.name].value(*so_far, *operands))
                self.values[number][_offset(step.shape, place)] = result

    def clear_gradients(self) -> None:
        blocks.clear(self._grads, self._size)

    def backward(self) -> None:
        """Makes all gradients from those that were added to the results."""
        for number, step in reversed(self._operations()):
            for place in _places(step.shape):
                offset = _offset(step.shape, place)
                grad, result = self.grads[number][offset], self.values[number][offset]
                if step.name == "largest":
                    grad = grad / self._ties(step, place, result)
                for source in self._sources(step, place):
                    operands = self._operands(step, source)
                    parts = _RULES[step.name].gradients(grad, result, *operands)
                    for i, part in zip(step.operands, parts, strict=True):
                        self.grads[i][_offset(self._steps[i].shape, source)] += part

    def _ties(self, step: Step, place: Place, largest: Lanes) -> Lanes:
        """The frameworks share a maximum's gradient evenly among equal entries."""
        count = Variable()
        for source in self._sources(step, place):
            (entry,) = self._operands(step, source)
            count += where(entry < largest, 0, 1)
        return maximum(count, 1)
