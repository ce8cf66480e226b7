"""Small formulas that are written once, and run as framework ops or in a kernel.

A framework takes far longer to start each of these operations than to compute it. So
the functions here take tensors, or `Term`s, which record them as a `Formula`. A formula
treats each row, the first axis of its inputs, apart from the others.
"""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_caps import backend
from keras_caps.backend import Function, Tensor, Tensors
from keras_caps.ops import vectors

_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "minimum": ops.minimum,
    "maximum": ops.maximum,
    "relu": ops.relu,
    "log": ops.log,
    "sigmoid": ops.sigmoid,
    "inverse_root": vectors.inverse_root,
    "is_not_positive": lambda x: ops.cast(x <= 0, x.dtype),
    "dot": lambda a, b: ops.sum(a * b, axis=-1),
    "total": lambda x: ops.sum(x, axis=-1, keepdims=True),
    "largest": lambda x: ops.relu(backend.amax(x, -1, keepdims=True)),
}
# What each reduction leaves of the last axis.
REDUCTIONS = {"dot": (), "total": (1,), "largest": (1,)}


class Step(NamedTuple):
    """An operation on earlier steps, or a value that the formula is given.

    Attributes:
        name: The operation; or `"rows"`, for an input with a row axis; or `"shared"`,
            for one that all rows share; or `"constant"`; or `"part"`, for the slice
            of a shared input at the index `constant`.
        shape: Without the row axis.
        operands: The numbers of earlier steps.
    """

    name: str
    shape: tuple[int, ...]
    operands: tuple[int, ...] = ()
    constant: float = 0.0


@dataclasses.dataclass(frozen=True)
class Formula:
    """A pure function of tensors. `results` are numbers of steps."""

    steps: tuple[Step, ...]
    results: tuple[int, ...]

    @property
    def inputs(self) -> list[int]:
        return [i for i, x in enumerate(self.steps) if x.name in ("rows", "shared")]

    def __call__(self, *tensors: Tensor) -> Tensors:
        values = dict(zip(self.inputs, tensors, strict=True))
        for number, step in enumerate(self.steps):
            if step.name == "constant":
                values[number] = step.constant
            elif step.name == "part":
                values[number] = values[step.operands[0]][int(step.constant)]
            elif step.operands:
                operands = (values[i] for i in step.operands)
                values[number] = _OPERATIONS[step.name](*operands)
        return tuple(values[i] for i in self.results)


class _Recording:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.shared: list[Tensor] = []

    def add(self, step: Step) -> "Term":
        self.steps.append(step)
        return Term(self, len(self.steps) - 1)

    def number_of(self, value: Any) -> int:
        if isinstance(value, Term):
            return value.number
        if isinstance(value, int | float):
            return self.add(Step("constant", (), constant=float(value))).number
        self.shared.append(value)
        return self.add(Step("shared", tuple(value.shape))).number

    def apply(self, name: str, *values: Any) -> "Term":
        operands = tuple(map(self.number_of, values))
        shape = np.broadcast_shapes(*(self.steps[i].shape for i in operands))
        if name in REDUCTIONS:
            shape = (*shape[:-1], *REDUCTIONS[name])
        return self.add(Step(name, shape, operands))


def _operator(name: str, swap: bool = False) -> Callable[["Term", Any], "Term"]:
    def method(self: "Term", other: Any) -> "Term":
        return self.recording.apply(name, *((other, self) if swap else (self, other)))

    return method


class Term:
    """Stands for a tensor while a formula is recorded.

    A tensor that it meets, such as a weight, becomes an input that all rows share. In
    arithmetic, write that tensor on the right.
    """

    def __init__(self, recording: _Recording, number: int) -> None:
        self.recording, self.number = recording, number

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swap=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swap=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swap=True)

    def __neg__(self) -> "Term":
        return self * -1


def record(
    function: Function, shapes: Sequence[Sequence[int]]
) -> tuple[Formula, Tensors]:
    """Calls `function` on terms whose rows have these shapes.

    Returns:
        The formula, and the shared tensors that it takes after the rows.
    """
    recording = _Recording()
    results = function(*(recording.add(Step("rows", tuple(x))) for x in shapes))
    formula = Formula(tuple(recording.steps), tuple(x.number for x in results))
    return formula, tuple(recording.shared)


def unstack(shared: Tensor, beside: Tensor) -> Sequence[Tensor]:
    """The slices of a tensor that all rows share, for the formula of `beside`."""
    count, *shape = shared.shape
    if not isinstance(beside, Term):
        return ops.unstack(shared, count)
    whole = (beside.recording.number_of(shared),)
    parts = (Step("part", tuple(shape), whole, index) for index in range(count))
    return list(map(beside.recording.add, parts))


def _operation(name: str) -> Callable[..., Tensor]:
    def apply(*values: Any) -> Tensor:
        for value in values:
            if isinstance(value, Term):
                return value.recording.apply(name, *values)
        return _OPERATIONS[name](*values)

    return apply


minimum, maximum, relu = map(_operation, ("minimum", "maximum", "relu"))
log, sigmoid = map(_operation, ("log", "sigmoid"))
inverse_root, is_not_positive = map(_operation, ("inverse_root", "is_not_positive"))
# These reduce the last axis, and only `dot` drops it. `largest` is at least 0.
dot, total, largest = map(_operation, REDUCTIONS)


def full_like(x: Tensor, value: float) -> Tensor:
    """The value, or NaN where `x` is NaN. It gives `x` a gradient of zero.

    LiteRT's converter would make `0 * x + value` a constant of an unknown batch size,
    and then fail.
    """
    return relu(-(x * x)) + value
