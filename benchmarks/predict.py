"""Times `keras-caps predict` on simulated tables of events, and takes its peak memory.

    python benchmarks/predict.py [--events 5 50] [--parquet] [--shuffled] [--cohort]

Each table is scored by the command, in a new process, with a spectral model of the
default size. A table of 20 stays gives the cost of starting. `--cohort` times
`Cohort.from_table` in place of the command. Everything written is removed afterwards.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

VARIABLES = [f"var{number}" for number in range(20)]
EVENTS_PER_STAY, HOURS = 1000, 100
_PART_ROWS = 1_000_000
GIB = 2**30


def events(ids: np.ndarray, random: np.random.Generator) -> pa.Table:
    return pa.table(
        {
            "id": ids,
            "time": random.uniform(0, HOURS, len(ids)).round(2),
            "variable": pa.array(VARIABLES).take(
                random.choice(len(VARIABLES), len(ids))
            ),
            "value": random.normal(80, 10, len(ids)).round(1),
        }
    )


def train(out: Path) -> None:
    import pandas as pd

    from keras_caps.experiments import Cohort, train_phenotyping

    ids = np.arange(100)
    table = events(ids.repeat(EVENTS_PER_STAY), np.random.default_rng(0)).to_pandas()
    labels = pd.DataFrame({"id": ids, "a": ids % 2, "b": ids % 3 == 0})
    cohort = Cohort.from_table(table, labels, simulated=True)
    train_phenotyping(cohort, out, epochs=1, verbose=False)


def write(path: Path, count: int, shuffled: bool) -> None:
    random, stays = np.random.default_rng(1), -(-count // EVENTS_PER_STAY)
    is_csv = path.suffix == ".csv"
    kind = pyarrow.csv.CSVWriter if is_csv else pyarrow.parquet.ParquetWriter
    with kind(str(path), events(np.arange(1), random).schema) as writer:
        for start in range(0, count, _PART_ROWS):
            ids = np.arange(start, min(start + _PART_ROWS, count)) // EVENTS_PER_STAY
            ids = random.choice(stays, len(ids)) if shuffled else ids
            writer.write_table(events(ids, random))


def apart(function: Any, *arguments: Any) -> None:
    """Calls it in a new process, since a child's peak starts from its parent's."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pool.submit(function, *arguments).result()


def predict_words(run: Path, table: Path) -> list[Any]:
    out = ["--out", table.with_name("out.csv"), "--overwrite"]
    return ["-m", "keras_caps_cli", "predict", run, table, *out]


def cohort_words(table: Path, count: int) -> list[Any]:
    stays = -(-count // EVENTS_PER_STAY)
    program = f"""
import pandas as pd
from keras_caps.experiments import Cohort
labels = pd.DataFrame({{"id": range({stays})}}).eval("a = id % 2")
Cohort.from_table({str(table)!r}, labels, window=48)
"""
    return ["-c", program]


def measure(words: list[Any]) -> tuple[float, float, int]:
    """The wall seconds, CPU seconds and peak bytes of Python with these arguments."""
    start = time.perf_counter()
    with tempfile.TemporaryFile() as log:
        command = [sys.executable, *map(str, words)]
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, used = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            raise SystemExit(log.read().decode())
    peak = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - start, used.ru_utime + used.ru_stime, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--events", type=float, nargs="+", default=[5, 50], help="in millions"
    )
    parser.add_argument("--parquet", action="store_true", help="in place of CSV")
    parser.add_argument("--shuffled", action="store_true", help="mix the stays' rows")
    parser.add_argument("--cohort", action="store_true", help="time from_table")
    parser.add_argument("--scratch", type=Path, help="where to write the tables")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=flags.scratch) as scratch:
        run = Path(scratch, "run")
        table = Path(scratch, "events.parquet" if flags.parquet else "events.csv")
        if not flags.cohort:
            apart(train, run)
        print(
            "| Events | File | Seconds | Beyond starting | CPU seconds | Peak memory |"
        )
        print("|---|---|---|---|---|---|")
        starting = None
        for count in (20 * EVENTS_PER_STAY, *(round(n * 1e6) for n in flags.events)):
            apart(write, table, count, flags.shuffled)
            seconds, cpu_seconds, peak = measure(
                cohort_words(table, count)
                if flags.cohort
                else predict_words(run, table)
            )
            starting = starting or seconds
            print(
                f"| {count:,} | {table.stat().st_size / 2**20:,.0f} MiB "
                f"| {seconds:.1f} | {seconds - starting:.1f} | {cpu_seconds:.1f} "
                f"| {peak / GIB:.2f} GiB |",
                flush=True,
            )


if __name__ == "__main__":
    main()
