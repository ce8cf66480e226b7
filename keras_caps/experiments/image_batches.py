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


def shuffled_batches(
    make_batch: Callable[..., Any],
    arrays: tuple[np.ndarray, ...],
    *,
    batch_size: int,
    steps: int,
    seed: int,
) -> Callable[[int], Any]:
    """Gives each epoch's `steps` batches, cut from one endless series of shuffles."""
    import tensorflow as tf

    count, wanted = len(arrays[0]), steps * batch_size
    tensors = [tf.constant(array) for array in arrays]

    def batches(epoch: int) -> Any:
        first, skip = divmod(epoch * wanted, count)
        shuffles = range(first, first + (skip + wanted) // count + 1)
        order = np.concatenate(
            [np.random.default_rng([seed, n]).permutation(count) for n in shuffles]
        )
        rows = order[skip : skip + wanted].reshape(steps, batch_size)
        dataset = tf.data.Dataset.from_tensor_slices(rows)
        return dataset.map(lambda i: make_batch(*(tf.gather(x, i) for x in tensors)))

    return batches
