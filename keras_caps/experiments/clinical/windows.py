"""Checks series of different lengths, and feeds them to a model in even batches."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_caps.experiments.runs.errors import InputError


def checked_series(
    series: Any, what: str, channels: int | None = None
) -> list[np.ndarray]:
    """Each stay as finite float32 `[steps, channels]`, less its trailing padding."""
    stays = []
    for index, given in enumerate(series):
        try:
            stay = np.asarray(given, "float32")
        except (TypeError, ValueError):
            raise InputError(
                f"The {what} {index} is not an array of numbers."
            ) from None
        channels = channels or (stay.shape[-1] if stay.ndim == 2 else None)
        if stay.ndim != 2 or stay.shape[1] != channels or not channels:
            raise InputError(
                f"The {what} {index} must be [steps, {channels or 'channels'}]. "
                f"Received: shape {stay.shape}"
            )
        if not np.isfinite(stay).all():
            step, channel = np.argwhere(~np.isfinite(stay))[0]
            raise InputError(
                f"The {what} {index} has {stay[step, channel]} at step {step} of "
                f"channel {channel}. Fill the gaps, as `Cohort.from_table` does."
            )
        stays.append(stay[: np.flatnonzero(stay.any(axis=1)).max(initial=-1) + 1])
    return stays


def last_windows(series: Sequence[np.ndarray], steps: int) -> np.ndarray:
    """Stacks checked series as the `LastSteps` layer would crop them."""
    windows = np.zeros((len(series), steps, series[0].shape[1]), "float32")
    for window, stay in zip(windows, series, strict=True):
        window[max(steps - len(stay), 0) :] = stay[-steps:]
    return windows


def predict_in_batches(
    model: keras.Model, inputs: Callable[[np.ndarray], Any], stays: int, size: int = 128
) -> list[np.ndarray]:
    """The model's outputs for `inputs(rows)`, over all rows.

    Unlike `model.predict`, it never holds all inputs, or the outputs twice, and its
    batches have one shape, so the model is traced once.
    """
    results: list[np.ndarray] = []
    for start in range(0, stays, size):
        rows = np.minimum(np.arange(start, start + size), stays - 1)
        parts = keras.tree.flatten(model.predict_on_batch(inputs(rows)))
        results = results or [np.empty((stays, *p.shape[1:]), "float32") for p in parts]
        for result, part in zip(results, parts, strict=True):
            result[start : start + size] = part[: stays - start]
    return results
