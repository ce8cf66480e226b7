import numpy as np
import pytest

from tests.images import bars, idx_bytes, write_idx
from tfds_builders import DataError
from tfds_builders.idx import read_idx_folder

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


def test_qmnists_table_of_labels(tmp_path):
    write_idx(tmp_path, False)
    classes = bars(60)[1]
    table = np.column_stack([classes, np.full((60, 7), 70_000)]).astype(">i4")
    header = b"\0\0\x0c\x02" + np.array(table.shape, ">u4").tobytes()
    (tmp_path / "qmnist-train-labels-idx2-int").write_bytes(header + table.tobytes())
    (tmp_path / LABELS).unlink()
    np.testing.assert_array_equal(read_idx_folder(tmp_path)["train"][1], classes)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(
    "rename",
    [
        str,
        str.upper,
        lambda name: name.replace("-idx", ".idx"),
        lambda name: f"k-{name}",
    ],
)
def test_reads_every_usual_name(tmp_path, compress, rename):
    for path in list(write_idx(tmp_path, compress).iterdir()):
        path.rename(tmp_path / rename(path.name))
    for found, expected in zip(
        read_idx_folder(tmp_path)["train"], bars(60), strict=True
    ):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    "name, content, message",
    [
        (IMAGES, None, "no train images"),
        (IMAGES, b"", "not an IDX file"),
        (IMAGES, b"<html>Log in</html>", "not an IDX file"),
        (IMAGES, idx_bytes(bars(60)[0])[:-5], "header says"),
        (IMAGES, b"\x1f\x8b\x08\x00", "cut-off archive"),
        (IMAGES, idx_bytes(bars(60, side=9)[0]), "train images of"),
        (LABELS, idx_bytes(bars(59)[1]), "60 train images but 59 labels"),
        (f"other-{LABELS}", b"", "several files"),
    ],
    ids=range(8),
)
def test_bad_files_are_named(tmp_path, name, content, message):
    path = write_idx(tmp_path) / name
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(DataError, match=message):
        read_idx_folder(tmp_path)
