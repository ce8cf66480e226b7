"""What the hourly series of both clinical datasets have in common."""

import numpy as np


def carry_forward(observed: np.ndarray, before_first: np.ndarray) -> np.ndarray:
    """Fills the NaNs of `[steps, variables]` from above, starting at `before_first`."""
    values = np.vstack([before_first, observed])
    steps = np.arange(len(values))[:, None]
    latest = np.maximum.accumulate(np.where(np.isnan(values), 0, steps), axis=0)
    return values[latest[1:], np.arange(values.shape[1])]


def last_steps(series: np.ndarray, steps: int | None) -> np.ndarray:
    """Gives all of `series`, or its last `steps` without a hold on the rest."""
    return series[-steps:].copy() if steps else series
