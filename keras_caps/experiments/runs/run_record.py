"""A run's `run.json`, and which files it says that the run wrote."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

from keras_caps.experiments.runs.errors import InputError

FORMAT = 1
RECORD = "run.json"
LOGS = "tensorboard"
# The key that lists the run's files in subfolders. Version 0.1 did not write it.
INSIDE = "files_inside"
_START = b'{\n  "keras_caps_run_format"'
_LOG_NAME = re.compile(r"events\.out\.tfevents\.\d+\..+\.\d+\.\d+")


def partial_path(path: Path) -> Path:
    """Where `path` is written until it is whole."""
    # The suffix stays last, because Keras, NumPy and Matplotlib go by it.
    return path.with_name(f".partial.{path.name}")


def read_record(folder: Path) -> dict[str, Any] | None:
    path = folder / RECORD
    if not path.exists():
        return None
    content = path.read_bytes()
    try:
        record = json.loads(content)
        is_later = record["keras_caps_run_format"] > FORMAT
        if not is_later and _is_sound(record):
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


def _is_sound(record: dict[str, Any]) -> bool:
    return (
        isinstance(record["settings"], dict)
        and isinstance(record["finished"], bool)
        and _are_names(record["files"])
        and _are_names(record.get(INSIDE, []))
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


def files_inside(folder: Path, record: dict[str, Any]) -> list[str]:
    """The run's files in subfolders. Version 0.1's logs are known by their content."""
    if INSIDE in record or LOGS not in record["files"]:
        return record.get(INSIDE, [])
    return [
        f"{LOGS}/{log.name}"
        for log in sorted((folder / LOGS).glob("events.*"))
        if _LOG_NAME.fullmatch(log.name)
        and log.is_file()
        and log.stat().st_size < 1 << 16
        and b"best_epoch" in log.read_bytes()
    ]


def owned_paths(folder: Path, record: dict[str, Any]) -> list[Path]:
    """What the run wrote besides its record, with each subfolder after its files."""
    owned = []
    for name in sorted({*record["files"], *files_inside(folder, record)}, reverse=True):
        path = folder / name
        if any((folder / above).is_symlink() for above in Path(name).parents[:-1]):
            continue  # A link may lead anywhere.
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
