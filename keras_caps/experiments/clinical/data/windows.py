"""Checks series of different lengths, and feeds them to a model in even batches."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_caps.experiments.clinical.data.table_stays import TableStays
from keras_caps.experiments.runs.errors import InputError


def checked_series(
    series: Any, what: str, channels: int | None = None
) -> Sequence[np.ndarray]:
    """Each stay as finite float32 `[steps, channels]`, less its trailing padding."""
    if isinstance(series, TableStays) and channels in (None, 2 * len(series.variables)):
        return series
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


def pick(series: Sequence[np.ndarray], rows: Any) -> Sequence[np.ndarray]:
    """Some of the stays, without laying out any."""
    return series[rows] if isinstance(series, TableStays) else [series[i] for i in rows]


def joined(parts: Sequence[Sequence[np.ndarray]]) -> Sequence[np.ndarray]:
    """The stays of all parts, without laying out any that are picks of one table."""
    tables = [part for part in parts if isinstance(part, TableStays)]
    if len(tables) < len(parts) or any(t.value is not tables[0].value for t in tables):
        return [stay for part in parts for stay in part]
    names = "names", "lengths", "cells"
    each: Any = {
        k: np.concatenate([getattr(table, k) for table in tables]) for k in names
    }
    return dataclasses.replace(tables[0], **each)


def last_windows(
    series: Sequence[np.ndarray], steps: int, carried: Sequence[Sequence[int]] = ()
) -> np.ndarray:
    """Stacks checked series as the `LastSteps` layer would crop them."""
    values, masks = np.array(carried, int).reshape(-1, 2).T
    windows = np.zeros((len(series), steps, channel_count(series)), "float32")
    for i, window in enumerate(windows):
        stay = series.tail(i, steps) if isinstance(series, TableStays) else series[i]
        window[max(steps - len(stay), 0) :] = stay[-steps:]
        if len(stay) > steps and len(masks):
            # With no observation at all, this is the last row, which is not early.
            latest = len(stay) - 1 - (stay[::-1, masks] > 0).argmax(axis=0)
            early = latest < len(stay) - steps
            for channels in (values[early], masks[early]):
                window[0, channels] = stay[latest[early], channels]
    return windows


def channel_count(series: Sequence[np.ndarray]) -> int:
    if isinstance(series, TableStays):
        return 2 * len(series.variables)
    return series[0].shape[1]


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
            # On several devices, TensorFlow gives each one's copy of the batch.
            result[start : start + size] = part[: min(size, stays - start)]
    return results
