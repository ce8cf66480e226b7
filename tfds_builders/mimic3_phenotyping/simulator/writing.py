"""Writes a simulated cohort as raw tables, and prepares it."""

import contextlib
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from tfds_builders.errors import DataError
from tfds_builders.mimic3_phenotyping import resources, sources
from tfds_builders.mimic3_phenotyping.builder import Mimic3Phenotyping, prepare
from tfds_builders.mimic3_phenotyping.simulator import people
from tfds_builders.sourced import PathLike

DEFAULT_STAYS = 3_000
MIN_STAYS = 7
# Raise this whenever a seed gives other tables, so that old ones are not reused.
_VERSION = 2
_MARKER = "SIMULATED.md"
_HOURS_PER_BATCH = 40_000
# The full database has 17% of its rows among the benchmark's items.
_OTHER_ROWS_PER_KEPT_ROW = 83 / 17
_LOAD_REPEATS = 3


def _claim(folder: Path) -> None:
    """Makes sure that writing into `folder` overwrites nothing but a simulation."""
    names = [*(f"{table}.csv" for table in sources.COLUMNS), *resources.CHECKSUMS]
    folder.mkdir(parents=True, exist_ok=True)
    is_taken = sources.holds_raw_tables(folder) or any(
        (folder / name).exists() for name in names
    )
    if is_taken and not (folder / _MARKER).exists():
        raise DataError(
            f"{folder} holds tables that the simulator did not write. Give "
            "another folder."
        )
    (folder / _MARKER).write_text("These tables are simulated. No patient is real.\n")
    # ICUSTAYS is written last, so an interrupted run leaves nothing that can be built.
    (folder / "ICUSTAYS.csv").unlink(missing_ok=True)


def _write_table(table: pd.DataFrame, path: Path) -> None:
    table = table.reset_index(drop=True)
    table.insert(0, "ROW_ID", table.index + 1)
    partial = path.with_name(f".{path.name}")
    with partial.open("w", newline="") as stream:
        stream.write(",".join(f'"{name}"' for name in table) + "\n")
        table.to_csv(
            stream,
            header=False,
            index=False,
            date_format="%Y-%m-%d %H:%M:%S",
            lineterminator="\n",
        )
    partial.replace(path)


def simulate(
    folder: PathLike,
    *,
    stays: int = DEFAULT_STAYS,
    seed: int = 0,
    full_load: bool = False,
) -> Path:
    """Writes raw tables and resource files of a simulated cohort, and gives `folder`.

    Args:
        folder: Where to write. Only an earlier simulation is overwritten.
        stays: The number of examples that the tables give.
        seed: The same seed gives the same files.
        full_load: Whether to chart as densely as the real database, with its 83% of
            rows that the benchmark ignores. It is for timing the builder.
    """
    # Imported here, since SciPy's filters take a second to load.
    from tfds_builders.mimic3_phenotyping.simulator.charting import Chart
    from tfds_builders.mimic3_phenotyping.simulator.physiology import Physiology

    if stays < MIN_STAYS or seed < 0:
        raise DataError(
            f"A simulated cohort needs at least {MIN_STAYS} stays and a seed of 0 or "
            f"more. Received: stays={stays}, seed={seed}"
        )
    folder = Path(folder).expanduser()
    _claim(folder)
    random, physiology = np.random.default_rng(seed), Physiology()
    cohort = people.draw_stays(stays, random)
    severity = physiology.diagnose(len(cohort), random)
    repeats, clutter = (
        (_LOAD_REPEATS, _OTHER_ROWS_PER_KEPT_ROW) if full_load else (1, 0.02)
    )
    batches = cohort.hours.cumsum() // (_HOURS_PER_BATCH // (10 if full_load else 1))
    with contextlib.ExitStack() as stack:
        chart = Chart(
            {
                name: stack.enter_context((folder / f"{name}.csv").open("wb"))
                for name in sources.EVENT_TABLES
            }
        )
        for _, batch in cohort.groupby(batches):
            stay, hour, course = physiology.course(
                severity[batch.index], batch.hours.to_numpy(), random
            )
            system = batch.new_system.to_numpy(int)[stay]
            events = chart.measure(course, hour == 0, system, repeats, random)
            others = round(clutter * sum(len(part.hour) for part in events))
            events.append(chart.clutter(others, len(hour), random))
            chart.write(events, batch, stay, hour, random)
    (folder / resources.DEFINITIONS).write_text(people.definitions())
    (folder / resources.TEST_LIST).write_text(people.split_list(cohort, "test"))
    (folder / resources.VALIDATION_LIST).write_text(
        people.split_list(cohort, "validation")
    )
    for name, table in people.small_tables(cohort, severity, random).items():
        _write_table(table, folder / f"{name}.csv")
    return folder


def prepare_simulated(
    *,
    stays: int = DEFAULT_STAYS,
    seed: int = 0,
    config: str = "benchmark",
    data_dir: PathLike | None = None,
) -> Mimic3Phenotyping:
    """Simulates a cohort under the data folder, and builds it like the real one."""
    root = Path(Mimic3Phenotyping(data_dir=data_dir).data_dir_root)
    folder = root / "downloads" / "simulated" / f"v{_VERSION}-{stays}-stays-seed-{seed}"
    if not (folder / "ICUSTAYS.csv").exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        # Several processes may do this at once, as in a parallel search.
        with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
            written = simulate(Path(scratch, "tables"), stays=stays, seed=seed)
            if not (folder / "ICUSTAYS.csv").exists():
                shutil.rmtree(folder, ignore_errors=True)
                with contextlib.suppress(OSError):
                    written.rename(folder)
    return prepare(folder, config=config, data_dir=data_dir)
