"""Traces Python into LLVM's text: whole numbers, memory, branches and calls.

Arithmetic on an `Index` emits instructions, and `loop` and `when` emit branches, while
Python's own `for` and `if` unroll. An address is an `Index` too. Every function takes
and returns 64-bit integers, which C passes as it does pointers and smaller integers.
"""

import contextlib
import dataclasses
import itertools
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

# A size: an `Index` while tracing, and otherwise an `int` or a framework's scalar.
Whole: TypeAlias = Any


@dataclasses.dataclass
class _Function:
    lines: list[str] = dataclasses.field(default_factory=list)
    cells: list[str] = dataclasses.field(default_factory=list)
    types: dict[str, str] = dataclasses.field(default_factory=dict)  # of its values


class Module:
    def __init__(self) -> None:
        self.parts: dict[str, None] = {}  # an ordered set
        self.functions: list[_Function] = []  # those still being traced
        self.numbers = itertools.count()

    @property
    def source(self) -> str:
        return "\n".join(self.parts)


class _Tracing(threading.local):
    module: Module


_tracing = _Tracing()


@contextlib.contextmanager
def module() -> Iterator[Module]:
    outer, _tracing.module = getattr(_tracing, "module", Module()), Module()
    try:
        yield _tracing.module
    finally:
        _tracing.module = outer


def current() -> Module:
    return _tracing.module


def fresh(prefix: str) -> str:
    return f"{prefix}{next(current().numbers)}"


def declare(text: str) -> None:
    current().parts[text] = None


def statement(text: str) -> None:
    current().functions[-1].lines.append(text)


def emit(kind: str, instruction: str) -> str:
    """Adds an instruction whose result has the type `kind`, and names the result."""
    name, function = fresh("%v"), current().functions[-1]
    function.lines.append(f"{name} = {instruction}")
    function.types[name] = kind
    return name


def cell(kind: str) -> str:
    """A pointer to a local variable."""
    name = fresh("%c")
    current().functions[-1].cells.append(f"{name} = alloca {kind}")
    return name


class Index:
    """A whole number. Its constant part stays apart, to end up inside an address."""

    def __init__(self, name: str, offset: int = 0) -> None:
        self.name, self.offset = name, offset

    def __str__(self) -> str:
        if not self.offset:
            return self.name
        return emit("i64", f"add i64 {self.name}, {self.offset}")

    def __bool__(self) -> bool:
        raise TypeError("An index has no value while tracing. Use `when`.")

    def __add__(self, other: Whole) -> "Index":
        if isinstance(other, int):
            return Index(self.name, self.offset + other)
        name = emit("i64", f"add i64 {self.name}, {other.name}")
        return Index(name, self.offset + other.offset)

    def __mul__(self, other: Whole) -> "Index":
        if not isinstance(other, int):
            return _integer("mul", self, other)
        if other == 1:
            return self
        return Index(
            emit("i64", f"mul i64 {self.name}, {other:d}"), self.offset * other
        )

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Whole) -> "Index":
        return self + other * -1

    def __rsub__(self, other: int) -> "Index":
        return self * -1 + other

    def __floordiv__(self, other: Whole) -> "Index":
        """Neither number may be negative. The same goes for `%`."""
        return _integer("udiv", self, other)

    def __rfloordiv__(self, other: int) -> "Index":
        return _integer("udiv", other, self)

    def __mod__(self, other: Whole) -> "Index":
        return _integer("urem", self, other)


def _integer(operation: str, a: Whole, b: Whole) -> Index:
    return Index(emit("i64", f"{operation} i64 {a}, {b}"))


def choose(smaller: Whole, larger: Whole, a: Whole, b: Whole) -> Index:
    """`a if smaller < larger else b`."""
    holds = emit("i1", f"icmp slt i64 {smaller}, {larger}")
    return Index(emit("i64", f"select i1 {holds}, i64 {a}, i64 {b}"))


def least(a: Whole, b: Whole) -> Whole:
    if isinstance(a, Index) or isinstance(b, Index):
        return choose(a, b, a, b)
    return (a + b - abs(a - b)) // 2  # This works on a framework's scalars too.


def most(a: Whole, b: Whole) -> Whole:
    return a + b - least(a, b)


def distance(a: Whole, b: Whole) -> Whole:
    return most(a - b, b - a)


def divide_up(a: Whole, b: Whole) -> Whole:
    return (a + b - 1) // b


def without_bit(word: Whole, place: Whole) -> Index:
    return _integer("and", word, _integer("xor", _integer("shl", 1, place), -1))


def pointer(address: Whole) -> str:
    return emit("ptr", f"inttoptr i64 {address} to ptr")


def address_of(pointer: str) -> Index:
    return Index(emit("i64", f"ptrtoint ptr {pointer} to i64"))


def load(address: Whole, kind: str = "i64") -> Index:
    value = emit(kind, f"load {kind}, ptr {pointer(address)}")
    return Index(value if kind == "i64" else emit("i64", f"sext {kind} {value} to i64"))


def store(address: Whole, value: Whole, kind: str = "i64") -> None:
    if kind != "i64":
        value = emit(kind, f"trunc i64 {value} to {kind}")
    statement(f"store {kind} {value}, ptr {pointer(address)}")


def atomic_load(address: Whole) -> Index:
    place = pointer(address)
    return Index(emit("i64", f"load atomic i64, ptr {place} seq_cst, align 8"))


def atomic(operation: str, address: Whole, value: Whole) -> Index:
    """Applies `"add"` or `"xchg"` to a word, and gives its old value."""
    operands = f"ptr {pointer(address)}, i64 {value}"
    return Index(emit("i64", f"atomicrmw {operation} {operands} seq_cst"))


def words(values: Sequence[Whole]) -> Index:
    """The address of a local array that holds `values`."""
    address = address_of(cell(f"[{len(values)} x i64]"))
    for place, value in enumerate(values):
        store(address + 8 * place, value)
    return address


def text(message: str) -> Index:
    """The address of a C string."""
    name, data = fresh("@text"), message.encode() + b"\0"
    items = ", ".join(f"i8 {byte}" for byte in data)
    declare(f"{name} = private constant [{len(data)} x i8] [{items}]")
    return address_of(name)


class Counter:
    """A whole number that a loop can change."""

    def __init__(self, value: Whole = 0) -> None:
        self._cell = cell("i64")
        self.set(value)

    def get(self) -> Index:
        return Index(emit("i64", f"load i64, ptr {self._cell}"))

    def set(self, value: Whole) -> None:
        statement(f"store i64 {value}, ptr {self._cell}")


@contextlib.contextmanager
def when(smaller: Whole, larger: Whole) -> Iterator[None]:
    """Runs the block if `smaller < larger`."""
    holds, label = emit("i1", f"icmp slt i64 {smaller}, {larger}"), fresh("if")
    statement(f"br i1 {holds}, label %{label}, label %{label}.end\n{label}:")
    yield
    statement(f"br label %{label}.end\n{label}.end:")


@contextlib.contextmanager
def as_long_as(compared: Callable[[], tuple[Whole, Whole]]) -> Iterator[None]:
    """Repeats the block while the first of `compared()` is less than the second."""
    label = fresh("loop")
    statement(f"br label %{label}\n{label}:")
    with when(*compared()):
        yield
        statement(f"br label %{label}\n{label}.never:")


def loop(stop: Whole, *, start: Whole = 0, step: Whole = 1) -> Iterator[Index]:
    """As `range`, at run time. Its body is traced once, and must not `break`."""
    counter = Counter(start)
    with as_long_as(lambda: (counter.get(), stop)):
        index = counter.get()
        yield index
        counter.set(index + step)


def leave(result: Whole = 0) -> None:
    """Returns from the function."""
    statement(f"ret i64 {result}\n{fresh('left')}:")


@contextlib.contextmanager
def function(name: str, count: int) -> Iterator[list[Index]]:
    """Defines a function of `count` parameters. It returns 0 unless it `leave`s."""
    traced, names = _Function(), [fresh("%v") for _ in range(count)]
    traced.types |= dict.fromkeys(names, "i64")
    current().functions.append(traced)
    yield [Index(name) for name in names]
    current().functions.pop()
    parameters = ", ".join(f"i64 {name}" for name in names)
    # Without the attribute, LLVM would split each 512-bit vector in two.
    header = f'define i64 @{name}({parameters}) nounwind "min-legal-vector-width"="512"'
    declare("\n".join([header, "{", *traced.cells, *traced.lines, "ret i64 0\n}"]))


@contextlib.contextmanager
def closure(count: int) -> Iterator[tuple[Index, Index, list[Index]]]:
    """Defines a function that may read the values of the function around it.

    Yields its address, the address of a copy of those values, and its `count`
    parameters. Whoever calls it passes that second address, and then the parameters.
    """
    name, outer, values = fresh("closure"), current().functions[-1], fresh("%c")
    code, context = address_of(f"@{name}"), address_of(values)
    with function(name, 1 + count) as (own_context, *parameters):
        yield code, context, parameters
        inner = current().functions[-1]
        body, inner.lines = inner.lines, []
        used = dict.fromkeys(re.findall(r"%v\d+", "\n".join(body)))
        captured = [(x, outer.types[x]) for x in used if x not in inner.types]
        for place, (value, kind) in enumerate(captured):
            statement(f"{value} = load {kind}, ptr {pointer(own_context + 8 * place)}")
        inner.lines += body
    outer.cells.append(f"{values} = alloca [{len(captured)} x i64]")
    for place, (value, kind) in enumerate(captured):
        assert kind in ("i64", "ptr"), "A closure captures only indices and arrays."
        statement(f"store {kind} {value}, ptr {pointer(context + 8 * place)}")


def symbol(name: str) -> Index:
    """The address that `compiler.provide` gave this name."""
    declare(f"@{name} = external global i8")
    return address_of(f"@{name}")


def call(target: str | Index, *arguments: Whole) -> Index:
    """Calls the function at an address, or the one provided under a name."""
    code = pointer(symbol(target) if isinstance(target, str) else target)
    operands = ", ".join(f"i64 {x}" for x in arguments)
    return Index(emit("i64", f"call i64 {code}({operands})"))
