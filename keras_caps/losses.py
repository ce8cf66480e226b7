"""Losses on the activations of class capsules."""

from typing import Any

import keras
from keras import ops

from keras_caps.backend import Tensor
from keras_caps.layers.base import saveable
from keras_caps.layers.capsules import shapes_of
from keras_caps.layers.labels import fit_scores, present_and_absent
from keras_caps.layers.non_finite import zero_or_nan
from keras_caps.layers.spread_margin import SpreadMargin, restored
from keras_caps.ops import checks

__all__ = ["MarginLoss", "SpreadLoss"]


class _LabelLoss(keras.losses.Loss):
    """A loss that reads labels in each of their forms."""

    def __init__(self, negative_labels: str | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.negative_labels = checks.one_of(
            "negative_labels", negative_labels, (None, "unknown", "absent")
        )

    def _present_and_absent(self, labels: Any, scores: Tensor) -> tuple[Tensor, Tensor]:
        # Keras leaves a Python list as a list of scalar tensors.
        labels = ops.convert_to_tensor(labels)
        if not fit_scores(tuple(labels.shape), tuple(scores.shape)):
            raise ValueError(
                "Expected class numbers of shape [batch], or labels of shape [batch, "
                f"classes]. Received: y_true.shape={tuple(labels.shape)}, "
                f"y_pred.shape={tuple(scores.shape)}"
            )
        present, absent = present_and_absent(self, labels, scores, self.negative_labels)
        return present + zero_or_nan(scores), absent

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "negative_labels": self.negative_labels}


def _scores(y_pred: Any) -> Tensor:
    if len({len(x.shape) for x in keras.tree.flatten(y_pred)}) > 1:
        raise ValueError(
            "Expected scores of shape [batch, classes]. End the model with "
            f"`CapsuleActivation`. Received: y_pred of shapes {shapes_of(y_pred)}"
        )
    return ops.convert_to_tensor(y_pred)


@saveable
class MarginLoss(_LabelLoss):
    """CapsNet's loss, summed over the classes.

    `y * max(0, upper - a)^2 + absent_weight * (1 - y) * max(0, a - lower)^2`

    Labels are class numbers, or one number from 0 to 1 for each class: one-hot,
    multi-hot or smoothed. With a single class, 1 is present and 0 is absent. A negative
    label is unknown, and is left out. Any other label raises an error or, in code that
    XLA, JAX or `torch.compile` has compiled, makes the loss NaN.

    Args:
        upper: The activation that a present class should reach.
        lower: The activation that an absent class should stay under.
        absent_weight: The weight of the absent classes.
        negative_labels: Whether a class's negative label means `"unknown"` or
            `"absent"`. By default it is unknown, but a batch whose labels are all 1 or
            negative could mean either, and is refused.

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
        negative_labels: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(negative_labels, **kwargs)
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
        y_pred = _scores(y_pred)
        present, absent = self._present_and_absent(y_true, y_pred)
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
class SpreadLoss(_LabelLoss):
    """The loss of matrix capsules: `sum max(0, margin - (a_present - a_absent))^2`.

    It reads labels as `MarginLoss` does. A single class needs `multi_label`.

    Args:
        margin: A number, or the model's `SpreadMargin` layer to anneal it.
        multi_label: Average the sum over an example's present classes. The threshold
            `0.5 - margin / 2` stands in for one more absent class, and
            `0.5 + margin / 2` for one more present class, so that an example with all
            labels or none counts too, and scores compare between examples.
        negative_labels: As for `MarginLoss`.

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
        negative_labels: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(negative_labels, **kwargs)
        if not isinstance(margin, SpreadMargin) and not (
            checks.is_number(margin) and margin > 0
        ):
            raise ValueError(
                "Expected `margin` to be a positive number or, to follow a schedule, "
                f"the model's `SpreadMargin` layer. Received: margin={margin!r}"
            )
        self.margin = margin if isinstance(margin, SpreadMargin) else float(margin)
        self.multi_label = checks.one_of("multi_label", multi_label, (True, False))

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        y_pred = _scores(y_pred)
        if y_pred.shape[-1] == 1 and not self.multi_label:
            raise ValueError(
                "Expected two or more classes for the spread loss to compare. For one "
                "class, pass `multi_label=True` or use `MarginLoss`. "
                f"Received: y_pred.shape={tuple(y_pred.shape)}"
            )
        margin = self.margin
        if isinstance(margin, SpreadMargin):
            margin = ops.cast(margin.current_margin(), y_pred.dtype)
        present, absent = self._present_and_absent(y_true, y_pred)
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
