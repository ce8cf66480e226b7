"""Makes every layer's inputs into rows of children, and takes their gradient back.

A kernel only knows poses `[rows, children, child_dim]`, or votes
`[rows, parents, children, dim]`, and activations `[rows, children]`.
"""

import math
from collections.abc import Iterator, Sequence

from keras_caps.backend.native import ir
from keras_caps.backend.native.ir import Index, Whole, loop, most, when
from keras_caps.backend.native.program import Shape
from keras_caps.ops.fused import blocks
from keras_caps.ops.fused.functions import exp
from keras_caps.ops.fused.lanes import Arena, Array, Variable, as_lanes, maximum
from keras_caps.ops.fused.team import Team
from keras_caps.ops.geometry import Window

Capsules = tuple[Array, Array]  # the poses and the activations, each flat


def _unravel(index: Whole, shape: Sequence[Whole]) -> list[Whole]:
    """The coordinates of a flat index. `shape` leaves out the first axis."""
    coordinates: list[Whole] = []
    for size in reversed(shape):
        coordinates.insert(0, index % size)
        index = index // size
    return [index, *coordinates]


class Rows:
    """A dense or a class layer, whose inputs are rows already.

    Args:
        shape: Of the layer's activations, `[batch, *grid, types]`.
    """

    def __init__(self, shape: Shape) -> None:
        self.batch, *self.grid, self.types = shape
        self.count, self.children = self.batch, math.prod(shape[1:])
        self.together: Whole = 1  # see `Layout`

    def lay_out(self, new: Arena, given: Capsules) -> Capsules:
        """The arrays of the rows, which are `given` itself where no copy is needed."""
        return given

    def gather(self, team: Team, given: Capsules, rows: Capsules) -> None:
        """Fills the arrays of `lay_out`."""

    def scatter(self, team: Team, grad_rows: Capsules, grad_given: Capsules) -> None:
        """Takes the rows' gradient to that of the layer's inputs."""

    def place(self, team: Team, coordinates: Array) -> None:
        """Fills `[children, axes]` with each child's centre, from 0 to 1."""
        for child in team.each(self.children):
            _, *position = _unravel(child // self.types, self.grid)
            for axis, (index, size) in enumerate(zip(position, self.grid, strict=True)):
                centre = (as_lanes(index) + 0.5) / as_lanes(size)
                coordinates.at(child, axis).write(centre, 1)


class ParentRows(Rows):
    """Given votes for parents that do not depend on each other: each is a row."""

    def __init__(self, shape: Shape, parents: int) -> None:
        super().__init__(shape)
        self.parents, self.count = parents, self.batch * parents

    def lay_out(self, new: Arena, given: Capsules) -> Capsules:
        return given[0], new.floats(self.count * self.children)

    def gather(self, team: Team, given: Capsules, rows: Capsules) -> None:
        source, out = (x[1].shaped(self.children) for x in (given, rows))
        for row in team.each(self.count):
            for at, size in blocks.spans(self.children):
                out.at(row, at).write(
                    source.at(row // self.parents, at).read(size), size
                )

    def scatter(self, team: Team, grad_rows: Capsules, grad_given: Capsules) -> None:
        source = grad_rows[1].shaped(self.parents, self.children)
        for example in team.each(self.batch):
            for at, size in blocks.spans(self.children):
                total = Variable()
                for p in loop(self.parents):
                    total += source.at(example, p, at).read(size)
                grad_given[1].shaped(self.children).at(example, at).write(total, size)


class WindowRows(Rows):
    """A convolution: each window is a row, with a copy of its children."""

    def __init__(self, shape: Shape, window: Window, child_dim: int) -> None:
        super().__init__(shape)
        self.window, self._floats = window, (self.types * child_dim, self.types)
        self._padded = [n + sum(window.margins(i)) for i, n in enumerate(self.grid)]
        self._outputs = [
            ir.divide_up(most(size - window.reach(axis), 0), window.strides[axis])
            for axis, size in enumerate(self._padded)
        ]
        self._offsets = math.prod(window.kernel_size)
        self._windows = math.prod(self._outputs)
        self.count = self.batch * self._windows
        self.children = self._offsets * self.types
        self.together = self._windows if window.shares_children else 1

    def lay_out(self, new: Arena, given: Capsules) -> Capsules:
        pose, activation = (
            new.floats(self.count * self._offsets * n) for n in self._floats
        )
        return pose, activation

    def gather(self, team: Team, given: Capsules, rows: Capsules) -> None:
        window = self.window
        for slot in team.each(self.count * self._offsets):
            row, *offset = _unravel(slot, window.kernel_size)
            place, *output = _unravel(row, self._outputs)
            is_inside: Whole = 1
            for axis, size in enumerate(self.grid):
                index = output[axis] * window.strides[axis] - window.margins(axis)[0]
                index += offset[axis] * window.dilation_rate[axis]
                is_inside = ir.choose(
                    -1, index, ir.choose(index, size, is_inside, 0), 0
                )
                place = place * size + index
            for source, out, floats in zip(given, rows, self._floats, strict=True):
                for at, size in blocks.spans(floats):
                    # In the margins no float is read, which gives zeros.
                    values = source.at(place * floats + at).read(is_inside * size)
                    out.at(slot * floats + at).write(values, size)

    def _slots(
        self, row: Whole, position: Sequence[Whole], offset: Whole = 0
    ) -> Iterator[Whole]:
        """Yields `row * offsets + offset` for each window that holds a position.

        The position counts the margins, and `row` is at first its example.
        """
        if not position:
            yield row * self._offsets + offset
            return
        window, axis = self.window, self.window.rank - len(position)
        size, stride = window.kernel_size[axis], window.strides[axis]
        for k in loop(size):
            start = position[0] - k * window.dilation_rate[axis]
            end = self._outputs[axis] * stride
            with when(-1, start), when(start, end), when(start % stride, 1):
                output = row * self._outputs[axis] + start // stride
                yield from self._slots(output, position[1:], offset * size + k)

    def scatter(self, team: Team, grad_rows: Capsules, grad_given: Capsules) -> None:
        for place in team.each(self.batch * math.prod(self.grid)):
            example, *position = _unravel(place, self.grid)
            position = [x + self.window.margins(i)[0] for i, x in enumerate(position)]
            arrays = zip(grad_rows, grad_given, self._floats, strict=True)
            for source, out, floats in arrays:
                for at, size in blocks.spans(floats):
                    total = Variable()
                    for slot in self._slots(example, position):
                        total += source.at(slot * floats + at).read(size)
                    out.at(place * floats + at).write(total, size)

    def exchange(self, team: Team, numbers: Array, rows: Index, softmax: bool) -> None:
        """Combines the numbers `[rows, children]` that are about the same child.

        Each is replaced by its softmax among them, or else by their sum.
        """
        positions = rows // most(self._windows, 1) * math.prod(self._padded)
        for place in team.each(positions):
            example, *position = _unravel(place, self._padded)
            for at, size in blocks.spans(self.types):

                def peers() -> Iterator[Array]:
                    for slot in self._slots(example, position):
                        yield numbers.shaped(self.types).at(slot, at)

                top, total = Variable(float("-inf")), Variable()
                for peer in peers() if softmax else ():
                    top.set(maximum(top, peer.read(size)))
                for peer in peers():
                    total += exp(peer.read(size) - top) if softmax else peer.read(size)
                for peer in peers():
                    peer.write(
                        exp(peer.read(size) - top) / total if softmax else total, size
                    )
