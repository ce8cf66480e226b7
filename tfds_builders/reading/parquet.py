"""Reads a Parquet file in batches, whose unpacked size is checked before it is met."""

import contextlib
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from tfds_builders.errors import DataError
from tfds_builders.reading.files import File

BATCH_ROWS = 1 << 17
# A column may unpack to this much for each batch of rows: 1 KiB a cell.
MAX_BATCH_BYTES = 128 << 20


def is_parquet(file: File) -> bool:
    with file.open_raw() as raw:
        return raw.read(4) == b"PAR1"


@contextlib.contextmanager
def opened(
    file: File, packed: Sequence[str] = ()
) -> Iterator[pyarrow.parquet.ParquetFile]:
    with file.open_raw() as raw:
        try:
            yield pyarrow.parquet.ParquetFile(
                raw, pre_buffer=False, buffer_size=1 << 20, read_dictionary=packed
            )
        except pa.ArrowException:
            raise EOFError from None


def batches(file: File, columns: list[str]) -> Iterator[pa.Table]:
    packed = _checked_dictionaries(file, columns)
    with opened(file, packed) as parquet:
        for batch in parquet.iter_batches(
            BATCH_ROWS, columns=columns, use_threads=False
        ):
            unpacked = [_unpacked(file, name, batch[name]) for name in columns]
            yield pa.table(unpacked, columns)


def _checked_dictionaries(file: File, columns: list[str]) -> list[str]:
    """Gives the text columns that hold each distinct cell once, however often used."""
    packed = set(columns)
    with opened(file) as parquet:
        for name in columns:
            if pa.types.is_nested(parquet.schema_arrow.field(name).type):
                raise DataError(
                    f"{file}, column {name}: expected text, numbers or times."
                )
        for group in map(parquet.metadata.row_group, range(parquet.num_row_groups)):
            limit = MAX_BATCH_BYTES * max(1, group.num_rows / BATCH_ROWS)
            for chunk in map(group.column, range(group.num_columns)):
                name = chunk.path_in_schema
                if name in columns and chunk.total_uncompressed_size > limit:
                    raise _too_large(file, name)
                is_delta = any("DELTA" in encoding for encoding in chunk.encodings)
                is_text = chunk.physical_type == "BYTE_ARRAY"
                if is_delta or not (is_text and chunk.has_dictionary_page):
                    packed.discard(name)
    return sorted(packed)


def _unpacked(file: File, name: str, cells: pa.Array) -> pa.Array:
    if not pa.types.is_dictionary(cells.type):
        return cells
    with contextlib.suppress(pa.ArrowNotImplementedError):  # It is not text.
        lengths = pc.binary_length(cells.dictionary).take(cells.indices)
        if (pc.sum(lengths).as_py() or 0) > MAX_BATCH_BYTES:
            raise _too_large(file, name)
    return cells.dictionary_decode()


def _too_large(file: File, column: str) -> DataError:
    return DataError(
        f"{file}, column {column}: the cells are beyond the limit of "
        f"{MAX_BATCH_BYTES >> 20} MiB for {BATCH_ROWS:,} rows."
    )
