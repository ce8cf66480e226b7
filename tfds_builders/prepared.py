"""Checks that a prepared dataset on disk is whole."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import tensorflow_datasets as tfds

from tfds_builders.errors import DataError

# A TFRecord file adds a length and two checksums to each example.
_BYTES_AROUND_AN_EXAMPLE = 16


def _damaged(folder: object, cause: str) -> DataError:
    return DataError(
        f"The prepared dataset in {folder} is damaged ({cause}). "
        "Delete that folder, and it is built again."
    )


@contextlib.contextmanager
def reading_description(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # JSON, protobuf and TFDS each have their own.
        if not folder.exists():
            raise
        raise _damaged(folder, f"{type(error).__name__}: {str(error)[:200]}") from None


def refuse_cut_files(info: tfds.core.DatasetInfo) -> None:
    """Compares each split's files with the size that was written."""
    if not info.splits:
        raise _damaged(info.data_dir, "it lists no splits")
    for name, split in info.splits.items():
        paths = [Path(info.data_dir, file) for file in split.filenames]
        if lost := [path.name for path in paths if not path.is_file()]:
            raise _damaged(info.data_dir, f"{lost[0]} is missing")
        written = split.num_bytes + _BYTES_AROUND_AN_EXAMPLE * split.num_examples
        is_tfrecord = info.file_format == tfds.core.FileFormat.TFRECORD
        if is_tfrecord and sum(path.stat().st_size for path in paths) < written:
            which = paths[0].name if len(paths) == 1 else f"a file of the {name} split"
            raise _damaged(info.data_dir, f"{which} is cut off")
