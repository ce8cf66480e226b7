"""Checks every routing against its reference, and times it beside einsum.

KERAS_BACKEND=jax python -m benchmarks.device

It needs only Keras and one backend, and runs on whatever device that uses. The
reference runs in float64, which no device rounds to TensorFloat-32.
"""

import argparse
import contextlib
from typing import Any

import keras

from benchmarks.speed.cases import make_case
from benchmarks.speed.names import CASES, OURS
from benchmarks.speed.race import largest_error, race
from benchmarks.speed.steps import BACKEND, MODES, make_step
from keras_caps import backend

# On a GPU the transforms may round to TensorFloat-32, with its ten bits.
TOLERANCE = 1e-2 if backend.on_accelerator() else 1e-3


def _results(name: str, tensors: list, **options: Any) -> list:
    function = make_case(name, 1, **options).contenders[OURS]
    results = make_step(function, tensors, MODES[0], True)()
    return [keras.ops.convert_to_numpy(x) for x in results]


def errors(name: str, batch: int) -> list[float]:
    """Of the default path and the portable one, in any output or gradient."""
    tensors = make_case(name, batch).tensors
    wide: Any = contextlib.nullcontext()
    if BACKEND == "jax":
        import jax

        wide = jax.enable_x64()
    with wide:
        doubles = [x.astype("float64") for x in tensors]
        expected = _results(name, doubles, compute_path="reference", dtype="float64")
    return [
        largest_error(_results(name, tensors, compute_path=path), expected)
        for path in ("auto", "portable")
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--batch", type=int, default=64, help="for the timing")
    parser.add_argument("--seconds", type=float, default=1, help="for each race")
    flags = parser.parse_args()
    print(f"{BACKEND} on a {'GPU' if backend.on_accelerator() else 'CPU'}\n")
    print("| Case | Path | Error | Portable's | ms | Einsum's | Ratio |")
    print("|---" * 7 + "|")
    wrong = []
    for name in flags.cases:
        found = errors(name, min(flags.batch, 8))
        cells = [CASES[name], "", *(f"{error:.0e}" for error in found), "", "", ""]
        if all(error < TOLERANCE for error in found):
            rows = race(make_case(name, flags.batch), True, flags.seconds)
            rows.sort(key=lambda row: -row["ms"])  # so that the better mode is kept
            ms = {row["contender"]: row["ms"] for row in rows}
            ours, best = ms.pop(OURS), min(ms.values())
            cells[1] = next(row["path"] for row in rows if row["contender"] == OURS)
            cells[4:] = f"{ours:.2f}", f"{best:.2f}", f"{best / ours:.1f}x"
        else:
            wrong.append(name)
        print(f"| {' | '.join(cells)} |", flush=True)
    if wrong:
        raise SystemExit(f"Further than {TOLERANCE} from the reference: {wrong}")


if __name__ == "__main__":
    main()
