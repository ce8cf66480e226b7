"""Runs a kernel's tasks on the framework's number of threads."""

import functools
import os
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_caps import backend
from keras_caps.ops import lanes
from keras_caps.ops.fused import compiler
from keras_caps.ops.fused.memory import empty

# Vector instructions that take about as long as waking a thread does.
_WORTH_A_THREAD = 200_000
_KINDS = {np.dtype("float32"): "float", np.dtype("int64"): "i64"}

_compiling = threading.Lock()
_jobs: queue.SimpleQueue = queue.SimpleQueue()
_helpers: list[threading.Thread] = []
_own = threading.local()


def _after_fork() -> None:
    global _jobs
    _jobs = queue.SimpleQueue()
    _helpers.clear()
    _compiling.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire,
        after_in_parent=_compiling.release,
        after_in_child=_after_fork,
    )


@functools.cache
def _compiled(body: Callable, kinds: tuple) -> tuple[Callable, int]:
    with _compiling:
        source, scratch = lanes.trace(body, dict(kinds))
        return compiler.load(source), scratch


def _run(kernel: Callable, scratch: int, tasks: Sequence[int], words: Any) -> None:
    if getattr(_own, "size", -1) < scratch:
        _own.memory = empty(scratch)
        _own.size, _own.address = scratch, _own.memory.ctypes.data
    kernel(*tasks, words, _own.address)


def _help(jobs: queue.SimpleQueue) -> None:
    while True:
        job, done, arrays = jobs.get()
        try:
            done.put(job())
        except MemoryError as error:
            done.put(error)
        del job, arrays


def launch(body: Callable, tasks: int, effort: int, /, **arguments: Any) -> None:
    """Runs `body(task, arguments)` for each task, compiling it the first time.

    Args:
        body: A kernel in `lanes`. It is hashable, and equal only to its like.
        tasks: How many. They share no result, so the threads change no bit of one.
        effort: About how many vector instructions they take together.
        **arguments: Whole numbers, and contiguous arrays.
    """
    if not tasks:
        return
    kinds = tuple(
        (name, _KINDS[x.dtype] if isinstance(x, np.ndarray) else "index")
        for name, x in arguments.items()
    )
    words = np.array(
        [x.ctypes.data if isinstance(x, np.ndarray) else x for x in arguments.values()],
        np.int64,
    )
    run = functools.partial(_run, *_compiled(body, kinds), words=words.ctypes.data)
    threads = min(tasks, effort // _WORTH_A_THREAD)
    if threads < 2 or (threads := min(threads, backend.thread_count())) < 2:
        run((0, tasks))
        return
    # An executor would refuse work once the main thread has ended.
    while len(_helpers) < threads - 1:
        _helpers.append(threading.Thread(target=_help, args=[_jobs], daemon=True))
        _helpers[-1].start()
    ends = [-(-tasks * part // threads) for part in range(threads + 1)]
    done: queue.SimpleQueue = queue.SimpleQueue()
    for part in range(1, threads):
        # With the arrays, which must outlive a Ctrl-C in this thread.
        job = functools.partial(run, ends[part : part + 2])
        _jobs.put((job, done, (arguments, words)))
    run(ends[:2])
    for error in filter(None, [done.get() for _ in range(1, threads)]):
        raise error
