"""Reads a folder of IDX files, the format of MNIST and Fashion-MNIST."""

import gzip
import io
import math
import os
import re
import zlib
from pathlib import Path

import numpy as np

from tfds_builders.errors import DataError
from tfds_builders.reading.files import beyond_limit

MAX_BYTES = 4 << 30
# By a file's first bytes. QMNIST's labels are 32-bit integers.
_TYPES: dict[bytes, np.dtype] = {
    b"\x00\x00\x08": np.dtype("u1"),
    b"\x00\x00\x0c": np.dtype(">i4"),
}


def _find(folder: Path, split: str, kind: str) -> Path:
    names = {"train": "train", "test": "(t10k|test)"}[split]
    pattern = re.compile(
        rf"(?!\.)(.*[-_])?{names}[-_]{kind}[-_.]idx\d-(ubyte|int)(\.gz)?", re.I
    )
    found = sorted(
        p for p in folder.iterdir() if pattern.fullmatch(p.name) and p.is_file()
    )
    if not found:
        example = f"{'train' if split == 'train' else 't10k'}-{kind}-idx"
        raise DataError(
            f"{folder} has no {split} {kind}, a file named {example}*-ubyte."
        )
    # QMNIST also has its classes in MNIST's form.
    found = [path for path in found if "ubyte" in path.name.lower()] or found
    if len({path.name.removesuffix(".gz") for path in found}) > 1:
        listed = ", ".join(path.name for path in found)
        raise DataError(f"{folder} has several files of {split} {kind}: {listed}.")
    return found[0]


def _read(path: Path, ranks: tuple[int, ...]) -> np.ndarray:
    with path.open("rb") as raw:
        is_packed = raw.peek(2).startswith(b"\x1f\x8b")
        try:
            return _array(path, gzip.GzipFile(fileobj=raw) if is_packed else raw, ranks)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise DataError(
                f"{path} is a damaged or cut-off archive: {error}"
            ) from None


def _array(path: Path, stream: io.BufferedIOBase, ranks: tuple[int, ...]) -> np.ndarray:
    magic = stream.read(4)
    rank = magic[3] if len(magic) > 3 else 0
    sizes = stream.read(4 * rank)
    dtype = _TYPES.get(magic[:3]) if rank < 3 or magic[2] == 8 else None
    if dtype is None or rank not in ranks or len(sizes) < 4 * rank:
        raise DataError(
            f"{path} is not an IDX file of unsigned bytes with {ranks[0]} dimensions."
        )
    shape = np.frombuffer(sizes, ">u4").tolist()
    expected, data = math.prod(shape) * dtype.itemsize, bytearray()
    if expected > MAX_BYTES and isinstance(stream, gzip.GzipFile):
        raise beyond_limit(path, MAX_BYTES)
    # In pieces, so that neither a wrong header nor a long tail takes the memory.
    while len(data) <= expected and (piece := stream.read(1 << 20)):
        data += piece
    if len(data) != expected or 0 in shape:
        held = (
            f"{'more than ' if stream.read(1) else ''}{len(data) // dtype.itemsize:,}"
        )
        raise DataError(f"{path} holds {held} values, and its header says {shape}.")
    return np.frombuffer(data, dtype).reshape(shape)


def read_idx_folder(
    folder: str | os.PathLike[str],
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The images `[count, rows, columns, channels]` and labels of train and test."""
    folder = Path(folder)
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder.")
    splits = {}
    for split in ("train", "test"):
        images = _read(_find(folder, split, "images"), (3, 4))
        labels = _read(_find(folder, split, "labels"), (1, 2))
        # In QMNIST's table of labels, the first column is the class.
        labels = labels.reshape(len(labels), -1)[:, 0]
        labels = labels.astype(labels.dtype.newbyteorder("="))
        if len(images) != len(labels):
            raise DataError(
                f"{folder} has {len(images):,} {split} images "
                f"but {len(labels):,} labels."
            )
        splits[split] = images.reshape(*images.shape[:3], -1), labels
    sizes = [images.shape[1:] for images, _ in splits.values()]
    if sizes[0] != sizes[1]:
        raise DataError(
            f"{folder} has train images of {sizes[0]} and test of {sizes[1]}."
        )
    return splits
