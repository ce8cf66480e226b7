"""Losses on the activations of class capsules."""

from typing import Any

import keras
from keras import ops

from keras_caps.layers.base import saveable
from keras_caps.layers.spread_margin import SpreadMargin, restored
from keras_caps.ops import checks
from keras_caps.ops.backend import Tensor

__all__ = ["MarginLoss", "SpreadLoss"]


def _targets(labels: Tensor, scores: Tensor) -> Tensor:
    """One number a class, from that or from class numbers."""
    classes = scores.shape[-1]
    if checks.shapes_agree(labels.shape, scores.shape):
        return labels
    if checks.shapes_agree(labels.shape, scores.shape[:-1]):
        labels = labels[..., None]
    if not checks.shapes_agree(labels.shape, (*scores.shape[:-1], 1)):
        raise ValueError(
            "Expected class numbers of shape [batch], or labels of shape [batch, "
            f"classes]. Received: y_true.shape={tuple(labels.shape)}, "
            f"y_pred.shape={tuple(scores.shape)}"
        )
    numbers = ops.cast(ops.arange(classes), labels.dtype)
    known = ops.cast(labels >= 0, labels.dtype)
    return (ops.cast(labels == numbers, labels.dtype) + 1) * known - 1


def _present_and_absent(labels: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    targets = _targets(labels, scores)
    known = ops.cast(targets >= 0, scores.dtype)
    return targets * known, (1 - targets) * known


@saveable
class MarginLoss(keras.losses.Loss):
    """CapsNet's loss, summed over the classes.

    `y * max(0, upper - a)^2 + absent_weight * (1 - y) * max(0, a - lower)^2`

    Labels are class numbers, one-hot or multi-hot. A negative label is unknown, and
    is left out.

    Args:
        upper: The activation that a present class should reach.
        lower: The activation that an absent class should stay under.
        absent_weight: The weight of the absent classes.

    Example:

    >>> loss = keras_caps.losses.MarginLoss()
    >>> round(float(loss(np.array([0]), np.array([[0.7, 0.3]]))), 4)
    0.06

    Reference:
        Sabour, Frosst and Hinton, 2017: Dynamic routing between capsules.
    """

    def __init__(
        self,
        *,
        upper: float = 0.9,
        lower: float = 0.1,
        absent_weight: float = 0.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if (
            not all(map(checks.is_number, (lower, upper)))
            or not 0 <= lower < upper <= 1
        ):
            raise ValueError(
                "Expected 0 <= lower < upper <= 1. "
                f"Received: lower={lower!r}, upper={upper!r}"
            )
        self.upper, self.lower = float(upper), float(lower)
        self.absent_weight = checks.positive_number("absent_weight", absent_weight)

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        present, absent = _present_and_absent(y_true, y_pred)
        too_low = present * ops.square(ops.relu(self.upper - y_pred))
        too_high = absent * ops.square(ops.relu(y_pred - self.lower))
        return ops.sum(too_low + self.absent_weight * too_high, axis=-1)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "upper": self.upper,
            "lower": self.lower,
            "absent_weight": self.absent_weight,
        }


@saveable
class SpreadLoss(keras.losses.Loss):
    """The loss of matrix capsules: `sum max(0, margin - (a_present - a_absent))^2`.

    Labels are class numbers, one-hot or multi-hot. A negative label is unknown, and
    is left out.

    Args:
        margin: A number, or the model's `SpreadMargin` layer to anneal it.
        multi_label: Average the sum over an example's present classes. The threshold
            `0.5 - margin / 2` stands in for one more absent class, and
            `0.5 + margin / 2` for one more present class, so that an example with all
            labels or none counts too, and scores compare between examples.

    Example:

    >>> loss = keras_caps.losses.SpreadLoss(0.5)
    >>> round(float(loss(np.array([0]), np.array([[0.7, 0.3]]))), 4)
    0.01

    Reference:
        Hinton, Sabour and Frosst, 2018: Matrix capsules with EM routing.
    """

    def __init__(
        self,
        margin: float | SpreadMargin = 0.9,
        *,
        multi_label: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not isinstance(margin, SpreadMargin) and not (
            checks.is_number(margin) and margin > 0
        ):
            raise ValueError(
                "Expected `margin` to be a positive number or, to follow a schedule, "
                f"the model's `SpreadMargin` layer. Received: margin={margin!r}"
            )
        self.margin = margin
        self.multi_label = checks.one_of("multi_label", multi_label, (True, False))

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        margin = self.margin
        if isinstance(margin, SpreadMargin):
            margin = ops.cast(margin.current_margin(), y_pred.dtype)
        present, absent = _present_and_absent(y_true, y_pred)
        high = low = y_pred
        if self.multi_label:
            one = ops.ones_like(y_pred[..., :1])
            high = ops.concatenate([y_pred, one * (0.5 + margin / 2)], axis=-1)
            low = ops.concatenate([y_pred, one * (0.5 - margin / 2)], axis=-1)
            present = ops.concatenate([present, one], axis=-1)
            absent = ops.concatenate([absent, one], axis=-1)
        shortfall = ops.relu(margin - (high[..., :, None] - low[..., None, :]))
        pairs = present[..., :, None] * absent[..., None, :]
        total = ops.sum(pairs * ops.square(shortfall), axis=(-1, -2))
        return total / ops.sum(present, axis=-1) if self.multi_label else total

    def get_config(self) -> dict[str, Any]:
        margin = self.margin
        return {
            **super().get_config(),
            "margin": margin.name if isinstance(margin, SpreadMargin) else margin,
            "multi_label": self.multi_label,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SpreadLoss":
        margin = config["margin"]
        if isinstance(margin, str) and margin not in restored:
            raise ValueError(
                "Expected the loss's `SpreadMargin` layer to be part of the model that "
                f"is being loaded. Received: no layer named {margin!r}"
            )
        if isinstance(margin, str):
            margin = restored[margin]
        return cls(**{**config, "margin": margin})
