"""The folder that a run writes into, and the rules that keep its results safe."""

import contextlib
import importlib.metadata
import json
import math
import os
import platform
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np

from keras_caps.experiments.runs.errors import InputError

FORMAT = 1
RECORD = "run.json"
CHECKPOINT = "checkpoint.npz"
LOGS = "tensorboard"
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


def _partial(path: Path) -> Path:
    # The suffix stays last, because Keras, NumPy and Matplotlib go by it.
    return path.with_name(f".partial.{path.name}")


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Gives a path to write to, which replaces `path` only once it is whole."""
    partial = _partial(path)
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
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


def _read_record(folder: Path) -> dict[str, Any] | None:
    path = folder / RECORD
    if not path.exists():
        return None
    try:
        record = json.loads(path.read_bytes())
        if record["keras_caps_run_format"] > FORMAT:
            raise InputError(f"{path} was written by a later version of keras-caps.")
        for key, kind in {"settings": dict, "files": list, "finished": bool}.items():
            if not isinstance(record[key], kind):
                raise TypeError(key)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError):
        raise InputError(
            f"{path} is not the record of a keras-caps run. Choose another folder."
        ) from None
    return record


def _erase(folder: Path, names: list[str]) -> None:
    """Deletes what a run wrote, and nothing that someone else has put there."""
    for path in (folder / Path(name).name for name in names):
        _partial(path).unlink(missing_ok=True)
        if path.is_symlink() or not path.is_dir():
            path.unlink(missing_ok=True)
            continue
        if inner := _read_record(path):
            _erase(path, [*inner["files"], RECORD])
        for log in path.glob("events.out.tfevents.*"):
            log.unlink()
        if not any(path.iterdir()):
            path.rmdir()


class RunFolder:
    """Holds one run: its settings, package versions, checkpoint and results.

    Use it in a `with` block. An unfinished run with the same settings resumes, and
    one with other settings is refused. A finished run is refused too. Leaving the
    block without an error marks the run finished and drops its checkpoint.

    Args:
        path: The folder. It is made if need be, and may hold other files.
        settings: Everything that decides the result, as JSON values or paths.
            Keras's dtype policy is added, as `precision`.
        outputs: Names of files that the run will write. Giving them finds a clash
            with a file of the user's before training and not after it.
        overwrite: Delete the files of the run that is there, and start again.
        reuse: Open a finished run with the same settings; see `finished`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        settings: Mapping[str, Any],
        *,
        outputs: tuple[str, ...] = (),
        overwrite: bool = False,
        reuse: bool = False,
    ) -> None:
        self.path = Path(path)
        self.settings = plain(settings) | {
            "precision": keras.config.dtype_policy().name
        }
        self._outputs = outputs
        self._overwrite = overwrite
        self._reuse = reuse

    def __enter__(self) -> Self:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file; the results need a folder.")
        self.path.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._locked())
            self._record = self._earlier_record() or {
                "keras_caps_run_format": FORMAT,
                "finished": False,
                "settings": self.settings,
                "versions": versions(),
                "files": [],
            }
            self._claim(*self._outputs)
            self._unlock = stack.pop_all()
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        with self._unlock:
            if error_type is None:
                self._record["finished"] = True
                _write_json(self.path / RECORD, self._record)
                if CHECKPOINT in self._record["files"]:
                    _erase(self.path, [CHECKPOINT])

    @property
    def finished(self) -> bool:
        return self._record["finished"]

    def claim(self, name: str) -> Path:
        """The path of a file or subfolder, from now on counted as the run's own."""
        if name not in self._record["files"]:
            self._claim(name)
        return self.path / name

    def writing(self, name: str) -> contextlib.AbstractContextManager[Path]:
        """Gives a path to write to, which becomes the file `name` once it is whole."""
        return atomic(self.claim(name))

    def write_json(self, name: str, value: Any) -> None:
        _write_json(self.claim(name), value)

    def _claim(self, *names: str) -> None:
        new = [name for name in names if name not in self._record["files"]]
        for path in (self.path / name for name in new):
            if path.exists() and not path.is_dir():
                raise InputError(
                    f"{path} was not written by this run, and would be lost. "
                    "Move it, or choose another folder."
                )
        self._record["files"] += new
        _write_json(self.path / RECORD, self._record)

    def _earlier_record(self) -> dict[str, Any] | None:
        """The record of the run to go on with, if there is one."""
        record = _read_record(self.path)
        if record is None:
            return None
        if self._overwrite:
            # Should the deleting be cut short, what is left must not pass for a run.
            _write_json(self.path / RECORD, record | {"settings": {}})
            _erase(self.path, record["files"])
            return None
        written = {name for name in record["files"] if (self.path / name).exists()}
        if not record["finished"] and not written:
            return None
        advice = "Choose another folder (--out), or replace the run (--overwrite)."
        if record["finished"] and not self._reuse:
            raise InputError(f"{self.path} holds a finished run. {advice}")
        before, now = record["settings"], self.settings
        changes = [
            f"{name} was {before.get(name)!r} and is now {now.get(name)!r}"
            for name in before | now
            if before.get(name) != now.get(name)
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
