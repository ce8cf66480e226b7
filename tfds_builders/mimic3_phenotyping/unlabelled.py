"""Reads new stays from raw tables or from stay files, whichever a path holds."""

from pathlib import Path

import numpy as np

from tfds_builders.account import Account
from tfds_builders.errors import DataError
from tfds_builders.mimic3_phenotyping import from_stay_files, from_tables, sources
from tfds_builders.mimic3_phenotyping.channels import Channels
from tfds_builders.mimic3_phenotyping.values import warn_of_unreadable
from tfds_builders.reading import files


def new_stays(
    path: Path, account: Account, steps: int | None, *, clean: bool
) -> list[tuple[str, np.ndarray]]:
    channels = Channels(clean)
    if not path.is_dir():
        stays = from_stay_files.new_stays([path], path, channels, account, steps)
    elif found := files.nearest_folders(path, sources.holds_raw_tables):
        folder = sources.choose_folder(found)
        tables = sources.raw_tables(folder, sources.UNLABELLED_TABLES)
        stays = from_tables.new_stays(tables, channels, account, steps)
    elif paths := list(from_stay_files.stay_files_under(path)):
        stays = from_stay_files.new_stays(paths, path, channels, account, steps)
    else:
        raise DataError(
            f"{path} holds neither MIMIC-III's tables nor stay files, which have the "
            "column Hours and one column for each of the 17 variables."
        )
    warn_of_unreadable(path, account)
    return stays
