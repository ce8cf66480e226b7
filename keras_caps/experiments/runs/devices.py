"""Makes a step over several devices the same step as on one."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np


def gpu_count() -> int:
    """The GPUs that the backend in use can see."""
    backend = keras.backend.backend()
    if backend == "torch":
        import torch

        return torch.cuda.device_count()
    if backend == "jax":
        import jax

        return sum(device.platform == "gpu" for device in jax.local_devices())
    import tensorflow as tf

    return len(tf.config.list_physical_devices("GPU"))


def replicas(model: keras.Model) -> int:
    """The number of devices that share each of the model's batches."""
    if hasattr(model, "distribute_strategy"):
        return model.distribute_strategy.num_replicas_in_sync
    distribution = keras.distribution.distribution()
    return distribution.num_model_replicas if distribution else 1


def scope_of(model: keras.Model) -> contextlib.AbstractContextManager:
    """Where to make the variables that are to train with the model's."""
    if hasattr(model, "distribute_strategy") and replicas(model) > 1:
        return model.distribute_strategy.scope()
    return contextlib.nullcontext()


def steps_at_once(model: keras.Model, most: int) -> int:
    """For `steps_per_execution`, which fails under TensorFlow's strategies."""
    return most if replicas(model) == 1 else 1


def evenly_split(batches: Any, devices: int) -> Any:
    """Fills up each batch that does not divide, with rows that have no weight.

    JAX refuses such a batch. TensorFlow averages the devices' means, which would give
    the rows of the smaller share more weight.
    """
    if devices == 1:
        return batches
    import tensorflow as tf

    size = keras.tree.flatten(batches.element_spec)[0].shape[0]
    if size and size % devices == 0:
        return batches

    def filled(inputs: Any, targets: Any) -> tuple[Any, Any, Any]:
        count = tf.shape(keras.tree.flatten(inputs)[0])[0]
        rows = tf.range(count + -count % devices)
        weights = tf.where(rows < count, tf.cast(tf.size(rows) / count, "float32"), 0.0)
        pair = tf.nest.map_structure(
            lambda x: tf.gather(x, rows % count), (inputs, targets)
        )
        return *pair, weights

    return batches.map(filled)


@contextlib.contextmanager
def shared_statistics(model: keras.Model) -> Iterator[None]:
    """Has batch normalisation see the whole batch, as it always does on JAX.

    Only for the time being, since the other backends cannot load such a layer.
    """
    is_split = keras.backend.backend() == "tensorflow" and replicas(model) > 1
    layers = [
        layer
        for layer in model._flatten_layers()
        if is_split and getattr(layer, "synchronized", None) is False
    ]
    for layer in layers:
        layer.synchronized = True
    try:
        yield
    finally:
        for layer in layers:
            layer.synchronized = False


def predict(model: keras.Model, inputs: np.ndarray) -> Any:
    """`model.predict`, in batches that the devices can share."""
    devices, count = replicas(model), len(inputs)
    if count % devices:
        inputs = inputs[np.arange(count + -count % devices) % count]
    outputs = model.predict(inputs, batch_size=100 + -100 % devices, verbose=0)
    return keras.tree.map_structure(lambda x: x[:count], outputs)
