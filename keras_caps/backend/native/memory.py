"""Large arrays, in memory that the last step has finished with.

Fresh pages from the system can cost more than all the routing that fills them.
"""

import ctypes
import math
import mmap
import os
import weakref
from collections.abc import Callable

import numpy as np

from keras_caps.backend.native import compiler, ir
from keras_caps.backend.native.ir import Counter, Index, Whole, load, store, when

# The system's allocator reuses smaller arrays by itself.
_FEWEST_BYTES = 2**17
MOST_IDLE_BYTES = 2**29
_MOST_IDLE_ARRAYS = 64
# From this size, the GNU C library takes fresh pages from the system for every array.
_ALWAYS_FRESH_BYTES = 2**25
# The words before an array: its size, the allocator's own address, and, while it is
# idle, the next idle array.
_SIZE, _ORIGIN, _NEXT = -8, -16, -24
# The shared words: a lock, and the array that became idle last.
_STATE, _LOCK, _LATEST = "keras_caps_idle", 0, 8


def acquire(size: Whole) -> Index:
    """The address of `size` bytes that start on a cache line, or 0."""
    _runtime()
    return ir.call("keras_caps_acquire", size)


def release(address: Whole) -> None:
    ir.call("keras_caps_release", address)


def prefer_huge_pages(address: Index, size: Whole) -> None:
    """For a large array that a framework has just allocated, and not yet written.

    Linux then fills it with a few page faults, where it would take thousands.
    """
    if hasattr(mmap, "MADV_HUGEPAGE"):
        compiler.provide_from(ctypes.CDLL(None), "madvise")
        with when(_ALWAYS_FRESH_BYTES - 1, size):
            first_page = (address // mmap.PAGESIZE + 1) * mmap.PAGESIZE
            ir.call("madvise", first_page, size - mmap.PAGESIZE, mmap.MADV_HUGEPAGE)


def _define_acquire() -> None:
    with ir.function("keras_caps_acquire", 1) as (size,):
        state = ir.symbol(_STATE)
        with when(_FEWEST_BYTES, size):
            ir.call("PyThread_acquire_lock", load(state + _LOCK), 1)
            link = Counter(state + _LATEST)
            with ir.as_long_as(lambda: (0, load(link.get()))):
                array = load(link.get())
                spare = load(array + _SIZE) - size
                with when(-1, spare), when(spare, size // 4):
                    store(link.get(), load(array + _NEXT))
                    ir.call("PyThread_release_lock", load(state + _LOCK))
                    ir.leave(array)
                link.set(array + _NEXT)
            ir.call("PyThread_release_lock", load(state + _LOCK))
        origin = ir.call("PyMem_RawMalloc", size + 128)
        with when(0, origin):
            array = (origin + 127) // 64 * 64
            store(array + _SIZE, size)
            store(array + _ORIGIN, origin)
            ir.leave(array)


def _define_release() -> None:
    with ir.function("keras_caps_release", 1) as (released,):
        state = ir.symbol(_STATE)
        with when(load(released + _SIZE), _FEWEST_BYTES + 1):
            ir.call("PyMem_RawFree", load(released + _ORIGIN))
            ir.leave()
        ir.call("PyThread_acquire_lock", load(state + _LOCK), 1)
        store(released + _NEXT, load(state + _LATEST))
        store(state + _LATEST, released)
        link, total = Counter(state + _LATEST), Counter()
        with ir.as_long_as(lambda: (0, load(link.get()))):
            array = load(link.get())
            # Small arrays count as larger, which also bounds the length of the list.
            size = ir.most(load(array + _SIZE), MOST_IDLE_BYTES // _MOST_IDLE_ARRAYS)
            excess = total.get() + size - MOST_IDLE_BYTES
            with when(0, excess):
                store(link.get(), load(array + _NEXT))
                ir.call("PyMem_RawFree", load(array + _ORIGIN))
            with when(excess, 1):
                total.set(total.get() + size)
                link.set(array + _NEXT)
        ir.call("PyThread_release_lock", load(state + _LOCK))


@compiler.once
def _runtime() -> list[Callable[[int], int]]:
    state = compiler.shared_words(_STATE, 2)

    def reset() -> None:
        state[:] = compiler.new_lock(held=False), 0

    reset()
    if hasattr(os, "register_at_fork"):  # Another thread may have held the lock.
        os.register_at_fork(after_in_child=reset)
    compiler.provide_from(ctypes.pythonapi, "PyMem_RawMalloc", "PyMem_RawFree")
    with ir.module() as module:
        _define_acquire()
        _define_release()
    names = "keras_caps_acquire", "keras_caps_release"
    return [compiler.from_python(x, 1) for x in compiler.export(module.source, *names)]


def empty(shape: tuple[int, ...], dtype: str = "float32") -> np.ndarray:
    """An array that starts on a cache line, which a framework takes without a copy."""
    size = 4 * math.prod(shape)
    if size <= _FEWEST_BYTES:
        memory = np.empty(size + 64, np.uint8)
        return np.ndarray(shape, dtype, memory, -memory.ctypes.data % 64)
    acquire_bytes, release_bytes = _runtime()
    address = acquire_bytes(size)
    if not address:
        raise MemoryError(f"Could not allocate an array of shape {shape}.")
    # Every view of the result keeps `owner` alive.
    owner = (ctypes.c_char * size).from_address(address)
    weakref.finalize(owner, release_bytes, address).atexit = False
    return np.ndarray(shape, dtype, memoryview(owner))
