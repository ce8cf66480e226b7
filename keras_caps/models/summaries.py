"""The seven hand-made features of a variable, from its observed values only."""

from typing import Any

from keras import ops

SUMMARIES = ("first", "last", "minimum", "maximum", "mean", "deviation", "slope")
# How many observations each needs. With fewer, `summarize` gives 0.
NEEDED = (1, 1, 1, 1, 1, 2, 2)


def signed_root(x: Any) -> Any:
    """`sign(x) * sqrt(abs(x))`, with a gradient of 0 at 0 in place of NaN."""
    return ops.sign(x) * ops.sqrt(ops.where(ops.equal(x, 0), 1.0, ops.abs(x)))


def summarize(values: Any, observed: Any) -> Any:
    """Summarises `[batch, steps, variables]` as `[batch, variables, 7]`.

    `observed` is 1 where a value was measured and 0 elsewhere. The deviation is
    the population's, and the slope that of least squares, per step.
    """
    count = ops.sum(observed, axis=1, keepdims=True)
    rank = ops.cumsum(observed, axis=1) * observed

    def total(x: Any) -> Any:
        return ops.sum(x, axis=1, keepdims=True)

    def mean(x: Any) -> Any:
        return ops.divide_no_nan(total(x * observed), count)

    first = total(ops.where(ops.equal(rank, 1), values, 0.0))
    last = total(ops.where(ops.equal(rank, ops.maximum(count, 1)), values, 0.0))
    filled = ops.where(observed > 0, values, first)
    lowest = ops.min(filled, axis=1, keepdims=True)
    highest = ops.max(filled, axis=1, keepdims=True)
    # Measured from the first value, a constant has a deviation of exactly 0.
    change = filled - first
    centred = change - mean(change)
    time = ops.cumsum(ops.ones_like(observed), axis=1)
    time = time - mean(time)
    deviation = signed_root(mean(ops.square(centred)))
    slope = ops.divide_no_nan(mean(time * centred), mean(ops.square(time)))
    found = [first, last, lowest, highest, first + mean(change), deviation, slope]
    return ops.swapaxes(ops.concatenate(found, axis=1), 1, 2)
