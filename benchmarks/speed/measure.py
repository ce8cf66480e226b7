"""The measurements. Each runs in a process of its own, and returns rows."""

import functools
import json
import resource
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

import keras_caps
from benchmarks.speed.cases import Case, make_case
from benchmarks.speed.steps import BACKEND, MODES, make_step
from keras_caps.ops.backend import on_accelerator

Row = dict[str, Any]
OURS = "keras-caps"


def _seconds(step: Callable[[], Any]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def _interleaved(steps: Mapping[str, Callable[[], Any]], seconds: float) -> dict:
    """Each step's quartiles in ms, over at least three rounds that take turns."""
    samples: dict[str, list[float]] = {name: [] for name in steps}
    end, rounds = time.perf_counter() + seconds, 0
    while rounds < 3 or time.perf_counter() < end:
        for name, step in steps.items():
            samples[name].append(1000 * _seconds(step))
        rounds += 1
    keys = "low_ms", "ms", "high_ms"
    return {
        name: dict(zip(keys, np.percentile(times, [25, 50, 75]), strict=True))
        | {"rounds": rounds}
        for name, times in samples.items()
    }


def _modes(case: Case, contender: str) -> tuple[str, ...]:
    # A layer gets what plain `fit` gives it, and decides about XLA by itself.
    if contender == OURS and case.is_layer and not on_accelerator():
        return MODES[:1]
    # XLA's SVD and eigh are slower by far, and would take most of the run.
    return MODES if case.is_layer or contender == OURS else MODES[:1]


def _largest_error(results: list, reference: list) -> float:
    pairs = zip(
        *(map(ops.convert_to_numpy, x) for x in (results, reference)), strict=True
    )
    return max(float(np.linalg.norm(a - b) / np.linalg.norm(b)) for a, b in pairs)


def _limits() -> tuple[float, float]:
    """The machine's operations a second in a matrix product, and bytes a second."""
    square, long = np.ones((1536, 1536), "float32"), np.ones(2**24, "float32")
    steps = {
        "product": make_step(lambda x: [x @ x], [square], MODES[0], False),
        "read": make_step(lambda x: [ops.sum(x)], [long], MODES[0], False),
    }
    best = {name: min(_seconds(step) for _ in range(8)) for name, step in steps.items()}
    return 2 * 1536**3 / best["product"], long.nbytes / best["read"]


def speed(
    cases: list[str], batches: list[int], passes: list[str], seconds: float
) -> list[Row]:
    rate, bandwidth = _limits()
    rows = []
    for name in cases:
        for batch in batches:
            case = make_case(name, batch)
            for direction in passes:
                backward = direction == "both"
                least = max(
                    case.operations * (3 if backward else 1) / rate,
                    sum(x.nbytes for x in case.tensors)
                    * (3 if backward else 1)
                    / bandwidth,
                )
                for row in _race(case, backward, seconds):
                    row |= {"case": name, "batch": batch, "pass": direction}
                    rows.append(row | {"share_of_limit": 1000 * least / row["ms"]})
            print(f"{BACKEND}: timed {name} at batch {batch}", file=sys.stderr)
    limits = {"gflops": rate / 1e9, "gb_per_s": bandwidth / 1e9}
    return [
        row | limits | {"device": "GPU" if on_accelerator() else "CPU"} for row in rows
    ]


def _race(case: Case, backward: bool, seconds: float) -> list[Row]:
    steps, rows, reference = {}, {}, None
    for contender, function in case.contenders.items():
        trials = []
        for mode in _modes(case, contender):
            step = make_step(function, case.tensors, mode, backward)
            start = time.perf_counter()
            results = step()
            first, usual = time.perf_counter() - start, _seconds(step)
            if usual < 0.2:
                usual = min(usual, *(_seconds(step) for _ in range(3)))
            reference = reference or results
            error = _largest_error(results, reference)
            if not error < 1e-2:
                raise SystemExit(f"{contender} ({mode}) differs from {OURS} by {error}")
            row = {"mode": mode, "compile_s": max(first - usual, 0), "error": error}
            trials.append((usual, step, row))
        _, steps[contender], rows[contender] = min(trials, key=lambda trial: trial[0])
    times = _interleaved(steps, seconds)
    return [{"contender": name} | rows[name] | times[name] for name in steps]


def _peak_mib() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 2 ** (20 if sys.platform == "darwin" else 10)


def footprint(contender: str, mode: str, **shape: Any) -> list[Row]:
    """Peak host memory above the idle process, compiling included, and the times."""
    make_step(lambda x: [x * x], [np.ones(2, "float32")], MODES[-1], True)()
    idle = _peak_mib()
    case = make_case(**shape)
    step = make_step(case.contenders[contender], case.tensors, mode, True)
    first = _seconds(step)
    usual = (
        _interleaved({"step": step}, 0.5)["step"]["ms"] if contender == OURS else None
    )
    row = {"contender": contender, "mode": mode, "mib": _peak_mib() - idle}
    if usual:
        row |= {"ms": usual, "compile_s": first - usual / 1000}
    return [shape | row]


def phenotyping(seconds: float) -> list[Row]:
    """One training step of the default network for MIMIC-III, on encoded stays."""
    random = np.random.default_rng(0)
    labels = random.integers(0, 2, (64, 25)).astype("float32")
    steps = {}
    for routing in ("spectral", "em"):
        encoding = keras_caps.models.SeriesEncoding(76)
        network = keras_caps.models.phenotyping_network(
            encoding, list(map(str, range(25))), model=routing
        )
        core = network.get_layer("core")
        inputs = [
            random.normal(size=(64, *x.shape[1:])).astype("f") for x in core.inputs
        ]
        core.compile(keras.optimizers.Adam(), "binary_crossentropy")
        steps[routing] = functools.partial(core.train_on_batch, inputs, labels)
        steps[routing]()
    return [{"routing": k} | v for k, v in _interleaved(steps, seconds).items()]


if __name__ == "__main__":
    jobs: dict[str, Callable] = {f.__name__: f for f in (speed, footprint, phenotyping)}
    print(json.dumps(jobs[sys.argv[1]](**json.loads(sys.argv[2]))))
