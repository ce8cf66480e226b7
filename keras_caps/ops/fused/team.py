"""The threads of one call to a kernel, and the memory that each has to itself."""

import contextlib
from collections.abc import Callable, Iterator

from keras_caps.backend.native import ir, memory, threads
from keras_caps.backend.native.ir import Index, Whole, least, loop, most, when
from keras_caps.ops.fused.lanes import VECTOR_BYTES, Arena, Array, scratch_in

# This many vector instructions take about as long as waking a thread does.
WORTH_A_THREAD = 150_000
_CHUNKS = 64


class Team:
    """`effort` is about how many vector instructions the call takes."""

    def __init__(self, effort: Whole) -> None:
        self.size = least(threads.wanted(), most(effort // WORTH_A_THREAD, 1))
        # The scratch memory that a task needs is known only once all are traced.
        self._most_scratch = 0
        self._scratch_size = ir.load(ir.address_of("@scratch_size"))

    @contextlib.contextmanager
    def memory(
        self, lay_out: Callable[[Arena], None] = lambda _: None
    ) -> Iterator[None]:
        """Allocates the tasks' memory, and the arrays of `lay_out`, for the block."""

        def lay_out_all(new: Arena) -> Whole:
            self._scratch = new(self.size, self._scratch_size)
            lay_out(new)
            return new.size

        self._address = memory.acquire(lay_out_all(Arena()) * VECTOR_BYTES)
        with when(self._address, 1):
            ir.leave(1)
        lay_out_all(Arena(Array.of(self._address)))
        yield
        self.release()
        ir.declare(f"@scratch_size = private constant i64 {self._most_scratch}")

    def release(self) -> None:
        memory.release(self._address)

    def tasks(self, count: Whole) -> Iterator[Index]:
        """As `loop`, in parallel. No task may read or write what another writes."""
        for task, thread in threads.parallel(count, self.size):
            own: Array = self._scratch[thread]
            with scratch_in(own) as arena:
                yield task
            self._most_scratch = max(self._most_scratch, arena.size)

    def each(self, count: Whole) -> Iterator[Index]:
        """As `tasks`, for many items that are each too small to be a task."""
        chunks = least(count, _CHUNKS)
        for chunk in self.tasks(chunks):
            yield from loop(
                count * (chunk + 1) // chunks, start=count * chunk // chunks
            )
