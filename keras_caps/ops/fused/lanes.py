"""The vector type that kernels are written in.

A kernel is a Python function that `backend.native.ir` traces. Arithmetic on `Lanes`
emits vector instructions, and a list of `Variable`s becomes a set of registers.
"""

import contextlib
import contextvars
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeAlias

from keras_caps.backend.native import ir
from keras_caps.backend.native.compiler import WIDTH
from keras_caps.backend.native.ir import Index, Whole, least

_FLOATS, _INTS, _FLAGS = (f"<{WIDTH} x {kind}>" for kind in ("float", "i32", "i1"))
_SUFFIX = f"v{WIDTH}f32"
VECTOR_BYTES = 4 * WIDTH

Number: TypeAlias = "Lanes | float"


def _emit(instruction: str) -> str:
    return ir.emit("vector", instruction)


def _intrinsic(result: str, name: str, *operands: tuple[str, Any]) -> str:
    """The text of a call to one of LLVM's own functions. Operands are (type, value)."""
    ir.declare(f"declare {result} @llvm.{name}({', '.join(x for x, _ in operands)})")
    return f"call {result} @llvm.{name}({', '.join(f'{x} {y}' for x, y in operands)})"


def _each(kind: str, values: Sequence[Any]) -> str:
    return f"<{', '.join(f'{kind} {value}' for value in values)}>"


def _spread(kind: str, scalar: str) -> str:
    vector = f"<{WIDTH} x {kind}>"
    first = _emit(f"insertelement {vector} poison, {kind} {scalar}, i32 0")
    return _emit(
        f"shufflevector {vector} {first}, {vector} poison, {_INTS} zeroinitializer"
    )


def _float(value: float) -> str:
    (single,) = struct.unpack("f", struct.pack("f", value))
    return f"0x{struct.pack('>d', single).hex()}"


def _text(value: Number) -> str:
    return str(value) if isinstance(value, Lanes) else lanes(value).name


def _binary(operation: str, swap: bool = False) -> Callable[["Lanes", Number], "Lanes"]:
    def method(self: "Lanes", other: Number) -> "Lanes":
        a, b = map(_text, (other, self) if swap else (self, other))
        return Lanes(_emit(f"{operation} {_FLOATS} {a}, {b}"))

    return method


class Lanes:
    """`WIDTH` floats. A comparison gives flags, which only `where` takes."""

    def __init__(self, name: str, factors: tuple[str, ...] = ()) -> None:
        self.name, self._factors = name, factors

    def __str__(self) -> str:
        return self.name

    def __bool__(self) -> bool:
        raise TypeError("Lanes have no value while tracing. Use `where`.")

    def __neg__(self) -> "Lanes":
        return Lanes(_emit(f"fneg {_FLOATS} {self}"))

    def __mul__(self, other: Number) -> "Lanes":
        a, b = _text(self), _text(other)
        product = _emit(f"fmul contract {_FLOATS} {a}, {b}")
        return Lanes(product, (a, b))

    def __add__(self, other: Number) -> "Lanes":
        # Left to itself, LLVM does not fuse a product into a loop's running sum.
        for product, term in (other, self), (self, other):
            if isinstance(product, Lanes) and product._factors:
                operands = ((_FLOATS, x) for x in (*product._factors, _text(term)))
                return Lanes(
                    _emit(_intrinsic(_FLOATS, f"fmuladd.{_SUFFIX}", *operands))
                )
        return _binary("fadd")(self, other)

    __radd__, __rmul__ = __add__, __mul__
    __sub__, __rsub__ = _binary("fsub contract"), _binary("fsub contract", True)
    __truediv__, __rtruediv__ = _binary("fdiv"), _binary("fdiv", True)
    __lt__, __gt__ = _binary("fcmp olt"), _binary("fcmp ogt")


class Variable(Lanes):
    """Lanes that a loop can change, by `+=` or `set`."""

    def __init__(self, value: Number = 0.0) -> None:
        super().__init__(ir.cell(_FLOATS))
        self.set(value)

    def __str__(self) -> str:
        return _emit(f"load {_FLOATS}, ptr {self.name}")

    def set(self, value: Number) -> None:
        ir.statement(f"store {_FLOATS} {_text(value)}, ptr {self.name}")

    def __iadd__(self, value: Number) -> Self:
        self.set(self + value)
        return self


def lanes(value: float) -> Lanes:
    return Lanes(_each("float", [_float(value)] * WIDTH))


def as_lanes(number: Whole) -> Lanes:
    """A whole number as a float in every lane."""
    return Lanes(_spread("float", _emit(f"sitofp i64 {number} to float")))


def lane_numbers() -> Lanes:
    return Lanes(_each("float", [_float(lane) for lane in range(WIDTH)]))


def _first_lanes(count: Whole) -> str:
    limit = _spread("i32", _emit(f"trunc i64 {least(count, WIDTH)} to i32"))
    return _emit(f"icmp slt {_INTS} {_each('i32', range(WIDTH))}, {limit}")


def where(flags: Lanes, a: Number, b: Number) -> Lanes:
    choices = f"{_FLOATS} {_text(a)}, {_FLOATS} {_text(b)}"
    return Lanes(_emit(f"select {_FLAGS} {flags}, {choices}"))


def maximum(a: Lanes, b: Number) -> Lanes:
    """The result is NaN where `a` is."""
    return where(a < b, b, a)


def shuffle(a: Lanes, b: Lanes, order: Sequence[int]) -> Lanes:
    """Picks from the lanes of `a` followed by those of `b`."""
    picks = f"{_INTS} {_each('i32', order)}"
    return Lanes(_emit(f"shufflevector {_FLOATS} {a}, {_FLOATS} {b}, {picks}"))


def swapped(x: Lanes, distance: int) -> Lanes:
    """Exchanges the lanes that are `distance`, a power of two, apart."""
    return shuffle(x, x, [lane ^ distance for lane in range(WIDTH)])


def sum_of_lanes(x: Lanes) -> Lanes:
    """The sum, in every lane."""
    for shift in range(WIDTH.bit_length() - 1):
        x = x + swapped(x, 1 << shift)
    return x


def sqrt(x: Lanes) -> Lanes:
    return Lanes(_emit(_intrinsic(_FLOATS, f"sqrt.{_SUFFIX}", (_FLOATS, str(x)))))


def on_bits(x: Lanes, *steps: tuple[str, int]) -> Lanes:
    """Applies integer instructions, such as `("shl", 23)`, to each float's bits."""
    bits = _emit(f"bitcast {_FLOATS} {x} to {_INTS}")
    for operation, value in steps:
        bits = _emit(f"{operation} {_INTS} {bits}, {_each('i32', [value] * WIDTH)}")
    return Lanes(_emit(f"bitcast {_INTS} {bits} to {_FLOATS}"))


class Array:
    """Memory with a stride, in items, for each axis. Fewer indices give a view.

    An item of the kind `"lanes"` is a vector. One of the kind `"float"` is a single
    number, which is read into every lane.
    """

    def __init__(self, pointer: str, kind: str, strides: Sequence[Whole] = (1,)):
        self.pointer, self.kind, self.strides = pointer, kind, tuple(strides)

    @classmethod
    def of(cls, address: Whole, kind: str = "float") -> "Array":
        return cls(ir.pointer(address), kind)

    @property
    def address(self) -> Index:
        return ir.address_of(self.pointer)

    def shaped(self, *inner: Whole, kind: str | None = None) -> "Array":
        """The same memory, as any number of rows of shape `inner`."""
        strides: list[Whole] = [1]
        for size in reversed(inner):
            strides.insert(0, strides[0] * size)
        return Array(self.pointer, kind or self.kind, strides)

    def at(self, *indices: Whole) -> "Array":
        """The view that starts there, with all its axes."""
        terms = zip(indices, self.strides[: len(indices)], strict=True)
        place: Any = sum(index * stride for index, stride in terms)
        steps = (place,) if isinstance(place, int) else (place.name, place.offset)
        item, pointer = _FLOATS if self.kind == "lanes" else self.kind, self.pointer
        for step in filter(None, steps):
            pointer = ir.emit("ptr", f"getelementptr {item}, ptr {pointer}, i64 {step}")
        return Array(pointer, self.kind, self.strides)

    def across(self, index: Whole) -> "Array":
        """As `[:, index]`."""
        first, _, *rest = self.strides
        return Array(self.at(0, index).pointer, self.kind, (first, *rest))

    def flipped(self) -> "Array":
        return Array(self.pointer, self.kind, self.strides[::-1])

    def __getitem__(self, key: Any) -> Any:
        indices = key if isinstance(key, tuple) else (key,)
        pointer = self.at(*indices).pointer
        if len(indices) < len(self.strides):
            return Array(pointer, self.kind, self.strides[len(indices) :])
        if self.kind == "lanes":
            return Lanes(_emit(f"load {_FLOATS}, ptr {pointer}, align 4"))
        return Lanes(_spread("float", _emit(f"load float, ptr {pointer}")))

    def __setitem__(self, key: Any, value: Number) -> None:
        indices = key if isinstance(key, tuple) else (key,)
        assert self.kind == "lanes" and len(indices) == len(self.strides)
        self.at(*indices).write(value)

    def read(self, count: Whole = WIDTH) -> Lanes:
        """The first floats as lanes, with zeros past `count`."""
        if isinstance(count, int) and count >= WIDTH:
            return Lanes(_emit(f"load {_FLOATS}, ptr {self.pointer}, align 4"))
        mask, zeros = (_FLAGS, _first_lanes(count)), (_FLOATS, "zeroinitializer")
        operands = ("ptr", self.pointer), ("i32", 4), mask, zeros
        return Lanes(_emit(_intrinsic(_FLOATS, f"masked.load.{_SUFFIX}.p0", *operands)))

    def write(self, value: Number, count: Whole = WIDTH) -> None:
        """Writes the first `count` lanes as floats."""
        kind, text = _FLOATS, _text(value)
        if not isinstance(count, int):
            mask = _FLAGS, _first_lanes(count)
            operands = (kind, text), ("ptr", self.pointer), ("i32", 4), mask
            ir.statement(_intrinsic("void", f"masked.store.{_SUFFIX}.p0", *operands))
            return
        if count < WIDTH:  # A few narrow stores are faster than a masked one.
            picks = f"<{count} x i32> {_each('i32', range(count))}"
            text = _emit(f"shufflevector {kind} {text}, {kind} poison, {picks}")
            kind = f"<{count} x float>"
        ir.statement(f"store {kind} {text}, ptr {self.pointer}, align 4")

    def prefetch(self) -> None:
        """Starts to fetch the first item into the second cache. It never faults."""
        hints = ("i32", 0), ("i32", 2), ("i32", 1)
        ir.statement(_intrinsic("void", "prefetch.p0", ("ptr", self.pointer), *hints))


def chosen(smaller: Whole, larger: Whole, a: Array, b: Array) -> Array:
    """`a if smaller < larger else b`, for arrays of one kind and the same strides."""
    address = ir.choose(smaller, larger, a.address, b.address)
    return Array(ir.pointer(address), a.kind, a.strides)


class Arena:
    """Hands out arrays. With no memory, it only adds up their `size`, in vectors."""

    def __init__(self, memory: Array | None = None) -> None:
        self.memory = memory and memory.shaped(kind="lanes")
        self.size: Whole = 0

    def __call__(self, *shape: Whole) -> Any:
        """An array of lanes."""
        start = self.size
        # A transpose handles `WIDTH` vectors at once, and so may run over the end.
        self.size = start + math.prod(shape) + WIDTH
        return self.memory and self.memory.at(start).shaped(*shape[1:])

    def floats(self, *shape: Whole) -> Any:
        vectors = self(ir.divide_up(math.prod(shape), WIDTH))
        return vectors and vectors.shaped(*shape[1:], kind="float")


_scratch: contextvars.ContextVar[Arena] = contextvars.ContextVar("scratch")


@contextlib.contextmanager
def scratch_in(memory: Array) -> Iterator[Arena]:
    token = _scratch.set(Arena(memory))
    yield _scratch.get()
    _scratch.reset(token)


def scratch(*shape: int) -> Array:
    """Lanes that are the running task's own, and that hold anything at first."""
    return _scratch.get()(*shape)


def constants(values: Sequence[float]) -> Array:
    name, items = ir.fresh("@floats"), ", ".join(f"float {_float(x)}" for x in values)
    ir.declare(f"{name} = private constant [{len(values)} x float] [{items}]")
    return Array(name, "float")
