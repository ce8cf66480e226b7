"""Times the routing layers beside the same maths written with `einsum`.

python benchmarks/routing.py                  # everything, on every installed backend
python benchmarks/routing.py --parts speed --cases dynamic --batches 2 8

Run it on a quiet machine. It prints Markdown tables, and writes CSV files and a chart.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from speed.names import CASES, EMPTY, OURS

MODES = {"tensorflow": ["graph", "xla"], "jax": ["xla"], "torch": ["eager"]}
# These parts put a baseline into a model as it is traced, and PyTorch traces nothing.
ONLY_ON = {"onnx": ["tensorflow"], "predict": ["tensorflow", "jax"]}
# `speed/__init__.py` reads the first of these for the kernels.
WITHOUT_AVX512 = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
}


def measure(backend: str, job: str, **arguments: Any) -> pd.DataFrame:
    """Runs a job of `speed/measure.py` in a fresh process."""
    finished = subprocess.run(
        [sys.executable, "-m", "benchmarks.speed.measure", job, json.dumps(arguments)],
        cwd=Path(__file__).resolve().parents[1],
        env={"TF_CPP_MIN_LOG_LEVEL": "3", **os.environ, "KERAS_BACKEND": backend},
        stdout=subprocess.PIPE,
        stderr=None if job == "speed" else subprocess.PIPE,
        text=True,
    )
    if finished.returncode:
        raise SystemExit(f"{finished.stderr or ''}{job} failed for {arguments}")
    return pd.DataFrame(json.loads(finished.stdout.splitlines()[-1]))


def show(title: str, rows: list[dict[str, Any]]) -> None:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    print(f"\n### {title}\n")
    for line in lines:
        print("| " + " | ".join(map(str, line)) + " |", flush=True)


def _runs(backend: str, job: str, flags: argparse.Namespace, **more: Any) -> Any:
    arguments = {"cases": flags.cases, "seconds": flags.seconds, "runs": flags.runs}
    return measure(backend, job, **arguments, **more)


def _ratios(table: pd.DataFrame) -> pd.DataFrame:
    """For each case and batch size, the run in which we gain least on einsum.

    Ours is in the backend's default mode, and each baseline in its better one.
    """
    rows = []
    for (case, batch, _), race in table.groupby(["case", "batch", "run"], sort=False):
        ours, best = race[race.contender == OURS], race.sort_values("ms")
        best = best.groupby("contender").first()
        row = {
            "case": case,
            "batch": batch,
            "ms": ours.ms.iloc[0],
            "xla_ms": ours.ms.iloc[-1],
        }
        row |= {"einsum_ms": best.ms["einsum"], "einsum_mode": best["mode"]["einsum"]}
        row |= {who: ms / row["ms"] for who, ms in best.ms.items()}
        row["better_modes"] = best.ms["einsum"] / best.ms[OURS]
        rows.append(row | {"share": ours.iloc[0].get("share", 0)})
    runs = pd.DataFrame(rows).sort_values("einsum", kind="stable")
    groups = runs.groupby(["case", "batch"])
    lowest = groups.head(1).sort_index().set_index(["case", "batch"])
    others = [name for name in ("svd", "better_modes") if name in runs]
    return lowest.assign(**groups[others].min()).reset_index()


def _show_lowest(title: str, table: pd.DataFrame) -> None:
    rows, has_modes = [], table["mode"][table.contender == OURS].nunique() > 1
    for _, found in _ratios(table).iterrows():
        row = {"Case": CASES[found.case], "Batch": found.batch, OURS: f"{found.ms:.3g}"}
        if has_modes:
            row["Under XLA"] = f"{found.xla_ms:.3g}"
        row["Einsum"] = f"{found.einsum_ms:.3g} {found.einsum_mode}".strip()
        row["To einsum"] = f"{found.einsum:.2f}x"
        if has_modes:
            row["Each in its better mode"] = f"{found.better_modes:.2f}x"
        if EMPTY in found:
            row["Empty graph"] = f"{found[EMPTY] * found.ms:.3g}"
            row["Its ratio"] = f"{found.einsum / found[EMPTY]:.2f}x"
        if "svd" in found:
            row["To SVD"] = f"{found.svd:.1f}x" if found.svd > 0 else ""
        if table.batch.max() > 1:
            row["Of the arithmetic"] = f"{found.share:.0%}" if found.share else ""
        rows.append(row)
    show(f"{title}: median ms in the lowest of {table.run.max() + 1} runs", rows)
    print(f"\nContenders differ by at most {table.error.max():.0e}.")


def _layer_options(flags: argparse.Namespace) -> dict[str, bool]:
    return {"as_published": True} if flags.as_published else {}


def speed(backend: str, flags: argparse.Namespace) -> pd.DataFrame:
    table = _runs(
        backend, "speed", flags, batches=flags.batches, **_layer_options(flags)
    )
    _show_lowest(f"{backend}, forward and backward", table)
    print(f"A large matrix product runs at {table.gflops.median():.0f} GFLOP/s.")
    chart(table[table.batch == table.batch.max()], flags.out / f"speed-{backend}.png")
    return table


def single(backend: str, flags: argparse.Namespace) -> pd.DataFrame:
    table = _runs(backend, "speed", flags, batches=[1], **_layer_options(flags))
    _show_lowest(f"{backend}, one example, forward", table)
    return table


def predict(backend: str, flags: argparse.Namespace) -> pd.DataFrame:
    table = _runs(backend, "predict", flags)
    _show_lowest(f"{backend}, one example, `predict_on_batch`", table)
    return table


def threads(backend: str, flags: argparse.Namespace) -> pd.DataFrame:
    table = _runs(backend, "threads", flags, batches=flags.batches)
    table["gain"] = table.one / table["all"]
    lowest = table.loc[table.groupby(["case", "batch"], sort=False).gain.idxmin()]
    rows = [
        {"Case": CASES[x.case], "Batch": x.batch, "One thread": f"{x.one:.3g}"}
        | {"All": f"{x['all']:.3g}", "Gain": f"{x.gain:.2f}x"}
        for _, x in lowest.iterrows()
    ]
    show(f"{backend}, forward and backward: ms by the kernels' threads", rows)
    return table


def tasks(backend: str, flags: argparse.Namespace) -> pd.DataFrame:
    table = measure(backend, "tasks", cases=flags.cases, batches=flags.batches)
    rows = [
        {"Case": CASES[x.case], "Batch": x.batch, "Lanes filled": f"{x.lanes:.0%}"}
        | {"Waves": x.waves, "A sweep": f"{x.sweep_tasks}, {x.sweep_evenness:.0%}"}
        | {"The weights": f"{x.weight_tasks}, {x.weight_evenness:.0%}"}
        for x in table.itertuples()
    ]
    show("The tasks of a wave, and how busy they would keep 16 threads", rows)
    return table


def onnx(backend: str, flags: argparse.Namespace) -> pd.DataFrame:
    table = _runs(backend, "onnx", flags)
    _show_lowest("ONNX Runtime, one example", table)
    return table


def chart(table: pd.DataFrame, path: Path) -> None:
    ratios = _ratios(table).set_index("case").einsum.rename(index=CASES)
    axes = ratios.plot.barh(figsize=(7, 5), width=0.7)
    axes.bar_label(axes.containers[0], fmt="%.1fx", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.set(xlabel="Speed relative to einsum (the line), lowest run", ylabel="")
    plt.savefig(path, dpi=110, bbox_inches="tight")
    plt.close()


def memory(backend: str, flags: argparse.Namespace) -> pd.DataFrame:
    table = pd.concat(
        measure(backend, "footprint", contender=who, mode=mode, name=case, batch=64)
        for case in flags.cases
        for who in (OURS, "einsum")
        for mode in MODES[backend][
            : 1 if who == OURS or "spectral" in CASES[case] else None
        ]
    )
    least = table.groupby(["name", "contender"], sort=False).mib.min()
    rows = [
        {"Case": CASES[case]}
        | {who: f"{mib:.0f}" for who, mib in least[case].items()}
        | {"Share": f"{least[case][OURS] / least[case]['einsum']:.2f}"}
        for case in flags.cases
    ]
    show(f"{backend}, batch 64: peak MiB of a step, with its inputs", rows)
    return table


def scaling(backend: str, flags: argparse.Namespace) -> pd.DataFrame:
    tables, rows = [], []

    def run(case: str, **shape: int) -> Any:
        options = {"contender": OURS, "mode": MODES[backend][0], "batch": 64} | shape
        tables.append(measure(backend, "footprint", name=case, **options))
        return tables[-1].iloc[0]

    for case in flags.cases:
        base, row = run(case), {"Case": CASES[case]}
        changes = {"10x batch": {"batch": 640}, "10x children": {"scale": 10}}
        for title, shape in changes.items():
            large = run(case, **shape)
            row[title] = f"{large.ms / base.ms:.1f}x, {large.mib / base.mib:.1f}x"
        rows.append(row)
    show(f"{backend}: growth in time, and in memory", rows)
    return pd.concat(tables)


PARTS = {
    part.__name__: part
    for part in (speed, single, predict, threads, tasks, onnx, memory, scaling)
}


def main() -> None:
    installed = [name for name in MODES if importlib.util.find_spec(name)]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for flag, choices in {
        "--parts": PARTS,
        "--cases": CASES,
        "--backends": installed,
    }.items():
        parser.add_argument(flag, nargs="+", choices=choices, default=list(choices))
    parser.add_argument("--batches", nargs="+", type=int, default=[64])
    parser.add_argument(
        "--as-published",
        action="store_true",
        help="time the layers without their scaling",
    )
    parser.add_argument(
        "--avx2", action="store_true", help="keep all contenders from using AVX-512"
    )
    parser.add_argument("--runs", type=int, default=3, help="the lowest gain is shown")
    parser.add_argument("--seconds", type=float, default=1, help="for each race")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"))
    flags = parser.parse_args()
    flags.out.mkdir(parents=True, exist_ok=True)
    plt.switch_backend("agg")
    if flags.avx2:
        os.environ |= WITHOUT_AVX512
    for backend in flags.backends:
        for name in flags.parts:
            if backend not in ONLY_ON.get(name, MODES):
                continue
            table = PARTS[name](backend, flags)
            table.to_csv(flags.out / f"{name}-{backend}.csv", index=False)


if __name__ == "__main__":
    main()
