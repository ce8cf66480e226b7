"""Times a case's contenders in turns, after a check that they agree."""

import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from benchmarks.speed.cases import Case
from benchmarks.speed.names import OURS
from benchmarks.speed.steps import MODES, make_step
from keras_caps import backend

Row = dict[str, Any]


def seconds_of(step: Callable[[], Any]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def interleaved(
    steps: Mapping[str, Callable[[], Any]], seconds: float, turn_seconds: float = 0.05
) -> dict:
    """Each step's median in ms, over at least three rounds that take turns.

    A turn repeats a quick step, as training would. A shared machine has fast and slow
    spells, so steps are compared within a round, and scaled to the median one.
    """
    samples: dict[str, list[float]] = {name: [] for name in steps}
    end, rounds = time.perf_counter() + seconds, 0
    while rounds < 3 or time.perf_counter() < end:
        for name, step in steps.items():
            turn, turn_end = [], time.perf_counter() + turn_seconds
            while time.perf_counter() < turn_end:
                turn.append(1000 * seconds_of(step))
            samples[name].append(float(np.median(turn)))
        rounds += 1
    logs = np.log(list(samples.values()))  # [steps, rounds]
    pace = logs.mean(axis=0)
    typical = np.exp(np.median(logs - pace, axis=1) + np.median(pace))
    return dict(zip(samples, typical.tolist(), strict=True))


def largest_error(results: list, reference: list) -> float:
    arrays = (map(ops.convert_to_numpy, x) for x in (results, reference))
    pairs = zip(*arrays, strict=True)
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))


def modes(case: Case, contender: str, backward: bool) -> tuple[str, ...]:
    # In training a layer gets what plain `fit` gives it. XLA's SVD and eigh are slower
    # by far.
    plain = backward if contender == OURS else "svd" in case.contenders
    return MODES[:1] if plain and not backend.on_accelerator() else MODES


def _as_layer(function: Callable) -> Callable:
    """For one example, what it costs to call a Keras layer is much of the time."""
    layer = keras.layers.Lambda(lambda tensors: function(*tensors))
    return lambda *tensors: layer(list(tensors))


def race(case: Case, backward: bool, seconds: float) -> list[Row]:
    """A row for each contender, in the better of its modes."""
    rows: dict[str, Row] = {}
    steps, reference = {}, None
    for contender, function in case.contenders.items():
        if contender == OURS:
            function = functools.partial(function, training=backward)
        elif not backward:
            function = _as_layer(function)
        for mode in modes(case, contender, backward):
            step = make_step(function, case.tensors, mode, backward)
            steps[f"{contender} {mode}"] = step
            results = step()
            row = {"mode": mode, "path": case.routing.path_taken}
            reference = reference or results
            error = largest_error(results, reference)
            if not error < 1e-2:
                raise SystemExit(f"{contender} ({mode}) differs from {OURS} by {error}")
            rows[f"{contender} {mode}"] = row | {"contender": contender, "error": error}
    for name, ms in interleaved(steps, seconds, 0.05 if backward else 0.01).items():
        rows[name]["ms"] = ms
    for row in rows.values():
        row["default_ms"] = rows[f"{row['contender']} {MODES[0]}"]["ms"]
    slowest_first = sorted(rows.values(), key=lambda row: -row["ms"])
    return list({row["contender"]: row for row in slowest_first}.values())
