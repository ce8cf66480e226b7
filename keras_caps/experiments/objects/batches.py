"""Training batches: one object an image, moved about and among smudges."""

import math
from typing import Any

import keras
import numpy as np

from keras_caps.experiments.images.batches import steps_per_epoch

_TEXTURES = 1024
# A smudge reaches this far past the border, and so touches the object as another would.
_INTRUSION = 3
# A stray is moved over 2 pixels past the border, and further by up to 64% of its size.
_NEAREST_STRAY, _FARTHEST_STRAY = 2, 0.64


class SingleObjects(keras.utils.PyDataset):
    """An epoch's batches, which depend on nothing but the seed and the epoch.

    Each object lies anywhere on a blank image that is `border` pixels larger on every
    side. `smudges` rectangles of noise, which show no object, reach in from the edges.
    In a `stray_share` of the images the object is far out of place, and has no label.
    """

    def __init__(
        self,
        images: np.ndarray,
        labels: np.ndarray,
        classes: int,
        *,
        batch_size: int,
        border: int,
        smudges: int,
        seed: int,
        epoch: int,
        stray_share: float = 0.0,
    ) -> None:
        super().__init__()
        self._images, self._labels = images, labels
        self._stray_share = stray_share
        self._one_hot = np.eye(classes, dtype="float32")
        self._border, self._smudges, self._key = border, smudges, (seed, epoch)
        self._field = np.array(images.shape[1:3]) + 2 * border
        random = np.random.default_rng(self._key)
        shape = steps_per_epoch(images, batch_size), batch_size
        self._rows = np.resize(random.permutation(len(images)), shape)
        level, roughness = random.random((2, _TEXTURES, 1, 1, 1), "float32")
        noise = random.random((_TEXTURES, *self._field, images.shape[3]), "float32")
        self._textures = (255 * level * (1 - roughness * noise / 2)).astype(np.uint8)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        rows, random = self._rows[step], np.random.default_rng([*self._key, 1 + step])
        batch = np.zeros((len(rows), *self._textures.shape[1:]), np.uint8)
        height, width = self._images.shape[1:3]
        corners = random.integers(2 * self._border + 1, size=(len(rows), 2)).tolist()
        for image, row, (top, left) in zip(batch, rows, corners, strict=True):
            image[top : top + height, left : left + width] = self._images[row]
        for _ in range(self._smudges):
            texture = self._textures[random.integers(_TEXTURES, size=len(rows))]
            np.maximum(batch, texture * self._rectangles(len(rows), random), out=batch)
        labels = self._one_hot[self._labels[rows]]
        for index in np.flatnonzero(random.random(len(rows)) < self._stray_share):
            batch[index] = self._stray(self._images[rows[index]], random)
            labels[index] = 0
        return batch, labels

    def _stray(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """The field, with the object moved partly out of it."""
        nearest = self._border + _NEAREST_STRAY
        farthest = nearest + math.ceil(_FARTHEST_STRAY * max(image.shape[:2]))
        shift = np.zeros(2, int)
        while np.abs(shift).max() <= nearest:
            shift = random.integers(-farthest, farthest + 1, size=2)
        room = self._border + farthest
        padded = np.pad(image, [(room, room), (room, room), (0, 0)])
        top, left = shift + farthest
        return padded[top : top + self._field[0], left : left + self._field[1]]

    def _rectangles(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Masks `[count, rows, columns, 1]`, each centred on a point of an edge."""
        is_across = random.integers(2, size=(count, 1)) == np.arange(2)
        place, reach = random.random((2, count, 2))
        centre = np.where(is_across, place.round(), place) * self._field - 0.5
        along = self._field / 2 - self._border
        reach *= np.where(is_across, self._border + _INTRUSION, along)
        rows, columns = (
            np.abs(np.arange(size) - centre[:, [axis]]) < reach[:, [axis]]
            for axis, size in enumerate(self._field)
        )
        return (rows[:, :, None] & columns[:, None])[..., None]

    def as_dataset(self) -> Any:
        """The same batches in `tf.data`, which splitting them over devices needs."""
        import tensorflow as tf

        parts = zip(*(self[step] for step in range(len(self))), strict=True)
        return tf.data.Dataset.from_tensor_slices(tuple(map(np.stack, parts)))
