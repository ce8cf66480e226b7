"""Reads new stays from raw tables or from stay files, whichever a path holds."""

from pathlib import Path

import numpy as np

from tfds_builders.account import Account
from tfds_builders.errors import DataError
from tfds_builders.hourly import Crop
from tfds_builders.icu import from_stay_files, from_tables, sources
from tfds_builders.icu.benchmarks import Benchmark
from tfds_builders.icu.values import warn_of_unreadable
from tfds_builders.reading import files


def new_stays(
    path: Path, benchmark: Benchmark, account: Account, crop: Crop
) -> list[tuple[str, np.ndarray]]:
    database = benchmark.database
    if not path.is_dir():
        stays = from_stay_files.new_stays([path], path, benchmark, account, crop)
    elif found := files.nearest_folders(
        path, lambda folder: sources.holds_raw_tables(folder, database)
    ):
        folder = sources.choose_folder(found, benchmark)
        tables = sources.raw_tables(folder, benchmark, labelled=False)
        stays = from_tables.new_stays(tables, benchmark, account, crop)
    elif paths := list(from_stay_files.stay_files_under(path)):
        stays = from_stay_files.new_stays(paths, path, benchmark, account, crop)
    else:
        raise DataError(
            f"{path} holds neither {database.name}'s tables nor stay files, which have "
            "the column Hours and one column for each of the 17 variables."
        )
    warn_of_unreadable(path, account)
    return stays
