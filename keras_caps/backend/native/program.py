"""A kernel as the frameworks get it: one function from arrays to arrays."""

import ctypes
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_caps.backend.native import compiler, ir, memory, threads
from keras_caps.backend.native.ir import Index, Whole

Shape = tuple[Whole, ...]
OUT_OF_MEMORY = "A routing kernel could not allocate its memory."


class Buffer(NamedTuple):
    """A contiguous array of 32-bit items, in row-major order."""

    address: Index
    shape: Shape


def mismatch(shapes: Sequence[Shape], expected: Sequence[Shape]) -> Whole:
    """A number that is positive unless they agree. An expected None is any size."""
    pairs = (zip(*pair, strict=True) for pair in zip(shapes, expected, strict=True))
    return sum(ir.distance(a, b) for a, b in itertools.chain(*pairs) if b is not None)


class Program:
    """A subclass is hashable, and equal only to one that traces the same code.

    Only the ranks of the arrays are compiled in, so their sizes may be unknown until
    the program runs. `errors` and `output_shapes` are traced too, or called on ints.

    Attributes:
        handed_on: So many of the first inputs are results too, before the outputs. The
            framework hands them on with no copy.
    """

    @property
    def handed_on(self) -> int:
        return 0

    @property
    def inputs(self) -> list[tuple[int, str]]:
        """The rank and dtype of each."""
        raise NotImplementedError

    @property
    def output_dtypes(self) -> list[str]:
        raise NotImplementedError

    def errors(self, shapes: Sequence[Shape]) -> Iterator[tuple[Whole, str]]:
        """Pairs of a number, which is positive if the shapes are wrong, and why."""
        return iter(())

    def output_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        raise NotImplementedError

    def float_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        """Those of the outputs that hold floats, which are the first."""
        return self.output_shapes(shapes)[: self.output_dtypes.count("float32")]

    def trace(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        """Emits the code. It calls `ir.leave(1)` if it finds no memory."""
        raise NotImplementedError

    @property
    def name(self) -> str:
        """Compiles the program. Its name is the same in every process."""
        return _compiled(self).name

    def call(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> Index:
        """Emits a call, which gives 0, or 1 if the program found no memory."""
        words = [x for array in (*inputs, *outputs) for x in (array[0], *array[1])]
        return ir.call(self.name, ir.words(words))

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        """Runs on NumPy arrays, for a framework that runs op by op from Python."""
        inputs = [
            np.asarray(x, dtype, order="C")
            for x, (_, dtype) in zip(arrays, self.inputs, strict=True)
        ]
        shapes = checked_shapes(self, tuple(x.shape for x in inputs))
        outputs = list(map(memory.empty, shapes, self.output_dtypes))
        words = [x for y in (*inputs, *outputs) for x in (y.ctypes.data, *y.shape)]
        arguments = (ctypes.c_int64 * len(words))(*words)
        if _compiled(self).function(ctypes.addressof(arguments)):
            raise MemoryError(OUT_OF_MEMORY)
        return outputs


@functools.lru_cache(maxsize=256)
def checked_shapes(program: Program, shapes: tuple[Shape, ...]) -> list[Shape]:
    """The outputs' shapes, for inputs whose sizes are all known."""
    if [len(shape) for shape in shapes] != [rank for rank, _ in program.inputs]:
        raise ValueError(f"Expected {program.inputs}. Received: shapes={shapes}")
    for wrong, message in program.errors(shapes):
        if wrong > 0:
            raise ValueError(f"{message} Received: shapes={shapes}")
    return program.output_shapes(shapes)


@compiler.once
def _counter() -> Any:
    return compiler.shared_words("keras_caps_calls", 1)


def calls() -> int:
    """How many programs this process has run. Python sees none of them otherwise."""
    return int(_counter()[0])


class _Compiled(NamedTuple):
    name: str
    function: Callable[[int], int]


@compiler.once
def _compiled(program: Program) -> _Compiled:
    _counter()
    with ir.module() as module, ir.function("run", 1) as (arguments,):
        ir.atomic("add", ir.symbol("keras_caps_calls"), 1)
        words = (ir.load(arguments + 8 * place) for place in itertools.count())

        def buffer(rank: int) -> Buffer:
            return Buffer(next(words), tuple(itertools.islice(words, rank)))

        inputs = [buffer(rank) for rank, _ in program.inputs]
        shapes = program.output_shapes([x.shape for x in inputs])
        program.trace(inputs, [buffer(len(shape)) for shape in shapes])
    source = module.source
    # Two programs may share their code and still differ in their outputs' shapes.
    identity = f"{program!r}\n{source}".encode()
    name = f"keras_caps_{hashlib.sha256(identity).hexdigest()[:24]}"
    (address,) = compiler.load(source, "run")
    compiler.provide(name, address)
    return _Compiled(name, compiler.from_python(address, 1))


class _Numbering(Program):
    """Adds to each whole number its place. It tries every part of the runtime."""

    inputs, output_dtypes = [(1, "int32")], ["int32"]

    def __repr__(self) -> str:
        return "numbering"

    def output_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return list(shapes)

    def trace(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        memory.release(memory.acquire(64))
        for place, _ in threads.parallel(
            inputs[0].shape[0], ir.least(threads.wanted(), 1)
        ):
            value = ir.load(inputs[0].address + 4 * place, "i32")
            ir.store(outputs[0].address + 4 * place, value + place, "i32")


_NUMBERING = _Numbering()


def probe(run: Callable = lambda program, x: program(x)) -> None:
    """Raises an error unless `run(program, array)` gives a small program's results."""
    (result,) = run(_NUMBERING, np.full(3, 5, "int32"))
    if np.asarray(result).tolist() != [5, 6, 7]:
        raise RuntimeError(f"A trial kernel gave {result}.")
