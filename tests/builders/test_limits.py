"""Limits hold for unpacked bytes, and are met before the memory is taken."""

import contextlib
import gzip
import tracemalloc
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from tests.builders.helpers import refused
from tfds_builders import idx, read_stays
from tfds_builders.icu import definitions
from tfds_builders.icu.variables import VARIABLE_NAMES
from tfds_builders.reading.files import File
from tfds_builders.reading.table import Table


@contextlib.contextmanager
def little_memory(mebibytes=8):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < mebibytes << 20
    finally:
        tracemalloc.stop()


def packed(header, line):
    """Some 100 MiB in a few hundred KiB."""
    return gzip.compress(header) + gzip.compress(line * (2**20 // len(line))) * 100


@pytest.mark.parametrize("name", ["1.txt.gz", "records.zip"])
def test_a_packed_record(tmp_path, name):
    body = packed(b"Time,Parameter,Value\n", b"00:07,HR,73\n")
    (tmp_path / "1.txt.gz").write_bytes(body)
    with zipfile.ZipFile(tmp_path / "records.zip", "w") as archive:
        archive.writestr("1.txt.gz", body)
    with little_memory(), refused("1.txt.gz", "limit of 16 MiB"):
        read_stays(tmp_path / name, "physionet2012")


def test_a_packed_stay_file(tmp_path):
    header = ",".join(["Hours", *VARIABLE_NAMES]).encode() + b"\n"
    (tmp_path / "1.csv.gz").write_bytes(packed(header, b"1" + b"," * 17 + b"\n"))
    with little_memory(), refused("1.csv.gz", "limit of 32 MiB"):
        read_stays(tmp_path / "1.csv.gz", "mimic3_phenotyping")


def test_long_stays_are_cropped_as_they_are_read(tmp_path):
    lines = [
        ["Hours", *VARIABLE_NAMES],
        ["0", *[""] * 16, "7"],
        ["2000", *[""] * 16, "8"],
    ]
    for stay in range(30):
        (tmp_path / f"{stay}.csv").write_text("\n".join(map(",".join, lines)))
    # The reader's buffer takes 8 MiB, and the whole stays would take 17 more.
    with little_memory(12):
        stays = dict(read_stays(tmp_path, "mimic3_phenotyping", steps=5))
    ((_, whole),) = read_stays(tmp_path / "7.csv", "mimic3_phenotyping")
    assert (len(stays), len(whole)) == (30, 2000)
    np.testing.assert_equal(stays["7.csv"], whole[-5:])


@pytest.mark.parametrize(
    ("rows", "width", "message"),
    [
        (6_000_000, 2, "limit of 16 MiB"),
        (2_000_000, 2, "limit of 16 MiB"),
        (100_000, 1 << 20, "column Parameter: the cells are beyond the limit"),
    ],
)
def test_a_record_as_parquet(tmp_path, rows, width, message):
    def repeated(text):
        return pa.DictionaryArray.from_arrays(np.zeros(rows, "int8"), [text])

    cells = {"Time": "00:07", "Parameter": "x" * width, "Value": "73"}
    table = pa.table({name: repeated(text) for name, text in cells.items()})
    pyarrow.parquet.write_table(table, tmp_path / "1.parquet", store_schema=False)
    with refused("1.parquet", message):
        read_stays(tmp_path / "1.parquet", "physionet2012")


@pytest.mark.parametrize("encoding", ["PLAIN", "DELTA_BYTE_ARRAY", None])
def test_parquet_text_in_any_encoding(tmp_path, encoding):
    options = {"use_dictionary": False, "column_encoding": encoding} if encoding else {}
    table = pa.table({"name": ["a", "c", "b", "a"]})
    pyarrow.parquet.write_table(table, tmp_path / "t.pq", row_group_size=3, **options)
    rows = Table(File(tmp_path / "t.pq"), ["name"]).read()
    assert rows.text("name").to_pylist() == ["a", "c", "b", "a"]


def test_a_parquet_column_of_lists(tmp_path):
    pyarrow.parquet.write_table(pa.table({"n": [[1, 2]]}), tmp_path / "t.pq")
    with refused("column n", "expected text, numbers or times"):
        Table(File(tmp_path / "t.pq"), ["n"]).read()


@pytest.mark.parametrize(
    ("count", "message"), [(2, "holds more than"), (2**31, "limit of 4 GiB")]
)
def test_packed_images(tmp_path, count, message):
    header = b"\0\0\x08\x03" + np.array([count, 28, 28], ">u4").tobytes()
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(packed(header, b"\0"))
    with little_memory(), refused("train-images", message):
        idx.read_idx_folder(tmp_path)


@pytest.mark.parametrize(
    "text", ["[" * 500 + "]" * 500, "a: &a {codes: [x]}\n" + "b: *a\n" * 200], ids=len
)
def test_nested_definitions(tmp_path, text):
    (tmp_path / "d.yaml").write_text(text)
    with refused("d.yaml", "20 levels of nesting and 100 aliases"):
        definitions.read_groups(tmp_path / "d.yaml")
