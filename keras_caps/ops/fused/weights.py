"""Which lanes of a step have which child's weights."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from keras_caps.backend.native import ir
from keras_caps.backend.native.compiler import WIDTH
from keras_caps.backend.native.ir import Whole, loop, when
from keras_caps.ops.fused.lanes import Array, Lanes, as_lanes, lane_numbers, where

if TYPE_CHECKING:
    from keras_caps.ops.fused.call import Call


class Run(NamedTuple):
    """Lanes that have the same weights. Each weight and its gradient is flat."""

    start: Whole
    stop: Whole
    weights: list[Array]
    gradients: list[Array]

    def flags(self) -> Lanes:
        """For `where`: whether each lane is in the run."""
        numbers = lane_numbers()
        return where(numbers < as_lanes(self.start), WIDTH, numbers) < as_lanes(
            self.stop
        )


class StepWeights:
    """The arrays `Call.by_child[number]` for one step.

    Attributes:
        run_count: 1 if all lanes have the same weights, and otherwise the slices.
    """

    def __init__(
        self, call: "Call", numbers: Sequence[int], step: Whole, copy: Whole
    ) -> None:
        self._call, self._numbers, self._step, self._copy = call, numbers, step, copy
        layout = call.layout
        self.run_count = ir.choose(layout.steps % call.weight_rows, 1, 1, layout.slices)

    def runs(self, only_real: bool) -> Iterator[Run]:
        """With `only_real`, it leaves out slices that have run out of children."""
        call, size = self._call, WIDTH // self.run_count
        for number in loop(self.run_count):
            child = number * call.layout.steps + self._step
            with when(child if only_real else -1, call.layout.children):
                row = child % call.weight_rows
                weights = [call.by_child[i][row] for i in self._numbers]
                gradients = [
                    call.grad_by_child[i][self._copy, row]
                    for i in (self._numbers if call.grads else ())
                ]
                yield Run(number * size, (number + 1) * size, weights, gradients)
