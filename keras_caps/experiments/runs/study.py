"""A study is a folder of runs. When it resumes, it repeats no run that has finished."""

import contextlib
import gc
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import pandas as pd

from keras_caps.experiments.runs import migrate
from keras_caps.experiments.runs.csv_files import write_csv
from keras_caps.experiments.runs.run_folder import RunFolder
from keras_caps.settings import Task

Result = TypeVar("Result")


class Study:
    """Runs jobs in the subfolders of an open run folder.

    Args:
        folder: The study's own folder.
        overwrite: Train a run again even if it has finished.
        verbose: Announce each run on standard error.
    """

    def __init__(
        self, folder: RunFolder, *, overwrite: bool = False, verbose: bool = True
    ) -> None:
        self.folder, self._overwrite, self._verbose = folder, overwrite, verbose

    def run(self, name: str, job: Callable[..., Result], title: str = "") -> Result:
        """Calls `job(subfolder, **options)`, whose options are for its `RunFolder`.

        The job trains unless that folder is `finished`, and returns the run's results.
        """
        if self._verbose:
            print(f"\n{title or f'Run {name}'}", file=sys.stderr)
        # This frees the previous run's model. Keras's `clear_session` would also
        # forget the precision and the devices.
        gc.collect()
        return job(self.folder.claim(name), reuse=True, overwrite=self._overwrite)

    def write_table(self, name: str, table: pd.DataFrame) -> pd.DataFrame:
        with self.folder.writing(name) as path:
            write_csv(table, path)
        return table


@contextlib.contextmanager
def study_in_parts(
    out: str | os.PathLike[str],
    title: str,
    task: Task,
    outputs: tuple[str, ...],
    overwrite: bool,
) -> Iterator[Study]:
    """Opens a study to which later commands may add runs with other settings.

    `overwrite` replaces only the runs that this command makes. The runs should take
    their defaults from `study.folder.defaults`, so that an upgrade in the middle of a
    study does not change its later runs.
    """
    unrecorded = migrate.files_of_study(Path(out))
    with RunFolder(
        out,
        # Each run records its own data and precision, which `overwrite` may change.
        {"data": title, "precision": None},
        outputs=tuple(name for name in outputs if name not in unrecorded),
        reuse=True,
        defaults=task.defaults() | migrate.defaults_of_study(Path(out)),
    ) as folder:
        folder.own(folder.path / name for name in unrecorded)
        if overwrite:
            folder.defaults = task.defaults()
        yield Study(folder, overwrite=overwrite)
