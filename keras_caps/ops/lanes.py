"""The vector type that kernels are written in.

A kernel is a Python function that is traced once, into LLVM's text. Arithmetic on
`Lanes` and `Index` emits instructions, `loop` and `when` emit branches, and Python's
own `for` and `if` unroll. A list of `Variable`s is thus a set of registers.
"""

import contextlib
import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Self, TypeAlias

from keras_caps.ops.fused.compiler import IS_X86, WIDTH

_FLOATS, _INTS, _FLAGS = (f"<{WIDTH} x {kind}>" for kind in ("float", "i32", "i1"))
_SUFFIX = f"v{WIDTH}f32"
_DECLARATIONS = f"""
declare {_FLOATS} @llvm.sqrt.{_SUFFIX}({_FLOATS})
declare {_FLOATS} @llvm.fmuladd.{_SUFFIX}({_FLOATS}, {_FLOATS}, {_FLOATS})
declare {_FLOATS} @llvm.masked.load.{_SUFFIX}.p0(ptr, i32, {_FLAGS}, {_FLOATS})
declare void @llvm.masked.store.{_SUFFIX}.p0({_FLOATS}, ptr, i32, {_FLAGS})
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)
"""

Whole: TypeAlias = "Index | int"
Number: TypeAlias = "Lanes | float"

# The kernel being traced. `fused.launch` lets one thread trace at a time.
_now = SimpleNamespace()


def _emit(instruction: str) -> str:
    name = f"%v{len(_now.lines)}"
    _now.lines.append(f"{name} = {instruction}")
    return name


def _cell(kind: str) -> str:
    name = f"%c{len(_now.cells)}"
    _now.cells.append(f"{name} = alloca {kind}")
    return name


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


class Index:
    """A whole number. Its constant part stays apart, to end up inside an address."""

    def __init__(self, name: str, offset: int = 0) -> None:
        self.name, self.offset = name, offset

    def __str__(self) -> str:
        return (
            _emit(f"add i64 {self.name}, {self.offset}") if self.offset else self.name
        )

    def __add__(self, other: Whole) -> "Index":
        if isinstance(other, int):
            return Index(self.name, self.offset + other)
        name = _emit(f"add i64 {self.name}, {other.name}")
        return Index(name, self.offset + other.offset)

    def __mul__(self, other: Whole) -> "Index":
        if isinstance(other, int):
            return Index(_emit(f"mul i64 {self.name}, {other}"), self.offset * other)
        return Index(_emit(f"mul i64 {self}, {other}"))

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Whole) -> "Index":
        return self + other * -1

    def __rsub__(self, other: int) -> "Index":
        return self * -1 + other

    def __floordiv__(self, other: Whole) -> "Index":
        return Index(_emit(f"udiv i64 {self}, {other}"))

    def __mod__(self, other: Whole) -> "Index":
        return Index(_emit(f"urem i64 {self}, {other}"))


def least(a: Whole, b: Whole) -> Whole:
    if isinstance(a, int) and isinstance(b, int):
        return min(a, b)
    first, second = str(a), str(b)
    is_less = _emit(f"icmp slt i64 {first}, {second}")
    return Index(_emit(f"select i1 {is_less}, i64 {first}, i64 {second}"))


def _binary(operation: str, swap: bool = False) -> Callable[["Lanes", Number], "Lanes"]:
    def method(self: "Lanes", other: Number) -> "Lanes":
        a, b = map(_text, (other, self) if swap else (self, other))
        return Lanes(_emit(f"{operation} {_FLOATS} {a}, {b}"))

    return method


class Lanes:
    """`WIDTH` floats. A comparison gives flags, which are for `where` alone."""

    def __init__(self, name: str, factors: str | None = None) -> None:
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
        return Lanes(product, f"{_FLOATS} {a}, {_FLOATS} {b}")

    def __add__(self, other: Number) -> "Lanes":
        # Left to itself, LLVM does not fuse a product into a loop's running sum.
        for product, term in (other, self), (self, other):
            if isinstance(product, Lanes) and product._factors:
                operands = f"{product._factors}, {_FLOATS} {_text(term)}"
                return Lanes(
                    _emit(f"call {_FLOATS} @llvm.fmuladd.{_SUFFIX}({operands})")
                )
        return _binary("fadd")(self, other)

    __radd__, __rmul__ = __add__, __mul__
    __sub__, __rsub__ = _binary("fsub contract"), _binary("fsub contract", True)
    __truediv__, __rtruediv__ = _binary("fdiv"), _binary("fdiv", True)
    __lt__, __gt__ = _binary("fcmp olt"), _binary("fcmp ogt")


class Variable(Lanes):
    """Lanes that a loop can change, by `+=` or `set`."""

    def __init__(self, value: Number = 0.0) -> None:
        super().__init__(_cell(_FLOATS))
        self.set(value)

    def __str__(self) -> str:
        return _emit(f"load {_FLOATS}, ptr {self.name}")

    def set(self, value: Number) -> None:
        _now.lines.append(f"store {_FLOATS} {_text(value)}, ptr {self.name}")

    def __iadd__(self, value: Number) -> Self:
        self.set(self + value)
        return self


def lanes(value: float) -> Lanes:
    return Lanes(_each("float", [_float(value)] * WIDTH))


def _first_lanes(count: Whole) -> str:
    limit = _spread("i32", _emit(f"trunc i64 {least(count, WIDTH)} to i32"))
    return _emit(f"icmp slt {_INTS} {_each('i32', range(WIDTH))}, {limit}")


def keep_first(count: Whole, x: Lanes, others: Number = 0) -> Lanes:
    return where(Lanes(_first_lanes(count)), x, others)


def where(flags: Lanes, a: Number, b: Number) -> Lanes:
    choices = f"{_FLOATS} {_text(a)}, {_FLOATS} {_text(b)}"
    return Lanes(_emit(f"select {_FLAGS} {flags}, {choices}"))


def maximum(a: Lanes, b: Number) -> Lanes:
    """It is NaN where `a` is."""
    return where(a < b, b, a)


def shuffle(a: Lanes, b: Lanes, order: Sequence[int]) -> Lanes:
    """Picks from the lanes of `a` followed by those of `b`."""
    picks = f"{_INTS} {_each('i32', order)}"
    return Lanes(_emit(f"shufflevector {_FLOATS} {a}, {_FLOATS} {b}, {picks}"))


def across_lanes(x: Lanes, combine: Callable[[Lanes, Lanes], Lanes]) -> Lanes:
    """Reduces the lanes, and gives the result in each."""
    for shift in range(WIDTH.bit_length() - 1):
        x = combine(x, shuffle(x, x, [lane ^ (1 << shift) for lane in range(WIDTH)]))
    return x


def sqrt(x: Lanes) -> Lanes:
    return Lanes(_emit(f"call {_FLOATS} @llvm.sqrt.{_SUFFIX}({_FLOATS} {x})"))


def on_bits(x: Lanes, *steps: tuple[str, int]) -> Lanes:
    """Applies integer instructions, such as `("shl", 23)`, to each float's bits."""
    bits = _emit(f"bitcast {_FLOATS} {x} to {_INTS}")
    for operation, value in steps:
        bits = _emit(f"{operation} {_INTS} {bits}, {_each('i32', [value] * WIDTH)}")
    return Lanes(_emit(f"bitcast {_INTS} {bits} to {_FLOATS}"))


class Array:
    """Memory with a stride, in items, for each axis. Fewer indices give a view.

    An item of `"lanes"` is a vector. One of `"float"` is read into every lane, and
    one of `"i64"` is an `Index`.
    """

    def __init__(self, pointer: str, kind: str, strides: Sequence[Whole] = (1,)):
        self.pointer, self.kind, self.strides = pointer, kind, tuple(strides)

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
            pointer = _emit(f"getelementptr {item}, ptr {pointer}, i64 {step}")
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
        scalar = _emit(f"load {self.kind}, ptr {pointer}")
        return Index(scalar) if self.kind == "i64" else Lanes(_spread("float", scalar))

    def __setitem__(self, key: Any, value: Number) -> None:
        indices = key if isinstance(key, tuple) else (key,)
        assert self.kind == "lanes" and len(indices) == len(self.strides)
        self.at(*indices).write(value)

    def read(self, count: Whole = WIDTH) -> Lanes:
        """The first floats as lanes, with zeros past `count`."""
        if isinstance(count, int) and count >= WIDTH:
            return Lanes(_emit(f"load {_FLOATS}, ptr {self.pointer}, align 4"))
        rest = f"i32 4, {_FLAGS} {_first_lanes(count)}, {_FLOATS} zeroinitializer"
        load = f"call {_FLOATS} @llvm.masked.load.{_SUFFIX}.p0"
        return Lanes(_emit(f"{load}(ptr {self.pointer}, {rest})"))

    def write(self, value: Number, count: Whole = WIDTH) -> None:
        what = f"{_FLOATS} {_text(value)}, ptr {self.pointer}"
        if isinstance(count, int) and count >= WIDTH:
            _now.lines.append(f"store {what}, align 4")
            return
        rest = f"i32 4, {_FLAGS} {_first_lanes(count)}"
        _now.lines.append(f"call void @llvm.masked.store.{_SUFFIX}.p0({what}, {rest})")

    def prefetch(self) -> None:
        """Starts to fetch the first item into the second cache. It never faults."""
        hint = "i32 0, i32 2, i32 1"
        _now.lines.append(f"call void @llvm.prefetch.p0(ptr {self.pointer}, {hint})")


class Arena:
    """Hands out arrays of lanes. With no memory, it only adds up their `size`."""

    def __init__(self, memory: Array | None = None) -> None:
        self.memory = memory and memory.shaped(kind="lanes")
        self.size: Any = 0

    def __call__(self, *shape: Whole) -> Any:
        start = self.size
        # A transpose may run over the end, by up to a block.
        self.size = start + math.prod(shape) + WIDTH
        return self.memory and self.memory.at(start).shaped(*shape[1:])


def scratch(*shape: int) -> Array:
    """Lanes of the running thread's own, which hold anything at first."""
    return _now.scratch(*shape)


def constants(values: Sequence[float]) -> Array:
    name = f"@constants{len(_now.constants)}"
    items = ", ".join(f"float {_float(value)}" for value in values)
    _now.constants.append(
        f"{name} = private constant [{len(values)} x float] [{items}]"
    )
    return Array(name, "float")


@contextlib.contextmanager
def when(smaller: Whole, larger: Whole) -> Iterator[None]:
    """Runs the block if `smaller < larger`."""
    holds, label = _emit(f"icmp slt i64 {smaller}, {larger}"), f"b{len(_now.lines)}"
    _now.lines.append(f"br i1 {holds}, label %{label}, label %{label}.end\n{label}:")
    yield
    _now.lines.append(f"br label %{label}.end\n{label}.end:")


def loop(stop: Whole, *, start: Whole = 0, step: int = 1) -> Iterator[Index]:
    """As `range`, at run time. Its body is traced once, and must not `break`."""
    counter, end = _cell("i64"), Index(str(stop))
    label = f"l{len(_now.cells)}"
    _now.lines.append(f"store i64 {start}, ptr {counter}\nbr label %{label}\n{label}:")
    index = Index(_emit(f"load i64, ptr {counter}"))
    with when(index, end):
        yield index
        _now.lines.append(f"store i64 {index + step}, ptr {counter}")
        _now.lines.append(f"br label %{label}\n{label}.never:")


@contextlib.contextmanager
def _without_denormals() -> Iterator[None]:
    # They are slow on x86, and TensorFlow's threads flush them where ours would not.
    if not IS_X86:
        yield
        return
    saved, flushing = _cell("i32"), _cell("i32")
    _now.lines.append(f"call void @llvm.x86.sse.stmxcsr(ptr {saved})")
    _now.lines.append(f"store i32 {0x9FC0}, ptr {flushing}")
    _now.lines.append(f"call void @llvm.x86.sse.ldmxcsr(ptr {flushing})")
    yield
    _now.lines.append(f"call void @llvm.x86.sse.ldmxcsr(ptr {saved})")


def trace(
    body: Callable[[Index, Any], None], kinds: Mapping[str, str]
) -> tuple[str, int]:
    """The source that runs `body(task, arguments)` for some tasks; its scratch floats.

    An argument's kind is that of an `Array`, or `"index"`.
    """
    _now.lines, _now.cells, _now.constants = [], [], []
    _now.scratch = Arena(Array("%scratch", "lanes"))
    arguments, words = SimpleNamespace(), Array("%words", "i64")
    for place, (name, kind) in enumerate(kinds.items()):
        value = words[place]
        if kind != "index":
            value = Array(_emit(f"inttoptr i64 {value} to ptr"), kind)
        setattr(arguments, name, value)
    with _without_denormals():
        for task in loop(Index("%stop"), start=Index("%start")):
            body(task, arguments)
    header = (
        "define void @kernel(i64 %start, i64 %stop, ptr %words, ptr %scratch) nounwind "
        f'"min-legal-vector-width"="{32 * WIDTH}" {{'
    )
    parts = [_DECLARATIONS, *_now.constants, header, *_now.cells, *_now.lines]
    return "\n".join([*parts, "ret void\n}"]), _now.scratch.size * WIDTH
