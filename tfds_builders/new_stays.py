"""Reads unlabelled stays, for a trained model to score."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tfds_builders.account import Account
from tfds_builders.errors import DataError
from tfds_builders.hourly import last_steps
from tfds_builders.icu import unlabelled
from tfds_builders.icu.benchmarks import BENCHMARKS, CONFIGS
from tfds_builders.physionet2012 import cohort
from tfds_builders.reading import files
from tfds_builders.sourced import PathLike


def read_stays(
    path: PathLike,
    dataset: str,
    *,
    steps: int | None = None,
    carried: Sequence[Sequence[int]] = (),
    encoding: str | None = None,
) -> list[tuple[str, np.ndarray]]:
    """Gives each stay's name and float32 series, as `dataset` would hold it.

    Args:
        path: For MIMIC, one of the benchmark's stay files, a folder of them, or a
            folder of raw tables. For PhysioNet 2012, a record file, or a folder or an
            archive of them.
        dataset: `"physionet2012"`, or a MIMIC dataset with or without its config, such
            as `"mimic3_phenotyping"` or `"mimic4_mortality/clean"`.
        steps: Keep only so many of each stay's last steps, which saves memory.
        carried: Pairs of a value channel and its mask channel. With them, one more
            row comes first, with those variables' latest earlier values.
        encoding: That of the files' text, if it is not UTF-8.

    Raises:
        DataError: If a file is missing or cannot be used.

    Warns:
        DataWarning: If stays or unreadable values are left out.
    """
    name, _, config = dataset.partition("/")
    is_mimic = name in BENCHMARKS and config in ("", *CONFIGS)
    if dataset != "physionet2012" and not is_mimic:
        raise DataError(
            f"dataset must be physionet2012, or one of {', '.join(BENCHMARKS)} with or "
            f"without /clean or /benchmark. Received: {dataset!r}"
        )
    if steps is not None and steps < 1:
        raise DataError(f"steps must be at least 1. Received: {steps!r}")
    found = files.existing(Path(path))
    crop = functools.partial(last_steps, steps=steps, carried=carried)
    with files.encoded_as(encoding):
        if dataset == "physionet2012":
            stays = cohort.new_stays(found, Account())
            return [(name, crop(series)) for name, series in stays]
        config = config or BENCHMARKS[name].database.default_config
        benchmark = dataclasses.replace(BENCHMARKS[name], clean=config == "clean")
        return unlabelled.new_stays(found, benchmark, Account(), crop)
