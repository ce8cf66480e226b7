"""The files of a search's `tuner` folder, and the disk that they are on."""

import contextlib
import errno
import itertools
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from keras_caps.experiments.runs.run_record import partial_path

HISTORY = "history.json"
DISK_FULL = 74  # an exit status, since a full disk has no room for a message
_OF_A_TRIAL = (
    "trial.json",
    "build_config.json",
    "checkpoint.weights.h5",
    "state-0.npz",
    HISTORY,
    "killed",
)


def stored_trials(folder: Path) -> list[dict[str, Any]]:
    """KerasTuner's record of each trial, but for any that is cut short."""
    trials = []
    for path in _trial_folders(folder):
        with contextlib.suppress(FileNotFoundError, ValueError):
            trials.append(json.loads((path / "trial.json").read_bytes()))
    return trials


def _trial_folders(folder: Path) -> list[Path]:
    found = sorted(folder.glob("trial_*/"))
    return [path for path in found if path.name.removeprefix("trial_").isdecimal()]


def written_by_search(folder: Path) -> list[Path]:
    """The files in `folder` that have just the names which a search gives its own."""
    paths = [folder / name for name in ("oracle.json", "chief.json", "chief.log")]
    for number in itertools.count():
        own = [folder / f"tuner{number}.{suffix}" for suffix in ("json", "log")]
        if not any(path.exists() for path in own):
            break
        paths += own
    paths += [path / name for path in _trial_folders(folder) for name in _OF_A_TRIAL]
    return [path for path in paths if path.is_file()]


def erase_search(folder: Path) -> None:
    for path in written_by_search(folder):
        partial_path(path).unlink(missing_ok=True)
        path.unlink()
        if path.parent != folder and not any(path.parent.iterdir()):
            path.parent.rmdir()


def is_full(folder: Path) -> bool:
    return shutil.disk_usage(folder).free < 2**16


@contextlib.contextmanager
def exiting_if_full(folder: Path) -> Iterator[None]:
    """Ends a search's process, before KerasTuner can blame a full disk on the trial."""
    try:
        yield
    except Exception as error:
        # HDF5 and TensorFlow have errors of their own for it.
        if getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT) or is_full(
            folder
        ):
            os._exit(DISK_FULL)
        raise
