"""Values that follow a Keras schedule over the steps of training."""

from typing import Any, TypeAlias

import keras
from keras import ops
from keras.optimizers import schedules

from keras_caps.backend import Tensor
from keras_caps.layers.base import CapsuleLayer
from keras_caps.ops.checks import is_number

Annealed: TypeAlias = float | schedules.LearningRateSchedule


def check_annealed(name: str, value: Any) -> Annealed:
    if isinstance(value, schedules.LearningRateSchedule):
        return value
    if not is_number(value) or value <= 0:
        raise ValueError(
            f"Expected `{name}` to be a positive number or a schedule from "
            f"`keras.optimizers.schedules`. Received: {name}={value!r}"
        )
    return float(value)


def add_step_counter(layer: CapsuleLayer) -> keras.Variable:
    # As an optimiser keeps its own, so that replicas count one step together.
    return layer.add_weight(
        name="step",
        shape=(),
        initializer="zeros",
        dtype="int",
        trainable=False,
        aggregation="only_first_replica",
    )


def value_at(value: Annealed, step: Tensor, dtype: str) -> Tensor:
    if isinstance(value, schedules.LearningRateSchedule):
        return ops.cast(value(ops.convert_to_tensor(step)), dtype)
    return ops.convert_to_tensor(value, dtype)


def advance(layer: CapsuleLayer, value: Annealed, training: bool | None) -> Tensor:
    """The value at the layer's step, which then moves on if the layer is training."""
    current = value_at(value, layer.step, layer._wide_dtype)
    if training and layer.trainable:
        layer.step.assign_add(1)
    return current
