"""Writes a simulated cohort as raw tables."""

import contextlib
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from tfds_builders.errors import DataError
from tfds_builders.icu import resources, sources
from tfds_builders.icu.benchmarks import Benchmark
from tfds_builders.icu.databases import EVENT_TABLES, MIMIC4
from tfds_builders.icu.simulator import people
from tfds_builders.icu.simulator.schemas import SCHEMAS, Schema

DEFAULT_STAYS = 3_000
MIN_STAYS = 7
# Raise this whenever a seed gives other examples, so that old tables are not reused.
_VERSION = 2
_MARKER = "SIMULATED.md"
_HOURS_PER_BATCH = 40_000
# The full database has 17% of its rows among the benchmark's items.
_OTHER_ROWS_PER_KEPT_ROW = 83 / 17
_LOAD_REPEATS = 3
# MIMIC-IV's ids have eight digits.
_FIRST_IDS = {"SUBJECT_ID": 10**7, "HADM_ID": 2 * 10**7, "ICUSTAY_ID": 3 * 10**7}


def _claim(folder: Path, schema: Schema) -> None:
    """Makes sure that writing into `folder` overwrites nothing but a simulation."""
    names = [*resources.ORIGINS, resources.ICD10_EXTRACT]
    folder.mkdir(parents=True, exist_ok=True)
    is_taken = sources.holds_raw_tables(folder, MIMIC4) or any(
        (folder / name).exists() for name in names
    )
    if is_taken and not (folder / _MARKER).exists():
        raise DataError(
            f"{folder} holds tables that the simulator did not write. Give "
            "another folder."
        )
    for other in SCHEMAS.values():
        if other is not schema and other.path(folder, "CHARTEVENTS").exists():
            raise DataError(
                f"{folder} holds tables in {other.database.name}'s form. Give another "
                "folder."
            )
    (folder / _MARKER).write_text("These tables are simulated. No patient is real.\n")
    # ICUSTAYS is written last, so an interrupted run leaves nothing that can be built.
    schema.path(folder, "ICUSTAYS").unlink(missing_ok=True)
    for table in schema.database.columns:
        schema.path(folder, table).parent.mkdir(exist_ok=True)


def _write_table(table: pd.DataFrame, path: Path, schema: Schema) -> None:
    partial = path.with_name(f".{path.name}")
    with partial.open("w", newline="") as stream:
        stream.write(schema.header(list(table)))
        table.to_csv(
            stream,
            header=False,
            index=False,
            date_format="%Y-%m-%d %H:%M:%S",
            lineterminator="\n",
        )
    partial.replace(path)


def simulate(
    benchmark: Benchmark, folder: Path, stays: int, seed: int, full_load: bool = False
) -> Path:
    # Imported here, since SciPy's filters take a second to load.
    from tfds_builders.icu.simulator.charting import Chart
    from tfds_builders.icu.simulator.physiology import Physiology

    if stays < MIN_STAYS or seed < 0:
        raise DataError(
            f"A simulated cohort needs at least {MIN_STAYS} stays and a seed of 0 or "
            f"more. Received: stays={stays}, seed={seed}"
        )
    folder, schema = folder.expanduser(), SCHEMAS[benchmark.database]
    _claim(folder, schema)
    random, physiology = np.random.default_rng(seed), Physiology()
    cohort = people.draw_stays(stays, benchmark.task.hours or 0, random)
    if benchmark.database is MIMIC4:
        cohort[list(_FIRST_IDS)] += list(_FIRST_IDS.values())
    severity = physiology.diagnose(len(cohort), random)
    repeats, clutter = (
        (_LOAD_REPEATS, _OTHER_ROWS_PER_KEPT_ROW) if full_load else (1, 0.02)
    )
    batches = cohort.hours.cumsum() // (_HOURS_PER_BATCH // (10 if full_load else 1))
    with contextlib.ExitStack() as stack:
        chart = Chart(
            schema,
            {
                name: stack.enter_context(schema.path(folder, name).open("wb"))
                for name in EVENT_TABLES
            },
        )
        for _, batch in cohort.groupby(batches):
            stay, hour, course = physiology.course(
                severity[batch.index], batch.hours.to_numpy(), random
            )
            is_new = batch.new_system | (not schema.has_old_system)
            system = is_new.to_numpy(int)[stay]
            events = chart.measure(course, hour == 0, system, repeats, random)
            others = round(clutter * sum(len(part.hour) for part in events))
            events.append(chart.clutter(others, len(hour), random))
            chart.write(events, batch, stay, hour, random)
    diagnoses = people.draw_diagnoses(cohort, severity, random)
    cohort["DEATHTIME"] = people.draw_deaths(cohort, severity, random)
    for name, text in schema.resources(cohort).items():
        (folder / name).write_text(text)
    for name, table in schema.small_tables(cohort, diagnoses).items():
        _write_table(table, schema.path(folder, name), schema)
    return folder


def simulate_once(benchmark: Benchmark, root: Path, stays: int, seed: int) -> Path:
    """Gives a folder under `root` with that simulation, which may be there already."""
    name = f"v{_VERSION}-{stays}-stays-seed-{seed}"
    # A prepared copy is known by its source's path, so this dataset's must not move.
    if benchmark.name != "mimic3_phenotyping":
        name = f"{benchmark.name}-{name}"
    folder = root / name
    last_written = SCHEMAS[benchmark.database].path(folder, "ICUSTAYS")
    if not last_written.exists():
        root.mkdir(parents=True, exist_ok=True)
        # Several processes may do this at once, as in a parallel search.
        with tempfile.TemporaryDirectory(prefix=".", dir=root) as scratch:
            written = simulate(benchmark, Path(scratch, "tables"), stays, seed)
            if not last_written.exists():
                shutil.rmtree(folder, ignore_errors=True)
                with contextlib.suppress(OSError):
                    written.rename(folder)
    return folder
