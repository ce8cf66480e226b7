"""Tiny image datasets for the tests."""

import gzip

import numpy as np

from tfds_builders.shapes.drawing import draw_splits


def bars(count=48, side=12, seed=0):
    """Noisy images whose class, of three, says where a bright bar lies."""
    random = np.random.default_rng(seed)
    labels = np.uint8(np.arange(count) % 3)
    images = random.integers(0, 80, (count, side, side, 1), np.uint8)
    for image, label in zip(images, labels, strict=True):
        image[label * side // 3 : (label + 1) * side // 3] += 170
    return images, labels


def bar_splits(side=12, train=48):
    sizes = {"train": train, "validation": 12, "test": 12}
    return {name: bars(n, side, seed) for seed, (name, n) in enumerate(sizes.items())}


def strokes(count, seed):
    """A line across, down or aslant."""
    kinds = np.zeros((3, 12, 12, 1), np.uint8)
    kinds[0, 6, 2:10] = kinds[1, 2:10, 6] = kinds[2, range(2, 10), range(2, 10)] = 1
    labels = np.arange(count) % 3
    ink = np.random.default_rng(seed).integers(150, 255, (count, 12, 12, 1), "uint8")
    return kinds[labels] * ink, labels


def stroke_splits():
    sizes = {"train": 960, "validation": 60, "test": 60}
    return {name: strokes(n, seed) for seed, (name, n) in enumerate(sizes.items())}


def shape_splits(train=64):
    drawn = draw_splits(0, {"train": train, "validation": 8, "test": 8})
    return {
        name: (
            np.stack([x for x, _ in pairs])[..., None],
            np.stack([g for _, g in pairs]),
        )
        for name, pairs in drawn.items()
    }


def idx_bytes(array):
    return (
        bytes([0, 0, 8, array.ndim])
        + np.array(array.shape, ">u4").tobytes()
        + array.tobytes()
    )


def write_idx(folder, compress=False):
    folder.mkdir(parents=True, exist_ok=True)
    for prefix, (images, labels) in {
        "train": bars(60),
        "t10k": bars(12, seed=1),
    }.items():
        for name, array in {
            "images-idx3": images[..., 0],
            "labels-idx1": labels,
        }.items():
            data = idx_bytes(array)
            path = folder / f"{prefix}-{name}-ubyte{'.gz' * compress}"
            path.write_bytes(gzip.compress(data) if compress else data)
    return folder
