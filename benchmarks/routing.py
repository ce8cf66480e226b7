"""Times the routing layers beside the same maths written with `einsum`.

python benchmarks/routing.py                  # everything, on every installed backend
python benchmarks/routing.py --parts speed --backends tensorflow --cases dynamic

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
from speed.names import CASES, OURS

MODES = {"tensorflow": ["graph", "xla"], "jax": ["xla"], "torch": ["eager"]}
PARTS = ("speed", "single", "onnx", "memory", "scaling")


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
    """Each row has its ratio to our time in the same process."""
    tables = []
    for run in range(flags.runs):
        table = measure(backend, job, cases=flags.cases, seconds=flags.seconds, **more)
        ours = table[table.contender == OURS].set_index("case").ms
        tables.append(table.assign(run=run, ratio=table.ms / table.case.map(ours)))
    return pd.concat(tables, ignore_index=True)


def _show_lowest(title: str, table: pd.DataFrame) -> None:
    rows = []
    for case, races in table.groupby("case", sort=False):
        einsum, svd = (races[races.contender == who] for who in ("einsum", "svd"))
        lowest = einsum.loc[einsum.ratio.idxmin()]
        ours = races[(races.contender == OURS) & (races.run == lowest.run)].iloc[0]
        row = {
            "Case": CASES[case],
            OURS: f"{ours.ms:.3g} {ours.get('mode', '')}".strip(),
            "Einsum": f"{lowest.ms:.3g} {lowest.get('mode', '')}".strip(),
            "To einsum": f"{lowest.ratio:.2f}x",
        }
        if "default_ms" in ours and title.startswith("tensorflow, one"):
            plain = races[races.contender == OURS].set_index("run").default_ms
            for heading, column in ("Both plain", "default_ms"), ("Ours plain", "ms"):
                row[heading] = f"{(einsum.set_index('run')[column] / plain).min():.2f}x"
        if "share" in ours:
            row["To SVD"] = f"{svd.ratio.min():.1f}x" if len(svd) else ""
            row |= {"Of the arithmetic": f"{ours.share:.0%}", "Path": ours.path}
        rows.append(row)
    show(f"{title}: median ms in the lowest of {table.run.max() + 1} runs", rows)
    print(f"\nContenders differ by at most {table.error.max():.0e}.")


def speed(backend: str, flags: argparse.Namespace) -> pd.DataFrame:
    table = _runs(backend, "speed", flags)
    _show_lowest(f"{backend}, batch 64, forward and backward", table)
    print(f"A large matrix product runs at {table.gflops.median():.0f} GFLOP/s.")
    chart(table, flags.out / f"speed-{backend}.png")
    return table


def single(backend: str, flags: argparse.Namespace) -> pd.DataFrame:
    table = _runs(backend, "speed", flags, batch=1)
    _show_lowest(f"{backend}, one example, forward", table)
    return table


def onnx(backend: str, flags: argparse.Namespace) -> pd.DataFrame:
    table = _runs(backend, "onnx", flags)
    _show_lowest("ONNX Runtime, one example", table)
    return table


def chart(table: pd.DataFrame, path: Path) -> None:
    einsum = table[table.contender == "einsum"]
    ratios = einsum.groupby("case", sort=False).ratio.min().rename(index=CASES)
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
    parser.add_argument("--runs", type=int, default=3, help="each in a new process")
    parser.add_argument("--seconds", type=float, default=1, help="for each race")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"))
    flags = parser.parse_args()
    flags.out.mkdir(parents=True, exist_ok=True)
    plt.switch_backend("agg")
    parts = {part.__name__: part for part in (speed, single, onnx, memory, scaling)}
    for backend in flags.backends:
        for name in flags.parts:
            if name == "onnx" and backend != "tensorflow":
                continue
            table = parts[name](backend, flags)
            table.to_csv(flags.out / f"{name}-{backend}.csv", index=False)


if __name__ == "__main__":
    main()
