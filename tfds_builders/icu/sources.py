"""Finds the raw tables, or the benchmark's output, at or under a folder."""

import dataclasses
import re
from pathlib import Path

from tfds_builders.errors import DataError
from tfds_builders.icu.benchmarks import Benchmark
from tfds_builders.icu.databases import DATABASES, EVENT_TABLES, Columns, Database
from tfds_builders.reading import files
from tfds_builders.reading.files import File
from tfds_builders.reading.table import Table, has_column


@dataclasses.dataclass(frozen=True)
class RawTables:
    """Each table's files: one, or several for an event table in numbered parts."""

    database: Database
    folder: Path
    columns: Columns
    paths: dict[str, list[Path]]

    def parts(self, name: str) -> list[Table]:
        optional = [self.database.simulation_mark] if name == "ICUSTAYS" else []
        return [
            Table(File(path), self.columns[name], optional=optional)
            for path in self.paths[name]
        ]

    def __getitem__(self, name: str) -> Table:
        return self.parts(name)[0]

    def check_headers(self) -> None:
        for name in self.paths:
            self.parts(name)


def subfolder(folder: Path, name: str) -> Path | None:
    named = (path for path in files.entries(folder) if path.name.lower() == name)
    return next((path for path in named if path.is_dir()), None)


def _tables_in(folder: Path, database: Database) -> dict[str, list[Path]]:
    tables = files.tables_in(folder)
    for inner in filter(None, (subfolder(folder, name) for name in database.modules)):
        for stem, copies in files.tables_in(inner).items():
            tables.setdefault(stem, []).extend(copies)
    return tables


def holds_raw_tables(folder: Path, database: Database) -> bool:
    return any(s.upper() in database.columns for s in _tables_in(folder, database))


def holds_benchmark_output(folder: Path) -> bool:
    if "train_listfile" in files.tables_in(folder):
        return True
    train = subfolder(folder, "train")
    return train is not None and "listfile" in files.tables_in(train)


def _other_database(folder: Path, benchmark: Benchmark) -> str | None:
    """Gives a message if the tables in `folder` are of the other database."""
    tables = _tables_in(folder, benchmark.database)
    (other,) = set(DATABASES) - {benchmark.database}
    for stem, column in other.signs.items():
        if stem in tables and has_column(File(tables[stem][0]), column):
            return (
                f"{tables[stem][0]} has the column {column}, so this is {other.name}, "
                f"and {benchmark.name} is made from {benchmark.database.name}. The "
                f"dataset for these tables is {other.prefix}_{benchmark.task.name}."
            )
    return None


def choose_folder(found: list[Path], benchmark: Benchmark) -> Path:
    database = benchmark.database
    objections = {folder: _other_database(folder, benchmark) for folder in found}
    if not (fitting := [folder for folder in found if not objections[folder]]):
        raise DataError(objections[found[0]])
    # The benchmark writes its other tasks beside this one.
    named = [f for f in fitting if f.name.lower() == benchmark.task.folder]
    if named and any(holds_raw_tables(folder, database) for folder in fitting):
        named = []
    return files.only_folder(named or fitting, f"{database.name} data")


def find_folder(given: Path, benchmark: Benchmark) -> Path:
    given, database = files.existing_folder(given), benchmark.database
    found = files.nearest_folders(
        given, lambda f: holds_raw_tables(f, database) or holds_benchmark_output(f)
    )
    if not found:
        raise DataError(
            f"{given} holds neither {database.name}'s tables "
            f"({database.spell(', '.join(database.columns))}; as .csv, .csv.gz or "
            f".parquet) nor the benchmark's {benchmark.task.folder} folder."
        )
    return choose_folder(found, benchmark)


def _numbered_parts(tables: dict[str, list[Path]], name: str) -> list[Path]:
    """Finds chartevents-000000000000.csv and so on, as BigQuery exports them."""
    pattern = re.compile(rf"{name.lower()}[-_]?(\d{{12}})")
    parts = {
        int(match[1]): files.one_copy(copies)
        for stem, copies in tables.items()
        if (match := pattern.fullmatch(stem))
    }
    for number in range(len(parts)):
        if number not in parts:
            folder = parts[max(parts)].parent
            raise DataError(f"{folder} lacks part {number:012} of {name}.")
    return [parts[number] for number in range(len(parts))]


def raw_tables(folder: Path, benchmark: Benchmark, *, labelled: bool) -> RawTables:
    database, columns = benchmark.database, benchmark.columns(labelled=labelled)
    tables = _tables_in(folder, database)
    paths = {}
    for name in columns:
        if copies := tables.get(name.lower()):
            paths[name] = [files.one_copy(copies)]
        elif name in EVENT_TABLES and (
            parts := _numbered_parts(tables, database.spell(name))
        ):
            paths[name] = parts
    if missing := [database.spell(name) for name in columns if name not in paths]:
        is_module = folder.name.lower() in database.modules
        raise DataError(
            f"{folder} has no table {', '.join(missing)} (.csv, .csv.gz or .parquet)."
            + (" Give the folder that holds hosp/ and icu/." if is_module else "")
        )
    return RawTables(database, folder, columns, paths)
