"""Times a case's contenders in turns, after a check that they agree."""

import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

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
    # Some gradients are zero, or only rounding error.
    errors = [np.linalg.norm(a - b) / (np.linalg.norm(b) + 1e-4) for a, b in pairs]
    return float(np.max(errors))


def modes(case: Case, contender: str) -> tuple[str, ...]:
    # On a CPU, XLA's SVD and eigh are slower by far than TensorFlow's.
    decomposes = "svd" in case.contenders and contender != OURS
    return MODES[:1] if decomposes and not backend.on_accelerator() else MODES


def race(case: Case, backward: bool, seconds: float, runs: int = 1) -> list[Row]:
    """A row for each run of each contender in each of its modes."""
    rows: dict[str, Row] = {}
    steps, reference = {}, None
    for contender, function in case.contenders.items():
        for mode in modes(case, contender):
            name, called = (
                f"{contender} {mode}",
                functools.partial(function, training=backward),
            )
            steps[name] = make_step(called, case.tensors, mode, backward)
            results = steps[name]()
            reference = reference or results
            error = largest_error(results, reference)
            if not error < 1e-2:
                raise SystemExit(f"{contender} ({mode}) differs from {OURS} by {error}")
            rows[name] = {"contender": contender, "mode": mode, "error": error}
            rows[name]["path"] = case.routing.path_taken
    turn = 0.05 if backward else 0.01
    return [
        rows[name] | {"run": run, "ms": ms}
        for run in range(runs)
        for name, ms in interleaved(steps, seconds, turn).items()
    ]
