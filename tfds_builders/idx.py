"""Reads a folder of IDX files, the format of MNIST and Fashion-MNIST."""

import gzip
import math
import os
import re
import zlib
from pathlib import Path

import numpy as np

from tfds_builders.errors import DataError

_UNSIGNED_BYTES = b"\x00\x00\x08"


def _find(folder: Path, split: str, kind: str) -> Path:
    names = {"train": "train", "test": "(t10k|test)"}[split]
    pattern = re.compile(
        rf"(?!\.)(.*[-_])?{names}[-_]{kind}[-_.]idx\d-ubyte(\.gz)?", re.I
    )
    found = sorted(
        p for p in folder.iterdir() if pattern.fullmatch(p.name) and p.is_file()
    )
    if not found:
        example = f"{'train' if split == 'train' else 't10k'}-{kind}-idx"
        raise DataError(
            f"{folder} has no {split} {kind}, a file named {example}*-ubyte."
        )
    if len({path.name.removesuffix(".gz") for path in found}) > 1:
        listed = ", ".join(path.name for path in found)
        raise DataError(f"{folder} has several files of {split} {kind}: {listed}.")
    return found[0]


def _read(path: Path, ranks: tuple[int, ...]) -> np.ndarray:
    data = path.read_bytes()
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.decompress(data)
        except (EOFError, OSError, zlib.error) as error:
            raise DataError(
                f"{path} is a damaged or cut-off archive: {error}"
            ) from None
    rank = data[3] if len(data) > 3 else 0
    start = 4 + 4 * rank
    if not data.startswith(_UNSIGNED_BYTES) or rank not in ranks or len(data) < start:
        raise DataError(
            f"{path} is not an IDX file of unsigned bytes with {ranks[0]} dimensions."
        )
    shape = np.frombuffer(data, ">u4", rank, 4).tolist()
    if len(data) - start != math.prod(shape) or 0 in shape:
        raise DataError(
            f"{path} holds {len(data) - start:,} values, and its header says {shape}."
        )
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)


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
        labels = _read(_find(folder, split, "labels"), (1,))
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
