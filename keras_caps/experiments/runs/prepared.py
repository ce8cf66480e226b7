"""Reads a dataset that TFDS has prepared."""

from collections.abc import Iterator
from typing import Any

from keras_caps.experiments.runs.errors import InputError


def read_batches(builder: Any, batches: Any) -> Iterator[Any]:
    """Goes through `batches` of the builder's files, and explains damage to them."""
    from tensorflow import errors

    try:
        yield from batches
    except (
        errors.DataLossError,
        errors.NotFoundError,
        errors.FailedPreconditionError,  # fewer examples than were recorded
    ) as error:
        raise InputError(
            f"The prepared dataset is damaged. Delete the folder {builder.data_dir}, "
            "and the same command builds it again."
        ) from error
