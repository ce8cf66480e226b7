"""The calibration slope, fitted anew to every bootstrap resample."""

import numpy as np
from scipy import special

# The most array elements that one block of resamples may take.
_BLOCK = 2**20
_MOST_STEPS, _TOLERANCE = 50, 1e-3


def calibration_slope(
    labels: np.ndarray, risks: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """The slope of a logistic regression on the risks' logits, as `[resamples]`.

    `labels` and `counts` are as the functions of `bootstrap` take them.
    """
    known = labels >= 0
    logits = special.logit(np.clip(risks[known].astype(float), 1e-7, 1 - 1e-7))
    labels, counts = labels[known], counts[known]
    cases, others = logits[labels > 0], logits[labels == 0]
    if cases.min() >= others.max() or cases.max() <= others.min():
        return np.full(counts.shape[1], np.nan)  # The best line would be vertical.
    x = (logits - logits.mean()) / logits.std()
    start = _fit(x, labels, counts[:, :1], np.zeros((2, 1)))
    width = max(1, _BLOCK // len(x))
    blocks = (counts[:, i : i + width] for i in range(0, counts.shape[1], width))
    slopes = [_fit(x, labels, block, start)[1] for block in blocks]
    return np.concatenate(slopes) / logits.std()


def _fit(
    x: np.ndarray, labels: np.ndarray, counts: np.ndarray, start: np.ndarray
) -> np.ndarray:
    """Each resample's intercept and slope, `[2, resamples]`, by Newton's method."""
    powers = np.stack([np.ones_like(x), x, x * x]).astype("float32")
    lines = np.repeat(start, counts.shape[1], axis=1).astype("float32")
    of_cases = (powers[:2] * labels.astype("float32")) @ counts
    active = np.arange(counts.shape[1])
    for _ in range(_MOST_STEPS):
        fitted = special.expit(powers[:2].T @ lines[:, active])
        expected = fitted * counts[:, active]
        gradient = of_cases[:, active] - powers[:2] @ expected
        a, b, c = (powers @ (expected * (1 - fitted))).astype(float)
        step = np.stack(
            [c * gradient[0] - b * gradient[1], a * gradient[1] - b * gradient[0]]
        )
        step /= np.maximum(a * c - b * b, 1e-12)
        # A long step could overshoot. In a resample that is ranked perfectly the slope
        # then grows until the last step, which puts it at the interval's far end.
        size = np.abs(step).max(axis=0)
        lines[:, active] += step / np.maximum(size, 1)
        if not len(active := active[size > _TOLERANCE]):
            break
    return lines
