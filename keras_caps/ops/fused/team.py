"""The threads of one call to a kernel, and the memory that each has to itself."""

from collections.abc import Iterator

from keras_caps.backend.native import ir, threads
from keras_caps.backend.native.ir import Index, Whole, least, loop, most
from keras_caps.ops.fused.lanes import Arena, Array, scratch_in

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

    def lay_out(self, new: Arena) -> None:
        self._scratch = new(self.size, self._scratch_size)

    def finish(self) -> None:
        ir.declare(f"@scratch_size = private constant i64 {self._most_scratch}")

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
