"""Reads a Parquet file in batches, whose unpacked size is checked before it is met."""

import contextlib
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from tfds_builders.errors import DataError
from tfds_builders.reading.files import File

BATCH_ROWS = 1 << 17
# A batch has fewer rows where a column of it would unpack to more than this.
MAX_BATCH_BYTES = 128 << 20
# A column's cells may be this long on average, as a line of a CSV file may.
MAX_CELL_BYTES = 1 << 20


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
    packed, cell_bytes = _survey(file, columns)
    with opened(file, packed) as parquet:
        for batch in parquet.iter_batches(
            _rows_at_once(cell_bytes), columns=columns, use_threads=False
        ):
            # A dictionary holds a long cell once, and unpacking repeats it.
            size = _rows_at_once(max(_cell_bytes(file, n, batch[n]) for n in columns))
            for start in range(0, len(batch), size):
                cells = (batch[name][start : start + size] for name in columns)
                yield pa.table(list(map(_unpacked, cells)), columns)


def _rows_at_once(cell_bytes: float) -> int:
    return min(BATCH_ROWS, int(MAX_BATCH_BYTES / max(cell_bytes, 1)))


def _survey(file: File, columns: list[str]) -> tuple[list[str], float]:
    """Gives the text columns that have a dictionary, and the largest mean cell size."""
    packed, largest = set(columns), 0.0
    with opened(file) as parquet:
        for name in columns:
            if pa.types.is_nested(parquet.schema_arrow.field(name).type):
                raise DataError(
                    f"{file}, column {name}: expected text, numbers or times."
                )
        for group in map(parquet.metadata.row_group, range(parquet.num_row_groups)):
            for chunk in map(group.column, range(group.num_columns)):
                if (name := chunk.path_in_schema) in columns:
                    size = chunk.total_uncompressed_size / max(group.num_rows, 1)
                    largest = max(largest, _within_limit(file, name, size))
                is_delta = any("DELTA" in encoding for encoding in chunk.encodings)
                is_text = chunk.physical_type == "BYTE_ARRAY"
                if is_delta or not (is_text and chunk.has_dictionary_page):
                    packed.discard(name)
    return sorted(packed), largest


def _cell_bytes(file: File, name: str, cells: pa.Array) -> float:
    if pa.types.is_dictionary(cells.type):
        with contextlib.suppress(pa.ArrowNotImplementedError):  # It is not text.
            lengths = pc.binary_length(cells.dictionary).take(cells.indices)
            size = (pc.sum(lengths).as_py() or 0) / max(len(cells), 1)
            return _within_limit(file, name, size)
    return 0


def _unpacked(cells: pa.Array) -> pa.Array:
    return cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells


def _within_limit(file: File, column: str, cell_bytes: float) -> float:
    if cell_bytes >= MAX_CELL_BYTES:
        raise DataError(
            f"{file}, column {column}: the cells are beyond the limit of "
            f"{MAX_CELL_BYTES >> 20} MiB each."
        )
    return cell_bytes
