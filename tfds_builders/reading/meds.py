"""Finds and reads the files of a folder in the Medical Event Data Standard (MEDS)."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa

from tfds_builders.errors import DataError
from tfds_builders.reading import files, parquet
from tfds_builders.reading.files import File
from tfds_builders.reading.rows import Rows
from tfds_builders.reading.table import Table

VALUE_COLUMNS = ("boolean_value", "integer_value", "float_value", "categorical_value")
_SPLITS = {"train", "tuning", "held_out"}
_TRUTH = {"true": 1.0, "false": 0.0, "1": 1.0, "0": 0.0, "1.0": 1.0, "0.0": 0.0}

Result = TypeVar("Result")


def _parquet_files(folder: Path) -> list[Path]:
    """Lists the files at and below `folder`, less the empty shards."""
    found = []
    for parent in (parent for level in files.levels(folder) for parent in level):
        for path in files.entries(parent):
            if path.suffix.lower() == ".parquet" and path.is_file():
                with parquet.opened(File(path)) as opened:
                    found += [path] if opened.metadata.num_rows else []
    return found


def data_files(folder: Path) -> list[Path]:
    data = files.existing_folder(folder) / "data"
    if not (data.is_dir() and (found := _parquet_files(data))):
        raise DataError(
            f"{folder} has no Parquet file with events under data/. Give the MEDS "
            "folder that holds data/ and metadata/."
        )
    return found


def map_events(path: Path, work: Callable[[Rows], Result]) -> Iterator[Result]:
    columns, values = ["subject_id", "time", "code"], ["numeric_value", "text_value"]
    return Table(File(path), columns, optional=[*values, "unit"]).map(
        work, lambda _: None
    )


def moments(rows: Rows, column: str, *, optional: bool = False) -> np.ndarray:
    """Gives `datetime64[us]`; with `optional`, NaT for empty cells."""
    cells = rows.stored(column)
    if not pa.types.is_timestamp(cells.type):
        return rows.times(column, optional=optional).astype("datetime64[us]")
    if cells.type.tz not in (None, "UTC", "+00:00"):
        raise DataError(
            f"{rows.file}, column {column}: the times are in the zone {cells.type.tz}, "
            "and MEDS has none. Save the events and the labels without it."
        )
    times = cells.cast(pa.timestamp("us"), safe=False).to_numpy(zero_copy_only=False)
    rows.refuse(np.isnat(times) & (not optional), column, "the cell is empty")
    return times


def find_task(folder: Path, given: Path | None) -> tuple[str, Path]:
    """Gives the task's name and labels. `given` is a path, or a name in `labels/`."""
    home = folder / "labels"
    # A task's shards may lie in folders named after the splits, or as the events' do.
    shards = {path.parent.name for path in data_files(folder)} - {"data"} | _SPLITS

    def is_task(path: Path) -> bool:
        return not path.is_dir() or any(
            files.table_stem(inner) or inner.name in shards or inner.name.isdigit()
            for inner in files.entries(path)
        )

    def tasks_in(parent: Path, depth: int = files.MAX_DEPTH) -> Iterator[Path]:
        for path in files.entries(parent) if parent.is_dir() and depth else []:
            if not is_task(path):
                yield from tasks_in(path, depth - 1)
            elif path.is_dir() or files.table_stem(path):
                yield path

    if given is not None and (path := given.expanduser()).exists():
        if is_task(path):
            return _without_suffix(Path(path.absolute().name)), path
        home, given = path, None
    tasks = {_without_suffix(path.relative_to(home)): path for path in tasks_in(home)}
    if given is None and len(tasks) == 1:
        return tasks.popitem()
    if given is not None and (name := _without_suffix(given)) in tasks:
        return name, tasks[name]
    choice = f"one of {', '.join(tasks)}, or " if tasks else ""
    start = f"{home} has {len(tasks)} tasks" if given is None else f"{given} is no task"
    raise DataError(f"{start}. Give as the labels {choice}a file of MEDS labels.")


def _without_suffix(path: Path) -> str:
    stem = path.name[: len(files.table_stem(path) or path.name)]
    return (path.parent / stem).as_posix()


def _label_values(rows: Rows, column: str) -> np.ndarray:
    if column in ("integer_value", "float_value"):
        return rows.numbers(column, optional=True)
    text = rows.trimmed(column).to_pandas()
    if column == "categorical_value":
        return text.mask(text == "").to_numpy(object)
    answers = text.str.lower().map(_TRUTH).to_numpy(float)
    is_given = rows.present(column, True).is_valid().to_numpy(zero_copy_only=False)
    rows.refuse(is_given & np.isnan(answers), column, "expected true or false")
    return answers


def read_labels(task: Path) -> pd.DataFrame:
    """Gives `subject`, `time` and the value column in use, if one is, in that order."""
    frames = []
    for path in _parquet_files(task) if task.is_dir() else [task]:
        columns = ["subject_id", "prediction_time"]
        rows = Table(File(path), columns, optional=VALUE_COLUMNS).read()
        frame = pd.DataFrame(
            {"subject": rows.ids(columns[0]), "time": moments(rows, columns[1])}
        )
        rows.refuse(
            frame.duplicated().to_numpy(),
            columns[1],
            "an earlier row has the same subject and time",
        )
        values = {c: _label_values(rows, c) for c in VALUE_COLUMNS if c in rows}
        frames.append(frame.assign(**values))
    if not frames:
        raise DataError(f"{task} has no Parquet file with labels.")
    labels = pd.concat(frames).dropna(axis=1, how="all")
    if labels.duplicated(["subject", "time"]).any():
        raise DataError(f"Two files of {task} have the same subject and time.")
    if len(used := labels.columns[2:]) > 1:
        raise DataError(f"{task} has both {used[0]} and {used[1]}. A task has one.")
    return labels.sort_values(["subject", "time"], ignore_index=True)


def read_splits(folder: Path) -> pd.Series | None:
    """Gives each subject's split under its MEDS name, if the folder has splits."""
    if not (path := folder / "metadata" / "subject_splits.parquet").exists():
        return None
    rows = Table(File(path), ["subject_id", "split"]).read()
    rows.refuse_repeats(subjects := rows.ids("subject_id"), "subject_id")
    return pd.Series(rows.trimmed("split").to_pylist(), subjects, object)
