"""The measurements. Each runs in a process of its own, and returns rows."""

import contextlib
import ctypes
import functools
import gc
import itertools
import json
import math
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import numpy as np

from benchmarks.speed.baselines import BASELINES
from benchmarks.speed.cases import Case, make_case
from benchmarks.speed.names import CASES, OURS, SPECS
from benchmarks.speed.race import (
    Row,
    checked_error,
    interleaved,
    modes,
    race,
    seconds_of,
    tracing_in,
)
from benchmarks.speed.steps import BACKEND, MODES, Step, make_step
from keras_caps import backend


def _operations_a_second() -> float:
    """In the framework's own large matrix product."""
    square = np.ones((1536, 1536), "float32")
    step = make_step(lambda x: [x @ x], [square], MODES[0], False)
    return 2 * 1536**3 / min(seconds_of(step) for _ in range(8))


def speed(
    cases: list[str], seconds: float, runs: int, batches: list[int], **options: Any
) -> list[Row]:
    """Forward and backward, or for one example forward alone."""
    rate, rows = _operations_a_second(), []
    for name, batch in itertools.product(cases, batches):
        case = make_case(name, batch, **options)
        least = case.operations * (3 if batch > 1 else 1) / rate
        for row in race(case, batch > 1, seconds, runs):
            row |= {"case": name, "batch": batch, "share": 1000 * least / row["ms"]}
            rows.append(row | {"gflops": rate / 1e9})
        print(f"{BACKEND}: timed {name} at batch {batch}", file=sys.stderr)
    return rows


def threads(
    cases: list[str], seconds: float, runs: int, batches: list[int]
) -> list[Row]:
    """A training step with one thread for the kernels, and with all of them."""
    from keras_caps.backend.native.threads import use

    def on_threads(count: int, step: Callable[[], Any]) -> None:
        # An eager call sets the number itself, where a traced one keeps the last.
        with mock.patch.object(backend._chosen(), "thread_count", lambda: count):
            use(count)
            step()

    rows, counts = [], (1, backend.thread_count())
    for name, batch in itertools.product(cases, batches):
        case = make_case(name, batch)
        step = make_step(case.ours, case.tensors, MODES[0], True)
        steps = {str(n): functools.partial(on_threads, n, step) for n in counts}
        for _ in range(runs):
            ms = interleaved(steps, seconds)
            one, every = (ms[str(n)] for n in counts)
            rows.append({"case": name, "batch": batch, "one": one, "all": every})
    return rows


def _evenness(blocks: int, tasks: int, steps: int, threads: int = 16) -> float:
    """The share of the time that so many threads are busy, if steps cost the same."""
    longest = math.ceil(tasks / threads) * math.ceil(steps / blocks)
    return tasks * steps / blocks / (threads * longest)


def tasks(cases: list[str], batches: list[int]) -> list[Row]:
    """How a kernel cuts up its work, which is the same on any number of cores."""
    from keras_caps.ops.fused import passes

    rows = []
    for name, batch in itertools.product(cases, batches):
        case = make_case(name, batch)
        with mock.patch.object(passes, "passes", wraps=passes.passes) as made:
            case.ours(*case.tensors)
        shapes = made.call_args.args[2]
        forward: Any = passes.passes(*made.call_args.args)[0]
        routing = forward.routing
        layout = routing.layout(routing.rows(shapes))
        sweep, tiles = layout.sweep_blocks(), layout.tiles_in_wave
        blocks, sets, _ = layout.weight_blocks(shapes[2][0] if shapes[2:] else 1)
        width = layout.slices * layout.rows_in_tile
        full_waves, rest = divmod(layout.rows, layout.rows_in_wave)
        lanes = (full_waves * tiles + math.ceil(rest / width)) * width * layout.steps
        row = {"case": name, "batch": batch, "waves": layout.waves}
        row["lanes"] = layout.rows * layout.children / lanes
        for stage, cuts in ("sweep", (sweep, tiles)), ("weight", (blocks, sets)):
            row[f"{stage}_tasks"] = count = math.prod(cuts)
            row[f"{stage}_evenness"] = _evenness(cuts[0], count, layout.steps)
        rows.append(row)
    return rows


def _model(case: Case) -> keras.Model:
    """With a shared transform, the model takes any number of children."""
    variable = case.routing.share_transform
    inputs = [
        keras.Input((None, *x.shape[2:]) if variable else x.shape[1:])
        for x in case.tensors[:2]
    ]
    return keras.Model(inputs, case.layer(inputs))


def _routed_as(contender: str, case: Case, name: str) -> Any:
    if contender == OURS:
        return contextlib.nullcontext()
    return case.routed_by(BASELINES.get(SPECS[name].routing))


def _in_onnx_runtime(case: Case) -> Step:
    import onnxruntime

    model = _model(case)
    model(case.tensors[:2])
    with tempfile.TemporaryDirectory() as folder:
        model.export(f"{folder}/model.onnx", format="onnx", verbose=False)
        session = onnxruntime.InferenceSession(f"{folder}/model.onnx")
    names = [given.name for given in session.get_inputs()]
    return lambda: session.run(None, dict(zip(names, case.tensors[:2], strict=True)))


def _in_keras(case: Case, mode: str) -> Step:
    model = _model(case)
    model.compile(jit_compile=mode.startswith("xla"))
    step = functools.partial(model.predict_on_batch, case.tensors[:2])
    with tracing_in(mode):
        step()
    return step


def _served(
    name: str, steps: dict[tuple[str, str], Step], seconds: float, runs: int
) -> list[Row]:
    """Times one example, in a step for each contender and mode."""
    ours, *others = (step() for step in steps.values())
    error = max(checked_error(f"A contender in {name}", ours, x) for x in others)
    row = {"case": name, "batch": 1, "error": error}
    return [
        row | {"contender": who, "mode": mode, "run": run, "ms": ms}
        for run in range(runs)
        for (who, mode), ms in interleaved(steps, seconds).items()
    ]


def onnx(cases: list[str], seconds: float, runs: int) -> list[Row]:
    """One example, in an exported model."""
    rows = []
    for name in cases:
        case, steps = make_case(name, 1), {}
        if "svd" in case.contenders:
            continue  # ONNX has no decomposition, so there is no baseline.
        for who in OURS, "einsum":
            with _routed_as(who, case, name):
                steps[who, ""] = _in_onnx_runtime(case)
        rows += _served(name, steps, seconds, runs)
    return rows


def predict(cases: list[str], seconds: float, runs: int) -> list[Row]:
    """One example, through `Model.predict_on_batch`."""
    rows = []
    for name in cases:
        case = make_case(name, 1)
        steps: dict[tuple[str, str], Step] = {}
        for who in OURS, "einsum":
            with _routed_as(who, case, name):
                steps |= {(who, x): _in_keras(case, x) for x in modes(case, who)}
        rows += _served(name, steps, seconds, runs)
    return rows


def _mib(field: str) -> float:
    found = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[0]) / 1024


def _settled_mib() -> float:
    """Hands what has been freed back to the system, and forgets the peak."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return _mib("VmRSS")


def footprint(contender: str, mode: str, **shape: Any) -> list[Row]:
    """A step's time, and its peak host memory with all it holds. Linux only."""

    def compiled(**shape: Any) -> Callable[[], Any]:
        case = make_case(**shape)
        step = make_step(case.contenders[contender], case.tensors, mode, True)
        step()
        return step

    # A small step loads the compilers, which are no part of the figure.
    compiled(
        name="spectral-odd" if "spectral" in CASES[shape["name"]] else "dynamic-odd",
        batch=6,
    )
    idle = _settled_mib()
    step = compiled(**shape)
    _settled_mib()
    step()
    mib = _mib("VmHWM") - idle
    ms = interleaved({"step": step}, 0.5)["step"] if contender == OURS else None
    return [shape | {"contender": contender, "mode": mode, "mib": mib, "ms": ms}]


if __name__ == "__main__":
    jobs: dict[str, Callable] = {
        f.__name__: f for f in (speed, predict, threads, tasks, onnx, footprint)
    }
    print(json.dumps(jobs[sys.argv[1]](**json.loads(sys.argv[2]))))
