"""TensorFlow Datasets builders. Importing this package registers them."""

from tfds_builders import (
    mimic3_mortality,
    mimic3_phenotyping,
    mimic4_mortality,
    mimic4_phenotyping,
    physionet2012,
    shapes,
)
from tfds_builders.account import format_account
from tfds_builders.errors import DataError, DataWarning
from tfds_builders.new_stays import read_stays

__all__ = [
    "DataError",
    "DataWarning",
    "format_account",
    "mimic3_mortality",
    "mimic3_phenotyping",
    "mimic4_mortality",
    "mimic4_phenotyping",
    "physionet2012",
    "read_stays",
    "shapes",
]
