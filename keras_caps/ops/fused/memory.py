"""Arrays for the kernels, in memory that the last step has finished with.

Fresh pages from the system can cost more than all the routing that fills them.
"""

import collections
import contextlib
import math
import weakref

import numpy as np

# Smaller arrays come from the allocator's own store.
_FEWEST_BYTES = 2**20
_MOST_IDLE_BYTES = 2**29
# Threads share it without a lock, which a finaliser could not take.
_idle: collections.deque[np.ndarray] = collections.deque(maxlen=32)


def _retire(memory: np.ndarray) -> None:
    _idle.append(memory)
    with contextlib.suppress(IndexError):
        while sum(map(len, _idle.copy())) > _MOST_IDLE_BYTES:
            _idle.popleft()


def _reused(size: int) -> np.ndarray:
    with contextlib.suppress(IndexError):
        for _ in range(len(_idle)):
            memory = _idle.pop()
            if size <= len(memory) <= size * 1.25:
                return memory
            _idle.appendleft(memory)
    return np.empty(size, np.uint8)


def empty(*shape: int) -> np.ndarray:
    """Floats that start on a cache line, which a framework takes without a copy."""
    count = math.prod(shape)
    size = 4 * count + 64
    memory = np.empty(size, np.uint8) if size < _FEWEST_BYTES else _reused(size)
    # Through a memoryview, so that every view of the result keeps `floats` alive.
    floats = np.frombuffer(memory.data, np.float32, count, -memory.ctypes.data % 64)
    if size >= _FEWEST_BYTES:
        weakref.finalize(floats, _retire, memory).atexit = False
    return floats.reshape(shape)
