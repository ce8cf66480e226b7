"""A setting `[children, parents]` that is added to a table, and its gradient."""

from keras_caps.backend.native.ir import loop
from keras_caps.ops.fused.bundle import Bundle
from keras_caps.ops.fused.lanes import Array, scratch, where
from keras_caps.ops.fused.transforms import add_outer, by_lane


def add_bias(bundle: Bundle, setting: int, table: Array) -> None:
    for j in loop(bundle.count):
        for run in bundle.settings(j, setting).runs(only_real=True):
            flags = run.flags()
            for p in loop(bundle.sizes.parents):
                table[p, j] += where(flags, run.weights[0][p], 0)


def add_bias_gradient(bundle: Bundle, setting: int, grad_table: Array) -> None:
    parents = bundle.sizes.parents
    for j in loop(bundle.count):
        upstream = scratch(parents)
        for p in loop(parents):
            upstream[p] = grad_table[p, j]
        rows = by_lane(upstream, parents)
        for run in bundle.settings(j, setting).runs(only_real=True):
            gradient = run.gradients[0].shaped(parents)
            add_outer(None, rows, 1, parents, gradient, run.start, run.stop - run.start)
