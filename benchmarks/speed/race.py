"""Times a case's contenders in turns, after a check that they agree."""

import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

import numpy as np
from keras import ops

from benchmarks.speed.cases import Case
from benchmarks.speed.names import EMPTY, OURS
from benchmarks.speed.steps import MODES, Step, make_step
from keras_caps import backend
from keras_caps.ops import select

Row = dict[str, Any]
# A baseline shares the kernels that scale a layer. In this mode, XLA does that too.
XLA_ALONE = "xla alone"


def seconds_of(step: Callable[[], Any]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def interleaved(
    steps: Mapping[Any, Callable[[], Any]], seconds: float, turn_seconds: float = 0.05
) -> dict:
    """Each step's median in ms, over at least three rounds that take turns.

    A turn repeats a quick step, as training would. A shared machine has fast and slow
    spells, so steps are compared within a round, and scaled to the median one.
    """
    samples: dict[Any, list[float]] = {name: [] for name in steps}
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


def checked_error(name: str, results: list, reference: list) -> float:
    """The largest error. It ends the benchmark if two contenders disagree."""
    error = largest_error(results, reference)
    if not error < 1e-2:
        raise SystemExit(f"{name} differs from {OURS} by {error}")
    return error


def modes(case: Case, contender: str) -> tuple[str, ...]:
    if contender == OURS or backend.on_accelerator():
        return MODES
    # On a CPU, XLA's SVD and eigh are slower by far than TensorFlow's.
    if "svd" in case.contenders:
        return MODES[:1]
    return (*MODES, *[XLA_ALONE] * ("xla" in MODES))


def tracing_in(mode: str) -> contextlib.AbstractContextManager:
    if mode != XLA_ALONE:
        return contextlib.nullcontext()
    return mock.patch.object(select, "allows_kernel", lambda *_: False)


def _step(function: Callable, case: Case, mode: str, backward: bool) -> Step:
    def called(*tensors: Any) -> Any:
        with tracing_in(mode):
            return function(*tensors, training=backward)

    return make_step(called, case.tensors, mode.split()[0], backward)


def race(case: Case, backward: bool, seconds: float, runs: int = 1) -> list[Row]:
    """A row for each run of each contender in each of its modes."""
    rows: dict[str, Row] = {}
    steps, reference = {}, None
    for contender, function in case.contenders.items():
        for mode in modes(case, contender):
            name = f"{contender} {mode}"
            steps[name] = _step(function, case, mode, backward)
            results = steps[name]()
            reference = reference or results
            error = checked_error(f"{contender} ({mode})", results, reference)
            rows[name] = {"contender": contender, "mode": mode, "error": error}
            rows[name]["path"] = case.routing.path_taken
    if not backward and "graph" in MODES:
        # No layer in a plain graph can be faster than one that returns its input.
        steps[EMPTY] = make_step(lambda *x: x[1:2], case.tensors, "graph", False)
        rows[EMPTY] = {"contender": EMPTY, "mode": "graph", "error": 0.0}
    turn = 0.05 if backward else 0.01
    return [
        rows[name] | {"run": run, "ms": ms}
        for run in range(runs)
        for name, ms in interleaved(steps, seconds, turn).items()
    ]
