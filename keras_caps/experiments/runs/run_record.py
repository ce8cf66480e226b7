"""Reads a run's `run.json`, which says how the run was set up and what it wrote.

Its `settings` decide the result, and its `defaults` are those of the time when the run
began. `files` and `files_inside` list what the run wrote in its folder and below it.
"""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from keras_caps.experiments.runs import migrate
from keras_caps.experiments.runs.errors import InputError

RECORD = "run.json"
INSIDE = "files_inside"
_START = b'{\n  "keras_caps_run_format"'


def partial_path(path: Path) -> Path:
    """Where `path` is written until it is whole."""
    # The suffix stays last, since Keras, NumPy and Matplotlib choose the format by it.
    return path.with_name(f".partial.{path.name}")


def read_record(folder: Path) -> dict[str, Any] | None:
    """The record in `folder`, in today's format, or None if there is none."""
    path = folder / RECORD
    if not path.exists():
        return None
    content = path.read_bytes()
    try:
        record = json.loads(content)
        is_later = record["keras_caps_run_format"] > migrate.FORMAT
        if not is_later and _is_valid(record := migrate.upgraded(record, folder)):
            return record
    except (ValueError, KeyError, TypeError, RecursionError):
        is_later = False
    if is_later:
        raise InputError(f"{path} was written by a later version of keras-caps.")
    # A crash can leave a file empty, or full of zeros.
    if b"keras_caps_run_format" in content or _START.startswith(content.strip(b"\0")):
        raise InputError(
            f"{path} is damaged, so the run can be neither resumed nor told apart from "
            "your own files. Choose another folder (--out), or move out what you want "
            f"to keep and delete {folder}."
        )
    raise InputError(
        f"{path} is not the record of a keras-caps run. Choose another folder."
    )


def _is_valid(record: dict[str, Any]) -> bool:
    return (
        isinstance(record["settings"], dict)
        and isinstance(record["defaults"], dict)
        and isinstance(record["finished"], bool)
        and _are_names(record["files"])
        and _are_names(record[INSIDE])
    )


def _are_names(names: Any) -> bool:
    """Whether `names` is a list of paths that stay inside the run's folder."""
    return isinstance(names, list) and all(
        isinstance(name, str)
        and "\0" not in name
        and Path(name).parts
        and not Path(name).anchor
        and ".." not in Path(name).parts
        for name in names
    )


def has_written(folder: Path, record: dict[str, Any]) -> bool:
    return any((folder / name).exists() for name in record["files"])


def resumed_settings(
    folder: str | os.PathLike[str], *, overwrite: bool = False, reuse: bool = False
) -> dict[str, Any]:
    """The settings of the run that `RunFolder` would resume; none for a new run."""
    record = None if overwrite else read_record(Path(folder))
    if record and (reuse if record["finished"] else has_written(Path(folder), record)):
        return record["defaults"] | record["settings"]
    return {}


def owned_paths(folder: Path, record: dict[str, Any]) -> list[Path]:
    """What the run wrote besides its record, with each subfolder after its files."""
    owned = []
    for name in sorted({*record["files"], *record[INSIDE]}, reverse=True):
        path = folder / name
        if any((folder / above).is_symlink() for above in Path(name).parents[:-1]):
            continue  # A symbolic link may lead out of the run's folder.
        if path.is_dir() and not path.is_symlink() and (inner := read_record(path)):
            owned += [*owned_paths(path, inner), path / RECORD]
        owned.append(path)
    return owned


def run_that_owns(path: Path) -> Path | None:
    """The folder of the run that `path` is a file of, if there is one."""
    path = path.resolve()
    for folder in path.parents:
        if path == folder / RECORD and path.exists():
            return folder
        with contextlib.suppress(InputError, OSError):
            record = read_record(folder)
            if record and path in owned_paths(folder, record):
                return folder
    return None
