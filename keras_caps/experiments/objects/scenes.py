"""Scenes of several objects, put together from images of one."""

import zlib
from typing import NamedTuple

import numpy as np

# A layout, and after a hyphen its number of objects.
SCENES = (
    "single-1",
    *(f"{layout}-{n}" for layout in ("column", "row", "scattered") for n in (2, 3, 4)),
    "twins-2",
    "overlapping-2",
    "clutter-2",
)
PAIRS = "column-2"
_FIELD = 3  # objects to the side of a scattered scene
_FRAGMENTS = 8
_DEALS = 50


class Scenes(NamedTuple):
    images: np.ndarray  # uint8 [scenes, rows, columns, channels]
    present: np.ndarray  # bool [scenes, classes]


def make_scenes(
    name: str, images: np.ndarray, labels: np.ndarray, classes: int, most: int | None
) -> Scenes:
    """Up to `most` scenes, the same on every run. No image is an object in two.

    There are none if the images have too few classes.
    """
    layout, _, number = name.partition("-")
    random = np.random.default_rng(zlib.crc32(name.encode()))
    members = _deal(labels, int(number), layout == "twins", random)[:most]
    size = np.array(images.shape[1:3])
    corners, field = _arrange(layout, members.shape, size, random)
    scenes = np.zeros((len(members), *field, images.shape[3]), np.uint8)
    for own, places in zip(members.T, corners.swapaxes(0, 1), strict=True):
        _add(scenes, images[own], places)
    if layout == "clutter":
        side = np.maximum(size * 2 // 7, 1)
        for _ in range(_FRAGMENTS):
            sources = random.integers(len(images), size=len(scenes))
            starts = random.integers(size - side + 1, size=(len(scenes), 2))
            pieces = images[sources][boxes(starts, side)]
            _add(scenes, pieces, random.integers(field - side + 1, size=starts.shape))
    present = np.zeros((len(members), classes), bool)
    np.put_along_axis(present, labels[members].astype(int), True, axis=1)
    return Scenes(scenes, present)


def boxes(corners: np.ndarray, size: np.ndarray) -> tuple[np.ndarray, ...]:
    """The index of a box in each image of a batch, from corners `[batch, 2]`."""
    rows, columns = (corners[:, [axis]] + np.arange(size[axis]) for axis in (0, 1))
    return np.arange(len(corners))[:, None, None], rows[..., None], columns[:, None]


def _add(scenes: np.ndarray, pieces: np.ndarray, corners: np.ndarray) -> None:
    """Pixels add up as far as 255, as in MultiMNIST."""
    index = boxes(corners, np.array(pieces.shape[1:3]))
    scenes[index] = np.minimum(scenes[index], 255 - pieces) + pieces


def _deal(
    labels: np.ndarray, objects: int, same: bool, random: np.random.Generator
) -> np.ndarray:
    """Rows of image numbers, whose classes are all the `same` or all different."""
    left, dealt = np.arange(len(labels)), []
    for _ in range(_DEALS):
        whole = len(left) // objects * objects
        rows = random.permutation(left)[:whole].reshape(-1, objects)
        changes = np.diff(np.sort(labels[rows]).astype(int)) != 0
        dealt.append(rows[(changes != same).all(axis=1)])
        left = np.setdiff1d(left, dealt[-1])
    return np.concatenate(dealt)


def _arrange(
    layout: str, shape: tuple[int, ...], size: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The objects' corners `[scenes, objects, 2]`, and the scenes' rows and columns."""
    count, objects = shape
    if layout == "overlapping":
        room = 2 * (size // 7)  # four pixels either way for a digit, as in MultiMNIST
        return random.integers(room + 1, size=(*shape, 2)), size + room
    if layout in ("scattered", "clutter"):
        found = np.zeros((0, objects, 2), int)
        while len(found) < count:
            drawn = random.integers((_FIELD - 1) * size + 1, size=(50_000, objects, 2))
            meet = (np.abs(drawn[:, None] - drawn[:, :, None]) < size).all(axis=-1)
            found = np.concatenate([found, drawn[meet.sum(axis=(1, 2)) == objects]])
        return found[:count], _FIELD * size
    step = size * ((0, 1) if layout == "row" else (1, 0))
    corners = np.arange(objects)[:, None] * step
    return np.broadcast_to(corners, (*shape, 2)), corners[-1] + size
