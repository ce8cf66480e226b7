"""Times the routing layers beside a textbook version and an einsum version.

python benchmarks/routing.py                  # everything, on every installed backend
python benchmarks/routing.py --parts speed --cases svd-small svd-large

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

OURS = "keras-caps"
CASES = {
    "svd-small": "top singular vector, 25x32x15",
    "svd-large": "top singular vector, 10x1152x16",
    "dynamic": "dynamic, 1152x8 to 10x16",
    "agglomerative": "agglomerative, 1152x8 to 10x16",
    "em-small": "EM, 32x15 to 25x15",
    "em-large": "EM, 1152x16 to 10x16",
    "conv-em": "EM convolution, 8 to 16 types",
}
MODES = {"tensorflow": ["graph", "xla"], "jax": ["xla"], "torch": ["eager"]}
PARTS = ("speed", "memory", "scaling", "phenotyping")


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


def spread(row: Any) -> str:
    digits = 0 if row.ms >= 100 else 1 if row.ms >= 1 else 2
    return f"{row.ms:.{digits}f} ({row.low_ms:.{digits}f}-{row.high_ms:.{digits}f})"


def speed(backend: str, flags: argparse.Namespace) -> pd.DataFrame:
    names = "cases", "batches", "passes", "seconds"
    table = measure(backend, "speed", **{name: getattr(flags, name) for name in names})
    for (batch, direction), part in table.groupby(["batch", "pass"], sort=False):
        rows = []
        for case, race in part.groupby("case", sort=False):
            ours, textbook, einsum = race.itertuples()
            rows.append(
                {
                    "Case": CASES[case],
                    OURS: spread(ours),
                    "Textbook": f"{spread(textbook)} {textbook.mode}",
                    "Einsum": f"{spread(einsum)} {einsum.mode}",
                    "To textbook": f"{textbook.ms / ours.ms:.1f}x",
                    "To einsum": f"{einsum.ms / ours.ms:.2f}x",
                    "Compile": f"{ours.compile_s:.1f} s",
                    "Of the limit": f"{ours.share_of_limit:.0%}",
                }
            )
        passes = "forward and backward" if direction == "both" else "forward"
        show(f"{backend}, batch {batch}, {passes}: median ms (quartiles)", rows)
    first = table.iloc[0]
    print(
        f"\nThis {first.device} multiplies matrices at {first.gflops:.0f} GFLOP/s and "
        f"reads at {first.gb_per_s:.0f} GB/s. The largest relative difference between "
        f"contenders, in an output or a gradient, was {table.error.max():.0e}."
    )
    chart(table, flags.out / f"speed-{backend}.png")
    return table


def chart(table: pd.DataFrame, path: Path) -> None:
    batch, direction = table.batch.max(), table["pass"].min()
    part = table[(table.batch == batch) & (table["pass"] == direction)]
    times = part.pivot(index="case", columns="contender", values="ms")
    times = times.loc[part.case.unique()].rename(index=CASES)
    ratios = times.rdiv(times.textbook, axis=0)[[OURS, "einsum", "textbook"]]
    axes = ratios.plot.barh(figsize=(8, 5), width=0.8, color=["C0", "C1", "0.6"])
    for bars in axes.containers[:2]:
        axes.bar_label(bars, fmt="%.1fx", padding=2, fontsize=8)
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.legend(title=None)
    axes.set(xlabel=f"Speed relative to the textbook version, batch {batch}", ylabel="")
    plt.savefig(path, dpi=110, bbox_inches="tight")
    plt.close()


def memory(backend: str, flags: argparse.Namespace) -> pd.DataFrame:
    table = pd.concat(
        measure(backend, "footprint", contender=who, mode=mode, name=case, batch=64)
        for case in flags.cases
        for who in (OURS, "textbook", "einsum")
        for mode in MODES[backend][: 1 if who == OURS or "svd" in case else None]
    )
    least = table.groupby(["name", "contender"], sort=False).mib.min()
    rows = [
        {"Case": CASES[case]}
        | {who: f"{mib:.0f}" for who, mib in least[case].items()}
        | {"Share of textbook": f"{least[case][OURS] / least[case]['textbook']:.2f}"}
        for case in flags.cases
    ]
    show(f"{backend}, batch 64: peak MiB above an idle process", rows)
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
            row[title] = "-"
            if "batch" in shape or case != "conv-em":
                large = run(case, **shape)
                row[title] = f"{large.ms / base.ms:.1f}x, {large.mib / base.mib:.1f}x"
        row["Compile, 15 iterations"] = "-"
        if case != "conv-em" and "svd" not in case:
            row["Compile, 15 iterations"] = (
                f"{run(case, iterations=15).compile_s:.0f} s"
            )
        rows.append(row)
    show(f"{backend}: growth in time, and in memory", rows)
    return pd.concat(tables)


def phenotyping(backend: str, flags: argparse.Namespace) -> pd.DataFrame:
    table = measure(backend, "phenotyping", seconds=3 * flags.seconds)
    spectral, em = table.itertuples()
    row = {"Spectral": spread(spectral), "EM": spread(em)}
    row["EM over spectral"] = f"{em.ms / spectral.ms:.2f}x"
    show(f"{backend}: one training step of the phenotyping network, ms", [row])
    return table


def main() -> None:
    installed = [name for name in MODES if importlib.util.find_spec(name)]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for flag, choices in {
        "--parts": PARTS,
        "--cases": CASES,
        "--backends": installed,
        "--passes": ("both", "forward"),
    }.items():
        parser.add_argument(flag, nargs="+", choices=choices, default=list(choices))
    parser.add_argument("--batches", nargs="+", type=int, default=[64, 1])
    parser.add_argument("--seconds", type=float, default=3, help="for each race")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"))
    flags = parser.parse_args()
    flags.out.mkdir(parents=True, exist_ok=True)
    plt.switch_backend("agg")
    parts = {part.__name__: part for part in (speed, memory, scaling, phenotyping)}
    for backend in flags.backends:
        for name in flags.parts:
            table = parts[name](backend, flags)
            table.to_csv(flags.out / f"{name}-{backend}.csv", index=False)


if __name__ == "__main__":
    main()
