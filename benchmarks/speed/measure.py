"""The measurements. Each runs in a process of its own, and returns rows."""

import ctypes
import gc
import json
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from benchmarks.speed.cases import Case, make_case
from benchmarks.speed.names import CASES, OURS
from benchmarks.speed.race import Row, interleaved, largest_error, race, seconds_of
from benchmarks.speed.steps import BACKEND, MODES, make_step


def _operations_a_second() -> float:
    """In the framework's own large matrix product."""
    square = np.ones((1536, 1536), "float32")
    step = make_step(lambda x: [x @ x], [square], MODES[0], False)
    return 2 * 1536**3 / min(seconds_of(step) for _ in range(8))


def speed(cases: list[str], seconds: float, batch: int = 64) -> list[Row]:
    """Forward and backward, or for one example forward alone."""
    rate, rows = _operations_a_second(), []
    for name in cases:
        case = make_case(name, batch)
        least = case.operations * (3 if batch > 1 else 1) / rate
        for row in race(case, batch > 1, seconds):
            share = 1000 * least / row["ms"]
            rows.append(row | {"case": name, "share": share, "gflops": rate / 1e9})
        print(f"{BACKEND}: timed {name} at batch {batch}", file=sys.stderr)
    return rows


def _in_onnx_runtime(case: Case, contender: str, variable: bool) -> Callable[[], Any]:
    import onnxruntime

    pose, activation, *weights = case.tensors
    inputs = [
        keras.Input((None, *x.shape[2:]) if variable else x.shape[1:])
        for x in (pose, activation)
    ]
    layer = case.layer
    if contender != OURS:
        layer = keras.layers.Lambda(
            lambda x: case.contenders[contender](*x, *map(ops.array, weights)),
            output_shape=lambda shapes: case.layer.compute_output_shape(shapes),
        )
    model = keras.Model(inputs, layer(inputs))
    model([pose, activation])
    with tempfile.TemporaryDirectory() as folder:
        model.export(f"{folder}/model.onnx", format="onnx", verbose=False)
        session = onnxruntime.InferenceSession(f"{folder}/model.onnx")
    names = [given.name for given in session.get_inputs()]
    return lambda: session.run(None, dict(zip(names, (pose, activation), strict=True)))


def onnx(cases: list[str], seconds: float) -> list[Row]:
    """One example. With a shared transform, the model takes any number of children."""
    rows = []
    for name in cases:
        case = make_case(name, 1)
        if "svd" in case.contenders:
            continue  # ONNX has no decomposition, so there is no baseline.
        variable = case.routing.share_transform
        steps = {who: _in_onnx_runtime(case, who, variable) for who in case.contenders}
        error = largest_error(*(step() for step in steps.values()))
        if not error < 1e-2:
            raise SystemExit(f"{name} differs from its baseline by {error}")
        for who, ms in interleaved(steps, seconds).items():
            rows.append({"case": name, "contender": who, "ms": ms, "error": error})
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
    jobs: dict[str, Callable] = {f.__name__: f for f in (speed, onnx, footprint)}
    print(json.dumps(jobs[sys.argv[1]](**json.loads(sys.argv[2]))))
