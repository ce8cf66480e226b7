"""The gradients of the weights and the settings, which are sums over the batch."""

from collections.abc import Sequence

from keras_caps.backend.native import ir
from keras_caps.backend.native.compiler import WIDTH
from keras_caps.backend.native.ir import Whole, distance, least, loop, when
from keras_caps.backend.native.program import Buffer
from keras_caps.ops.fused import blocks
from keras_caps.ops.fused.bundle import Bundle
from keras_caps.ops.fused.call import Call
from keras_caps.ops.fused.lanes import (
    Arena,
    Array,
    Variable,
    as_lanes,
    chosen,
    sum_of_lanes,
)
from keras_caps.ops.fused.wave import Wave
from keras_caps.ops.fused.weights import StepWeights


class WeightSums:
    """Tasks that would add to the same weights each add to a copy of their own."""

    def __init__(self, call: Call, outputs: Sequence[Buffer]) -> None:
        self.call, self.outputs = call, [Array.of(x.address) for x in outputs]
        layout, sizes = call.layout, call.sizes
        self.blocks, self.sets, self.copies = layout.weight_blocks(call.weight_rows)
        if sizes.folds and len(sizes.by_child) > 1:
            self.copies = self.blocks * self.sets  # for the settings' one row

    def lay_out(self, new: Arena) -> None:
        call, rows = self.call, self.call.weight_rows
        call.grad_settings = new(call.layout.tiles_in_wave, sum(call.sizes.settings))
        call.grad_by_child = []
        for number, (out, size) in enumerate(
            zip(self.outputs, call.sizes.by_child, strict=False)
        ):
            copies = self._copies(number)
            own = new.floats(copies * least(copies - 1, 1), rows, size)
            call.grad_by_child.append(
                own and chosen(1, copies, own, out.shaped(rows, size))
            )

    def _copies(self, number: int) -> Whole:
        # Folded weights get their gradient parent by parent, and need no copies.
        return 1 if self.call.sizes.folds and not number else self.copies

    def _is_cleared_by_step(self) -> Whole:
        """1 if each child has its own weights, whose gradient is cleared as it is met.

        That saves a pass over what may be the largest array of all.
        """
        call = self.call
        if call.sizes.folds:
            return 0
        return 1 - least(distance(call.weight_rows, call.layout.children), 1)

    def clear(self) -> None:
        call, rows = self.call, self.call.weight_rows
        for place in call.team.each(
            call.layout.tiles_in_wave * bool(call.sizes.settings)
        ):
            blocks.clear(call.grad_settings[place], sum(call.sizes.settings))
        with when(self._is_cleared_by_step(), 1):
            for number, size in enumerate(call.sizes.by_child):
                for row in call.team.each(self._copies(number) * rows):
                    blocks.clear_floats(call.grad_by_child[number][0, row], size)

    def back_to_children(self, wave: Wave) -> None:
        """Goes from the votes' gradient to the children's and the weights'."""
        call, sizes = self.call, self.call.sizes
        clears = self._is_cleared_by_step() * (1 - least(wave.number, 1))
        for task in call.team.tasks(self.sets * self.blocks):
            copy = ir.choose(self.sets, self.copies, task, task // self.blocks)
            copy = least(copy, self.copies - 1)
            for first, count in wave.runs_of_steps(task % self.blocks, self.blocks):
                for j in loop(count * clears) if sizes.transform else ():
                    own = StepWeights(call, range(len(sizes.by_child)), first + j, copy)
                    for run in own.runs(only_real=True):
                        for gradient, size in zip(
                            run.gradients, sizes.by_child, strict=True
                        ):
                            blocks.clear_floats(gradient, size)
                # The tiles are the inner loop, so that the weights stay in the cache.
                for place in loop(
                    wave.tile_count, start=task // self.blocks, step=self.sets
                ):
                    bundle = Bundle(wave.tile(place), first, count)
                    bundle.copy_number = copy
                    if not sizes.holds:
                        bundle.make_votes()
                    grad_activation = bundle.start_gradients()
                    call.kernels.vote_gradients(bundle, grad_activation)
                    bundle.finish_gradients(grad_activation)

    def add_up(self) -> None:
        call, sizes = self.call, self.call.sizes
        for number, size in enumerate(sizes.by_child):
            copies, floats = self._copies(number), call.weight_rows * size
            parts = call.grad_by_child[number].shaped(floats)
            with when(1, copies):
                for vector in call.team.each(ir.divide_up(floats, WIDTH)):
                    total, at = Variable(), vector * WIDTH
                    for copy in loop(copies):
                        total += parts.at(copy, at).read(floats - at)
                    self.outputs[number].at(at).write(total, floats - at)
        start = 0
        for out, size in zip(
            self.outputs[len(sizes.by_child) :], sizes.settings, strict=True
        ):
            for i in call.team.each(size):
                total = Variable()
                for place in loop(call.layout.tiles_in_wave):
                    total += call.grad_settings[place, start + i]
                # Every slice of a row has added the same.
                out.at(i).write(sum_of_lanes(total) / as_lanes(call.layout.slices), 1)
            start += size
