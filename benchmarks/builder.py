"""Times a MIMIC builder on simulated tables, from CSV to finished dataset.

    python benchmarks/builder.py [--dataset NAME] [--rows 5 50] [--gzip] [--repeats N]

The tables have the real files' row width, quoting and share of ignored rows. Each size
is built in a new process, and everything written is removed afterwards.
"""

import argparse
import contextlib
import dataclasses
import gzip
import io
import multiprocessing
import os
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

DATASETS = [f"mimic{n}_{task}" for n in "34" for task in ("phenotyping", "mortality")]
ROWS_PER_STAY = {"phenotyping": 7_750, "mortality": 13_300}
GIB = 2**30


@dataclasses.dataclass(frozen=True)
class Build:
    rows: int
    stays: int
    size: int
    import_seconds: float
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    baseline_seconds: float = 0


def event_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if "events." in path.name.lower())


def generate(dataset: str, folder: Path, rows: float, packed: bool) -> None:
    import tfds_builders

    stays = max(round(rows / ROWS_PER_STAY[dataset.partition("_")[2]]), 7)
    getattr(tfds_builders, dataset).simulate(folder, stays=stays, full_load=True)
    for path in event_files(folder) if packed else ():
        with path.open("rb") as plain, gzip.open(f"{path}.gz", "wb", 1) as target:
            shutil.copyfileobj(plain, target, 1 << 20)
        path.unlink()


def build(dataset: str, config: str, folder: Path, data_dir: Path) -> Build:
    start = time.perf_counter()
    # TFDS would import TensorFlow in the middle of the build, to write its records.
    import tensorflow  # noqa: F401

    import tfds_builders

    prepare = getattr(tfds_builders, dataset).prepare
    imported, cpu = time.perf_counter(), time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        builder = prepare(folder, config=config, data_dir=data_dir)
    account = builder.info.metadata["account"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return Build(
        rows=account["events"]["read"],
        stays=account["stays"]["kept"],
        size=sum(path.stat().st_size for path in event_files(folder)),
        import_seconds=imported - start,
        seconds=time.perf_counter() - imported,
        cpu_seconds=time.process_time() - cpu,
        peak_bytes=peak if sys.platform == "darwin" else peak * 1024,
    )


def filter_with_pandas(dataset: str, folder: Path) -> float:
    """The baseline: only the first step of a build, the way it is usually written."""
    import pandas as pd

    from tfds_builders.icu.benchmarks import BENCHMARKS
    from tfds_builders.icu.variables import VARIABLE_OF_ITEM

    benchmark = BENCHMARKS[dataset]
    columns, spell = benchmark.columns(labelled=False), benchmark.database.spell
    start = time.perf_counter()
    for path in event_files(folder):
        for chunk in pd.read_csv(
            path,
            usecols=columns[path.name.partition(".")[0].upper()],
            dtype={spell("VALUE"): str, spell("VALUEUOM"): str},
            chunksize=500_000,
        ):
            chunk[chunk[spell("ITEMID")].isin(VARIABLE_OF_ITEM)]
    return time.perf_counter() - start


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(rows: float, flags: argparse.Namespace) -> Build:
    with tempfile.TemporaryDirectory(dir=flags.scratch) as folder:
        dataset, tables = flags.dataset, Path(folder, "tables")
        in_new_process(generate, dataset, tables, rows, flags.gzip)
        builds = [
            in_new_process(build, dataset, flags.config, tables, Path(folder, str(n)))
            for n in range(flags.repeats)
        ]
        baseline = in_new_process(filter_with_pandas, dataset, tables)
    fastest = min(builds, key=lambda one: one.seconds)
    peak = max(one.peak_bytes for one in builds)
    return dataclasses.replace(fastest, peak_bytes=peak, baseline_seconds=baseline)


def report(builds: list[Build], dataset: str) -> str:
    from tfds_builders.icu.databases import EVENT_TABLES
    from tfds_builders.icu.published import COUNTS

    latest = COUNTS[dataset.partition("_")[0]][-1]
    full_rows = sum(latest.rows[name] for name in EVENT_TABLES)
    lines = [
        "| Simulated rows | Stays | Files, GB | Build, s | CPU, s | M rows/s "
        "| Peak memory, GiB | Imports, s | pandas, reading and filtering only, s |",
        "|---:" * 9 + "|",
    ]
    for b in builds:
        lines.append(
            f"| {b.rows / 1e6:.1f} M | {b.stays:,} | {b.size / 1e9:.2f} "
            f"| {b.seconds:.1f} | {b.cpu_seconds:.1f} | {b.rows / b.seconds / 1e6:.2f} "
            f"| {b.peak_bytes / GIB:.2f} | {b.import_seconds:.1f} "
            f"| {b.baseline_seconds:.1f} |"
        )
    small, large = builds[0], builds[-1]
    if large.rows > small.rows:
        reach = (full_rows - large.rows) / (large.rows - small.rows)
        seconds = large.seconds + reach * (large.seconds - small.seconds)
        peak = large.peak_bytes + reach * max(large.peak_bytes - small.peak_bytes, 0)
        lines.append(
            f"| {full_rows / 1e6:.1f} M, the full database, projected | | "
            f"| {seconds:.0f} | | {full_rows / seconds / 1e6:.2f} "
            f"| {peak / GIB:.2f} | | |"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--dataset", choices=DATASETS, default=DATASETS[0])
    parser.add_argument("--config", choices=("benchmark", "clean"), default="benchmark")
    parser.add_argument(
        "--repeats",
        type=int,
        default=1,
        help="builds of each size; the least time and the most memory are reported",
    )
    parser.add_argument(
        "--rows",
        type=float,
        nargs="+",
        default=[5, 50],
        metavar="MILLIONS",
        help="the sizes; the projection is the line through the least and the greatest",
    )
    parser.add_argument("--gzip", action="store_true", help="gzip the event tables")
    parser.add_argument("--scratch", help="a folder with 0.11 GB free per million rows")
    flags = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    sizes = sorted(set(flags.rows))
    print(report([measure(size * 1e6, flags) for size in sizes], flags.dataset))


if __name__ == "__main__":
    main()
