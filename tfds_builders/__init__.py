"""TensorFlow Datasets builders. Importing this package registers them."""

from tfds_builders import physionet2012
from tfds_builders.account import format_account
from tfds_builders.errors import DataError, DataWarning

__all__ = ["DataError", "DataWarning", "format_account", "physionet2012"]
