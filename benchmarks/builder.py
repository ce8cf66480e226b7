"""Times the MIMIC-III builder on simulated tables, from CSV to finished dataset.

    python benchmarks/builder.py [--rows 5 50] [--gzip] [--scratch FOLDER]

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

# CHARTEVENTS and LABEVENTS of MIMIC-III v1.4.
FULL_ROWS = 330_712_483 + 27_854_055
ROWS_PER_STAY = 7_750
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


def generate(folder: Path, rows: float, packed: bool) -> None:
    from tfds_builders.mimic3_phenotyping import simulate

    simulate(folder, stays=max(round(rows / ROWS_PER_STAY), 7), full_load=True)
    for path in folder.glob("*EVENTS.csv") if packed else ():
        with path.open("rb") as plain, gzip.open(f"{path}.gz", "wb", 1) as target:
            shutil.copyfileobj(plain, target, 1 << 20)
        path.unlink()


def build(folder: Path, data_dir: Path) -> Build:
    start = time.perf_counter()
    # TFDS would import TensorFlow in the middle of the build, to write its records.
    import tensorflow  # noqa: F401

    from tfds_builders.mimic3_phenotyping import prepare

    imported, cpu = time.perf_counter(), time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        account = prepare(folder, data_dir=data_dir).info.metadata["account"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return Build(
        rows=account["events"]["read"],
        stays=account["stays"]["kept"],
        size=sum(path.stat().st_size for path in folder.glob("*EVENTS.*")),
        import_seconds=imported - start,
        seconds=time.perf_counter() - imported,
        cpu_seconds=time.process_time() - cpu,
        peak_bytes=peak if sys.platform == "darwin" else peak * 1024,
    )


def filter_with_pandas(folder: Path) -> float:
    """The baseline: only the first step of a build, the way it is usually written."""
    import pandas as pd

    from tfds_builders.mimic3_phenotyping.sources import COLUMNS, EVENT_TABLES
    from tfds_builders.mimic3_phenotyping.variables import VARIABLE_OF_ITEM

    start = time.perf_counter()
    for name in EVENT_TABLES:
        for chunk in pd.read_csv(
            next(folder.glob(f"{name}.*")),
            usecols=COLUMNS[name],
            dtype={"VALUE": str, "VALUEUOM": str},
            chunksize=500_000,
        ):
            chunk[chunk.ITEMID.isin(VARIABLE_OF_ITEM)]
    return time.perf_counter() - start


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(rows: float, packed: bool, scratch: str | None) -> Build:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        tables = Path(folder, "tables")
        in_new_process(generate, tables, rows, packed)
        result = in_new_process(build, tables, Path(folder, "prepared"))
        baseline = in_new_process(filter_with_pandas, tables)
    return dataclasses.replace(result, baseline_seconds=baseline)


def report(builds: list[Build]) -> str:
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
        reach = (FULL_ROWS - large.rows) / (large.rows - small.rows)
        seconds = large.seconds + reach * (large.seconds - small.seconds)
        peak = large.peak_bytes + reach * max(large.peak_bytes - small.peak_bytes, 0)
        lines.append(
            f"| {FULL_ROWS / 1e6:.1f} M, the full database, projected | | "
            f"| {seconds:.0f} | | {FULL_ROWS / seconds / 1e6:.2f} "
            f"| {peak / GIB:.2f} | | |"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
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
    print(report([measure(size * 1e6, flags.gzip, flags.scratch) for size in sizes]))


if __name__ == "__main__":
    main()
