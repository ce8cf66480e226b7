"""Draws the three-shape images of Reichert and Serre, the same on every machine."""

import hashlib
from collections.abc import Mapping

import numpy as np

SIDE = 28
SHAPES_PER_IMAGE = 3

_SQUARE = ("#######", "#######", "##...##", "##...##", "##...##", "#######", "#######")
_TRIANGLE = (
    ".....##.....",
    "....####....",
    "...######...",
    "..###..###..",
    ".###....###.",
    "############",
    "############",
)
SPRITES = tuple(
    np.array([[cell == "#" for cell in row] for row in rows])
    for rows in (_SQUARE, _TRIANGLE, _TRIANGLE[::-1])
)


def draw(seed: int, number: int) -> tuple[np.ndarray, np.ndarray]:
    """An image of 0 and 1, and its groups: 1 to 3, and 0 for background and overlap."""
    # A hash, because NumPy does not promise the same numbers in every version.
    digest = hashlib.sha256(f"shapes {seed} {number}".encode()).digest()
    randomness = int.from_bytes(digest, "big")
    cover, groups = np.zeros((2, SIDE, SIDE), np.uint8)
    for group in range(1, SHAPES_PER_IMAGE + 1):
        randomness, kind = divmod(randomness, len(SPRITES))
        sprite = SPRITES[kind]
        height, width = sprite.shape
        randomness, top = divmod(randomness, SIDE - height + 1)
        randomness, left = divmod(randomness, SIDE - width + 1)
        place = np.s_[top : top + height, left : left + width]
        cover[place] += sprite
        groups[place][sprite] = group
    return np.minimum(cover, 1), groups * (cover == 1)


def draw_splits(
    seed: int, sizes: Mapping[str, int]
) -> dict[str, list[tuple[np.ndarray, np.ndarray]]]:
    """Fills the splits in order. No image occurs twice, in one split or in two."""
    seen: set[bytes] = set()
    splits: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}
    number = 0
    for split, size in sizes.items():
        splits[split] = []
        while len(splits[split]) < size:
            image, groups = draw(seed, number)
            number += 1
            if (key := np.packbits(image).tobytes()) not in seen:
                seen.add(key)
                splits[split].append((image, groups))
    return splits
