"""The folder that a run writes into, and the rules that keep its results safe."""

import contextlib
import importlib.metadata
import json
import math
import os
import platform
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np

from keras_caps.experiments.runs.errors import InputError
from keras_caps.experiments.runs.migrate import FORMAT
from keras_caps.experiments.runs.run_record import (
    INSIDE,
    RECORD,
    has_written,
    owned_paths,
    partial_path,
    read_record,
)

CHECKPOINT, LOGS = "checkpoint.npz", "tensorboard"
MODEL, METRICS = "model.keras", "metrics.json"
# A run may hold patients' rows, so only its owner may read what it writes.
_FILE_MODE, FOLDER_MODE = 0o600, 0o700
_PACKAGES = (
    "keras-caps", "keras", "tensorflow", "jax", "torch", "tensorflow-datasets",
    "numpy", "pandas", "scikit-learn", "scipy",
)  # fmt: skip


def plain(value: Any) -> Any:
    """`value` in the types of strict JSON, where NaN and infinity are null."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return os.fspath(value) if isinstance(value, os.PathLike) else value


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Gives a path to write to, which replaces `path` only once it is complete.

    Only its owner can read the file, even while it is being written.
    """
    partial = partial_path(path)
    try:
        partial.touch(_FILE_MODE)
        yield partial
        # A writer may have replaced the file, or a killed run may have left it.
        partial.chmod(_FILE_MODE)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.filename:
            raise
        # A full disk's error names no file, and NumPy's not even the cause.
        if error.errno:
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from error
        raise OSError(f"{path} was not written: {error}. Is the disk full?") from error
    finally:
        partial.unlink(missing_ok=True)


def _write_json(path: Path, value: Any) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps(plain(value), indent=2) + "\n", "utf-8")


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "backend": keras.backend.backend()}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def _claimed(record: dict[str, Any]) -> set[str]:
    return {*record["files"], *record[INSIDE]}


def _erase(paths: Iterable[Path]) -> None:
    """Deletes a run's files, and its subfolders unless they hold something else."""
    for path in paths:
        if partial_path(path).is_dir():
            shutil.rmtree(partial_path(path), ignore_errors=True)
        else:
            partial_path(path).unlink(missing_ok=True)
        if not path.is_dir() or (path.is_symlink() and (path / RECORD).exists()):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                path.unlink()
        elif not path.is_symlink() and not any(path.iterdir()):
            path.rmdir()


class RunFolder:
    """Holds one run: its settings, package versions, checkpoint and results.

    Use it in a `with` block. An unfinished run with the same settings resumes, and
    one with other settings is refused; `resumed_settings` tells a job beforehand what
    they were. A finished run is refused too. Leaving the block without an error marks
    the run finished and deletes its checkpoint.

    Args:
        path: The folder. It is made if need be, and may hold other files.
        settings: Everything that decides the result, as JSON values or paths.
            Keras's dtype policy is added, as `precision`.
        outputs: Names of files that the run will write. Giving them finds a clash
            with a file of the user's before training and not after it.
        overwrite: Delete the files of the run that is there, and start again.
        reuse: Open a finished run with the same settings; see `finished`.
        defaults: The job's defaults, which a new run records. A setting that was
            added after a run began must have its default for that run to resume.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        settings: Mapping[str, Any],
        *,
        outputs: tuple[str, ...] = (),
        overwrite: bool = False,
        reuse: bool = False,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        self.path = Path(path)
        self.settings = plain(settings)
        self.settings.setdefault("precision", keras.config.dtype_policy().name)
        self._outputs = outputs
        self._overwrite = overwrite
        self._reuse = reuse
        self._defaults = plain(defaults or {})

    def __enter__(self) -> Self:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file; the results need a folder.")
        self.path.mkdir(FOLDER_MODE, parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._locked())
            self._record = self._earlier_record() or {
                "keras_caps_run_format": FORMAT,
                "finished": False,
                "settings": {},
                "defaults": self._defaults,
                "versions": versions(),
                "files": [],
                INSIDE: [],
            }
            self._record["settings"] |= self.settings
            self._refuse_to_replace(self._outputs, self._record)
            _write_json(self.path / RECORD, self._record)
            self._unlock = stack.pop_all()
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        with self._unlock:
            if error_type is None:
                self._record["finished"] = True
                _write_json(self.path / RECORD, self._record)
                if CHECKPOINT in self._record["files"]:
                    _erase([self.path / CHECKPOINT])
                    self._record["files"].remove(CHECKPOINT)
                    _write_json(self.path / RECORD, self._record)

    @property
    def finished(self) -> bool:
        return self._record["finished"]

    @property
    def defaults(self) -> dict[str, Any]:
        """The defaults of the time when the run began."""
        return self._record["defaults"]

    @defaults.setter
    def defaults(self, values: Mapping[str, Any]) -> None:
        self._record["defaults"] = plain(values)
        _write_json(self.path / RECORD, self._record)

    def claim(self, name: str) -> Path:
        """The path of a file or subfolder, from now on counted as the run's own.

        What lies in a subfolder is the run's only if it is a run itself, or has been
        claimed too, as in `"tuner/oracle.json"`.
        """
        self._refuse_to_replace([name], self._record)
        self.own([self.path / name])
        return self.path / name

    def own(self, paths: Iterable[Path]) -> None:
        """Counts as the run's own what another library has written in its folder."""
        new = {
            name.as_posix()
            for path in (path.relative_to(self.path) for path in paths)
            for name in (path, *path.parents[:-1])
        } - _claimed(self._record)
        for name in sorted(new):
            self._record[INSIDE if "/" in name else "files"].append(name)
        if new:
            _write_json(self.path / RECORD, self._record)

    @contextlib.contextmanager
    def adding_to(self, name: str) -> Iterator[Path]:
        """Gives an empty folder, whose files join the subfolder `name` once whole."""
        target = self.claim(name)
        scratch = partial_path(target)
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(FOLDER_MODE)
        try:
            yield scratch
            target.mkdir(FOLDER_MODE, exist_ok=True)
            for path in sorted(scratch.iterdir()):
                path.chmod(_FILE_MODE)
                shutil.move(path, self.claim(f"{name}/{path.name}"))
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        """Gives the path of a finished run's file, and explains a failure to use it."""
        try:
            yield self.path / name
        except (FileNotFoundError, ValueError, KeyError, TypeError, EOFError) as error:
            raise InputError(
                f"{self.path / name} is missing or damaged. Delete {self.path}, and "
                "the same command trains that run again."
            ) from error

    def writing(self, name: str) -> contextlib.AbstractContextManager[Path]:
        """Gives a path to write to, which becomes the file `name` once it is whole."""
        path = self.claim(name)
        path.parent.mkdir(FOLDER_MODE, exist_ok=True)
        return atomic(path)

    def write_json(self, name: str, value: Any) -> None:
        _write_json(self.claim(name), value)

    def _refuse_to_replace(self, names: Iterable[str], record: dict[str, Any]) -> None:
        for path in (self.path / name for name in sorted({*names} - _claimed(record))):
            if path.exists() and not path.is_dir():
                raise InputError(
                    f"{path} was not written by this run, and would be lost. "
                    "Move it, or choose another folder."
                )

    def _earlier_record(self) -> dict[str, Any] | None:
        """The record of the run to resume, if there is one."""
        record = read_record(self.path)
        if record is None:
            return None
        if self._overwrite:
            self._refuse_to_replace(self._outputs, record)
            owned = owned_paths(self.path, record)
            # If the deleting is interrupted, the rest must not look like a run.
            _write_json(self.path / RECORD, record | {"settings": {}})
            _erase(owned)
            return None
        if not record["finished"] and not has_written(self.path, record):
            return None
        advice = "Choose another folder (--out), or replace the run (--overwrite)."
        if record["finished"] and not self._reuse:
            raise InputError(f"{self.path} holds a finished run. {advice}")
        if not record["settings"]:
            raise InputError(f"{self.path} holds a partly deleted run. {advice}")
        before = self._defaults | record["defaults"] | record["settings"]
        changes = [
            f"{name} was {before[name]!r} and is now {value!r}"
            for name, value in self.settings.items()
            if before.get(name, value) != value
        ]
        if changes:
            raise InputError(
                f"{self.path} holds a run with other settings: "
                f"{'; '.join(changes[:5])}. {advice}"
            )
        return record

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Keeps a second process out. The system frees the lock after a kill."""
        if sys.platform == "win32":
            yield
            return
        import fcntl

        handle = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"Another run is writing to {self.path}.") from None
            except OSError:
                pass  # Some network file systems have no locks.
            yield
        finally:
            os.close(handle)
