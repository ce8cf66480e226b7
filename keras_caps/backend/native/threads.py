"""A parallel loop for machine code, on helper threads that never enter Python.

The calling thread works too, and takes whatever tasks no helper has begun. So a helper
that is late, or that failed to start, costs only time. One loop has the helpers at a
time, and any other runs on its own thread alone.
"""

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace

from keras_caps.backend.native import compiler, ir
from keras_caps.backend.native.ir import (
    Counter,
    Index,
    Whole,
    atomic,
    atomic_load,
    call,
    load,
    loop,
    store,
    when,
)

MOST_THREADS = 256
# How often a thread looks for work before it sleeps, which takes a millisecond or two.
# A helper that slept between a step's passes would often wake too late to help. Each
# time it offers its core to any other thread, on the systems that allow that.
_SPINS = 4000
_CAN_YIELD = hasattr(os, "sched_yield")
_CAN_PLACE = sys.platform == "linux"
_MASK_WORDS = 16  # Linux's `cpu_set_t` has a bit for each of 1,024 cores.

# The shared state, in bytes. Words that different threads write lie 128 bytes apart.
_STATE = "keras_caps_pool"
_WANTED = 0  # the number of threads that loops may use
_TAKEN, _LOOPS = 128, 136  # whether a loop has the helpers; how many have had them
_OPEN = 256  # that loop's number while helpers may join it, and otherwise 0
_ARGUMENTS = 264  # those of `keras_caps_parallel`
_VISITORS = 384  # the helpers that have joined it
# Then each thread has: its next task; whether it sleeps; the lock that it sleeps on.
_THREADS, _EACH, _NEXT, _ASLEEP, _LOCK = 512, 256, 0, 128, 136
# A helper also has the system's number for it, and 1 plus the core that it keeps off.
_SYSTEM_ID, _AVOIDED = 144, 152


def wanted() -> Index:
    _runtime()
    return load(ir.symbol(_STATE) + _WANTED)


def parallel(count: Whole, threads: Whole) -> Iterator[tuple[Index, Index]]:
    """As `ir.loop`, on up to `threads` threads. Yields the task and its thread.

    The body may read the indices and arrays around it, but no variable.
    """
    with ir.closure(2) as (code, context, (task, thread)):
        yield task, thread
    call("keras_caps_parallel", code, context, count, threads)


def use(count: int) -> None:
    """Lets loops run on this many threads, or on as many of them as will start."""
    pool, count = _runtime(), min(count, MOST_THREADS)
    if count > pool.started:
        with compiler.lock, contextlib.suppress(RuntimeError):
            while count > pool.started:
                own = _THREADS + pool.started * _EACH
                lock = (own + _LOCK) // 8
                pool.state[lock] = pool.state[lock] or compiler.new_lock(held=True)
                name = f"keras_caps_{pool.started}"
                helper = threading.Thread(
                    None, pool.help, name, [pool.started], daemon=True
                )
                helper.start()
                pool.state[(own + _SYSTEM_ID) // 8] = helper.native_id
                pool.started += 1
    pool.state[_WANTED // 8] = min(count, pool.started)


def _own(thread: Whole) -> Index:
    return ir.symbol(_STATE) + _THREADS + thread * _EACH


@contextlib.contextmanager
def _without_denormals() -> Iterator[None]:
    # They are slow on x86, and every thread must treat them alike to give equal bits.
    if not compiler.IS_X86:
        yield
        return
    ir.declare("declare void @llvm.x86.sse.stmxcsr(ptr)")
    ir.declare("declare void @llvm.x86.sse.ldmxcsr(ptr)")
    saved, flushing = ir.cell("i32"), ir.cell("i32")
    ir.statement(f"call void @llvm.x86.sse.stmxcsr(ptr {saved})")
    ir.statement(f"store i32 {0x9FC0}, ptr {flushing}")
    ir.statement(f"call void @llvm.x86.sse.ldmxcsr(ptr {flushing})")
    yield
    ir.statement(f"call void @llvm.x86.sse.ldmxcsr(ptr {saved})")


def _wake(thread: Whole) -> None:
    asleep = _own(thread) + _ASLEEP
    with when(0, atomic_load(asleep)), when(0, atomic("xchg", asleep, 0)):
        call("PyThread_release_lock", load(_own(thread) + _LOCK))


def _keep_off_this_core(thread: Whole) -> None:
    """Lets a helper run wherever the caller may, except on the caller's core.

    A framework's thread often wakes on the core where a helper waits for work. The
    system would leave both there for a whole pass, with another core idle.
    """
    core, avoided = call("sched_getcpu") % 2**32, _own(thread) + _AVOIDED
    with when(core, 64 * _MASK_WORDS), when(0, ir.distance(load(avoided), core + 1)):
        store(avoided, core + 1)
        mask = ir.words([0] * _MASK_WORDS)
        call("sched_getaffinity", 0, 8 * _MASK_WORDS, mask)
        word = mask + core // 64 * 8
        store(word, ir.without_bit(load(word), core % 64))
        # The system refuses a mask with no core, and the helper then stays as it is.
        call(
            "sched_setaffinity", load(_own(thread) + _SYSTEM_ID), 8 * _MASK_WORDS, mask
        )


def _wait(thread: Whole, compared: Callable[[], tuple[Whole, Whole]]) -> None:
    """Waits while the first of `compared()` is less than the second."""
    spins, asleep = Counter(), _own(thread) + _ASLEEP
    with ir.as_long_as(compared):
        if _CAN_YIELD:
            call("sched_yield")
        spins.set(spins.get() + 1)
        with when(_SPINS, spins.get()):
            atomic("xchg", asleep, 1)
            # If the wait has just ended, the thread takes its flag back. If it is too
            # late for that, the lock is being released and must be taken again.
            sleeps = Counter(1)
            with when(ir.choose(*compared(), 1, 0), 1):
                sleeps.set(1 - atomic("xchg", asleep, 0))
            with when(0, sleeps.get()):
                call("PyThread_acquire_lock", load(_own(thread) + _LOCK), 1)
            spins.set(0)


def _work(thread: Whole) -> None:
    """Runs the thread's own run of tasks, and then what is left of the others'.

    A thread thus meets the same data in each loop, and finds it in its own cache.
    """
    arguments = ir.symbol(_STATE) + _ARGUMENTS
    code, context, count, threads = (load(arguments + 8 * i) for i in range(4))
    with when(thread, threads), _without_denormals():
        for turn in loop(threads):
            owner = (thread + turn) % threads
            following, end = _own(owner) + _NEXT, count * (owner + 1) // threads
            with ir.as_long_as(lambda: (atomic_load(following), end)):
                task = atomic("add", following, 1)
                with when(task, end):
                    call(code, context, task, thread)


def _define_parallel() -> None:
    with ir.function("keras_caps_parallel", 4) as (code, context, count, threads):
        state, threads = ir.symbol(_STATE), ir.least(threads, count)
        with when(1, threads), when(atomic("xchg", state + _TAKEN, 1), 1):
            for place, value in enumerate([code, context, count, threads]):
                store(state + _ARGUMENTS + 8 * place, value)
            for thread in loop(threads):
                store(_own(thread) + _NEXT, count * thread // threads)
            atomic("xchg", state + _OPEN, atomic("add", state + _LOOPS, 1) + 1)
            for thread in loop(threads, start=1):
                if _CAN_PLACE:
                    _keep_off_this_core(thread)
                _wake(thread)
            _work(0)
            atomic("xchg", state + _OPEN, 0)
            _wait(0, lambda: (0, atomic_load(state + _VISITORS)))
            atomic("xchg", state + _TAKEN, 0)
            ir.leave()
        with _without_denormals():
            for task in loop(count):
                call(code, context, task, 0)


def _define_help() -> None:
    with ir.function("keras_caps_help", 1) as (thread,):
        state, last = ir.symbol(_STATE), Counter()

        def is_wanted() -> Index:
            """The number of an open loop that has room for this thread, or 0."""
            number = atomic_load(state + _OPEN)
            return ir.choose(thread, atomic_load(state + _ARGUMENTS + 24), number, 0)

        with ir.as_long_as(lambda: (0, 1)):
            _wait(thread, lambda: (is_wanted(), last.get() + 1))
            atomic("add", state + _VISITORS, 1)
            # The loop may have closed meanwhile. Now it cannot end without this thread.
            number = atomic_load(state + _OPEN)
            with when(0, number):
                last.set(number)
                _work(thread)
            with when(atomic("add", state + _VISITORS, -1), 2):
                _wake(0)


@compiler.once
def _runtime() -> SimpleNamespace:
    size = (_THREADS + MOST_THREADS * _EACH) // 8
    pool = SimpleNamespace(state=compiler.shared_words(_STATE, size))

    def reset() -> None:
        pool.state[:], pool.started = [0] * size, 1
        pool.state[_WANTED // 8] = 1
        pool.state[(_THREADS + _LOCK) // 8] = compiler.new_lock(held=True)

    reset()
    if hasattr(os, "register_at_fork"):  # A forked process has none of the helpers.
        os.register_at_fork(after_in_child=reset)
    if _CAN_YIELD:
        compiler.provide_from(ctypes.CDLL(None), "sched_yield")
    if _CAN_PLACE:
        placing = "sched_getcpu", "sched_getaffinity", "sched_setaffinity"
        compiler.provide_from(ctypes.CDLL(None), *placing)
    with ir.module() as module:
        _define_parallel()
        _define_help()
    names = "keras_caps_parallel", "keras_caps_help"
    pool.help = compiler.from_python(compiler.export(module.source, *names)[1], 1)
    return pool
