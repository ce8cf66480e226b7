"""What the hourly series of both clinical datasets have in common."""

from collections.abc import Callable, Sequence

import numpy as np

# Cuts a stay's series down to what is kept of it.
Crop = Callable[[np.ndarray], np.ndarray]


def carry_forward(observed: np.ndarray, before_first: np.ndarray) -> np.ndarray:
    """Fills the NaNs of `[steps, variables]` from above, starting at `before_first`."""
    values = np.vstack([before_first, observed])
    steps = np.arange(len(values))[:, None]
    latest = np.maximum.accumulate(np.where(np.isnan(values), 0, steps), axis=0)
    return values[latest[1:], np.arange(values.shape[1])]


def last_steps(
    series: np.ndarray, steps: int | None, carried: Sequence[Sequence[int]] = ()
) -> np.ndarray:
    """Gives all of `series`, or a copy of its last `steps`.

    `carried` are pairs of a value channel and its mask channel. With them, one more
    row comes first and stands for all earlier ones: it has each variable's latest
    value, and the mask of each that was ever measured.
    """
    if not steps or len(series) <= steps:
        return series
    if not len(carried):
        return series[-steps:].copy()
    kept, masks = series[-steps - 1 :].copy(), np.array(carried)[:, 1]
    kept[0, masks] = series[:-steps, masks].max(axis=0)
    return kept
