"""The optimiser and the batches that the image experiments share."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np


def one_cycle_adam(learning_rate: float, steps: int) -> keras.Optimizer:
    """Adam whose rate rises quickly, and then falls along a cosine."""
    warmup = min(100, steps // 10)
    schedule = keras.optimizers.schedules.CosineDecay(
        learning_rate / 100,
        max(steps - warmup, 1),
        alpha=0.02,
        warmup_target=learning_rate,
        warmup_steps=warmup,
    )
    return keras.optimizers.Adam(schedule, beta_2=0.99)


def steps_per_epoch(images: np.ndarray, batch_size: int) -> int:
    return max(len(images) // batch_size, 1)


def _moved(images: Any, moves: Any, shift: int) -> Any:
    """`moves` has each image's two offsets into its padding, and 1 to mirror it."""
    import tensorflow as tf

    rows = moves[:, :1] + np.arange(images.shape[1])
    columns = moves[:, 1:2] + np.arange(images.shape[2])
    columns = tf.where(moves[:, 2:] == 1, columns[:, ::-1], columns)
    padded = tf.pad(images, [(0, 0), (shift, shift), (shift, shift), (0, 0)])
    cut = tf.gather(padded, rows, axis=1, batch_dims=1)
    return tf.gather(cut, columns, axis=2, batch_dims=1)


def shuffled_batches(
    make_batch: Callable[..., Any],
    arrays: tuple[np.ndarray, ...],
    *,
    batch_size: int,
    steps: int,
    seed: int,
    shift: int = 0,
    mirror: bool = False,
) -> Callable[[int], Any]:
    """Gives each epoch's `steps` batches, cut from one endless series of shuffles.

    `shift` and `mirror` vary the first array, which then holds images. The seed and
    the epoch decide how, so that a resumed run sees the same batches.
    """
    import tensorflow as tf

    count, wanted = len(arrays[0]), steps * batch_size
    tensors = [tf.constant(array) for array in arrays]

    def batch_of(rows: Any, moves: Any) -> Any:
        first, *others = (tf.gather(x, rows) for x in tensors)
        if shift or mirror:
            first = _moved(first, moves, shift)
        return make_batch(first, *others)

    def batches(epoch: int) -> Any:
        first, skip = divmod(epoch * wanted, count)
        shuffles = range(first, first + (skip + wanted) // count + 1)
        order = np.concatenate(
            [np.random.default_rng([seed, n]).permutation(count) for n in shuffles]
        )
        rows = order[skip : skip + wanted].reshape(steps, batch_size)
        moves = np.random.default_rng([seed, epoch, 1]).integers(
            [2 * shift + 1, 2 * shift + 1, 1 + mirror], size=(*rows.shape, 3)
        )
        return tf.data.Dataset.from_tensor_slices((rows, moves)).map(batch_of)

    return batches
