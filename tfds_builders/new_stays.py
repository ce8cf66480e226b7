"""Reads unlabelled stays, for a trained model to score."""

from pathlib import Path

import numpy as np

from tfds_builders.account import Account
from tfds_builders.errors import DataError
from tfds_builders.hourly import last_steps
from tfds_builders.mimic3_phenotyping import unlabelled
from tfds_builders.physionet2012 import cohort
from tfds_builders.reading import files
from tfds_builders.sourced import PathLike

_IS_CLEAN = {
    "mimic3_phenotyping": False,
    "mimic3_phenotyping/benchmark": False,
    "mimic3_phenotyping/clean": True,
}


def read_stays(
    path: PathLike, dataset: str, *, steps: int | None = None
) -> list[tuple[str, np.ndarray]]:
    """Gives each stay's name and float32 series, as `dataset` would hold it.

    Args:
        path: For MIMIC-III, one of the benchmark's stay files, a folder of them, or a
            folder of raw tables. For PhysioNet 2012, a record file, or a folder or an
            archive of them.
        dataset: `"mimic3_phenotyping"`, `"mimic3_phenotyping/clean"` or
            `"physionet2012"`.
        steps: Keep only so many of each stay's last steps, which saves memory.

    Raises:
        DataError: If a file is missing or cannot be used.

    Warns:
        DataWarning: If stays or unreadable values are left out.
    """
    if dataset != "physionet2012" and dataset not in _IS_CLEAN:
        raise DataError(
            "dataset must be mimic3_phenotyping, mimic3_phenotyping/clean or "
            f"physionet2012. Received: {dataset!r}"
        )
    if steps is not None and steps < 1:
        raise DataError(f"steps must be at least 1. Received: {steps!r}")
    found = files.existing(Path(path))
    if dataset == "physionet2012":
        stays = cohort.new_stays(found, Account())
        return [(name, last_steps(series, steps)) for name, series in stays]
    return unlabelled.new_stays(found, Account(), steps, clean=_IS_CLEAN[dataset])
