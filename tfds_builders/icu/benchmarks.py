"""The tasks, and the choice of database, task and config that a build follows."""

import dataclasses
import functools
from collections.abc import Sequence

from tfds_builders.icu.channels import Channels
from tfds_builders.icu.databases import (
    DATABASES,
    DIAGNOSIS_TABLES,
    Columns,
    Database,
)
from tfds_builders.icu.variables import LABEL_NAMES

CONFIGS = ("benchmark", "clean")
MORTALITY_HOURS = 48.0


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """What is predicted, and from how much of a stay.

    Attributes:
        folder: The folder in which the benchmark's scripts write the task.
        label_columns: What their list files call the labels.
        hours: The length of every example, or None for the whole stay.
        columns: The columns that its labels need, beyond the database's own.
        clean_columns: Those that they need in the `clean` config instead.
    """

    name: str
    summary: str
    folder: str
    label_names: Sequence[str]
    label_columns: Sequence[str]
    hours: float | None = None
    columns: Columns = dataclasses.field(default_factory=dict)
    clean_columns: Columns = dataclasses.field(default_factory=dict)


PHENOTYPING = Task(
    name="phenotyping",
    summary="each ICU stay as an hourly series of 17 variables with masks, and 25 "
    "diagnosis groups as its labels",
    folder="phenotyping",
    label_names=LABEL_NAMES,
    label_columns=LABEL_NAMES,
)
MORTALITY = Task(
    name="mortality",
    summary="the first 48 hours of each ICU stay as an hourly series of 17 variables "
    "with masks, and death in that hospital admission as its label",
    folder="in-hospital-mortality",
    label_names=["In-hospital death"],
    label_columns=["y_true"],
    hours=MORTALITY_HOURS,
    columns={
        "PATIENTS": ("DOD",),
        "ADMISSIONS": ("ADMITTIME", "DISCHTIME", "DEATHTIME"),
    },
    clean_columns={"ADMISSIONS": ("DEATHTIME", "HOSPITAL_EXPIRE_FLAG")},
)


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """One dataset in one config."""

    database: Database
    task: Task
    clean: bool = False

    @property
    def name(self) -> str:
        return f"{self.database.prefix}_{self.task.name}"

    @functools.cached_property
    def channels(self) -> Channels:
        return Channels(self.clean)

    def columns(self, *, labelled: bool) -> Columns:
        """Gives the tables to read, and their columns as the database spells them."""
        database, task = self.database, self.task
        parts = [database.columns, database.clean_columns if self.clean else {}]
        if labelled:
            parts.append(task.clean_columns if self.clean else task.columns)
        return {
            table: tuple(database.spell(c) for p in parts for c in p.get(table, ()))
            for table in database.columns
            if labelled or table not in DIAGNOSIS_TABLES
        }


BENCHMARKS = {
    benchmark.name: benchmark
    for benchmark in (
        Benchmark(database, task)
        for database in DATABASES
        for task in (PHENOTYPING, MORTALITY)
    )
}
