"""Reads labels, in each of their forms, for the losses and for `SelectCapsule`."""

import math

import keras
from keras import ops

from keras_caps import backend
from keras_caps.backend import Tensor
from keras_caps.layers.capsules import Shape
from keras_caps.ops.checks import shapes_agree
from keras_caps.ops.vectors import routing_dtype

# Half precision holds every whole number only up to these.
_LARGEST_EXACT = {"bfloat16": 256, "float16": 2048}
_SMALLEST_TELLING_BATCH = 16  # labels


def fit_scores(labels: Shape, scores: Shape) -> bool:
    """Whether labels of this shape are class numbers, or one number a class."""
    forms = scores, scores[:-1], (*scores[:-1], 1)
    return any(shapes_agree(labels, form) for form in forms)


def present_and_absent(
    owner: object, labels: Tensor, scores: Tensor, negative: str | None = "unknown"
) -> tuple[Tensor, Tensor]:
    """How far each class is present and absent, each shaped like `scores`.

    Both are 0 for an unknown label. `negative` is the losses' `negative_labels`. A
    label with no meaning raises an error or, in compiled code, makes both NaN.
    """
    if len(labels.shape) < len(scores.shape):
        labels = ops.expand_dims(labels, -1)
    name, given = type(owner).__name__, labels.dtype
    width, classes = ops.shape(labels)[-1], ops.shape(scores)[-1]
    if isinstance(width, int) and isinstance(classes, int) and width != classes:
        _check_exact(name, keras.backend.standardize_dtype(given), classes)
    labels = ops.cast(labels, routing_dtype(scores.dtype))

    # With one class, a label says whether it is present: class numbers would all be 0.
    numbered = ops.not_equal(width, classes)
    is_negative = ops.logical_and(labels < 0, labels > -math.inf)
    has_sign = ops.logical_and(is_negative, ops.logical_not(numbered))
    if negative == "absent":
        labels = ops.where(has_sign, ops.zeros_like(labels), labels)
    numbers = ops.cast(ops.arange(classes), labels.dtype)
    is_class = ops.cast(labels == numbers, labels.dtype)
    targets = ops.where(numbered, is_class, labels)
    meaningful = ops.where(
        numbered, ops.any(is_class, axis=-1, keepdims=True), labels <= 1
    )
    valid = ops.where(labels < 0, is_negative, meaningful)
    _refuse_unless(valid, labels, _expectation(name, width, classes))
    if negative is None:
        valid = ops.logical_and(valid, _is_unambiguous(name, labels, has_sign))

    known = ops.cast(labels >= 0, labels.dtype)
    # The NaN comes last: XLA turns a product with a comparison into a choice of 0.
    present, absent = (
        ops.cast(ops.where(valid, share * known, math.nan), scores.dtype)
        for share in (targets, 1 - targets)
    )
    return present, absent


def _is_unambiguous(name: str, labels: Tensor, is_negative: Tensor) -> Tensor:
    """Refuses a batch of only 1 and negative labels, in which -1 may well mean no."""
    is_one = ops.equal(labels, 1)
    is_ambiguous = ops.logical_and(
        ops.all(ops.logical_or(is_one, is_negative)),
        ops.logical_and(ops.any(is_one), ops.any(is_negative)),
    )
    _refuse_unless(
        ops.logical_not(ops.logical_and(is_ambiguous, is_negative)),
        labels,
        f"{name} expects a batch with negative labels to hold a 0 too, since labels of "
        '1 and -1 usually mean yes and no. Pass `negative_labels="absent"` if they do, '
        'or `negative_labels="unknown"`. Received:',
    )
    # Compiled code can only give NaN, which a last small batch must not do by chance.
    is_large = ops.sum(ops.ones_like(labels)) >= _SMALLEST_TELLING_BATCH
    return ops.logical_not(ops.logical_and(is_ambiguous, is_large))


def _check_exact(name: str, dtype: str, classes: int) -> None:
    if classes - 1 > _LARGEST_EXACT.get(dtype, math.inf):
        raise ValueError(
            f"{name} expects class numbers in a dtype that holds them exactly. Use "
            f"float32, or one-hot labels. Received: {dtype} for {classes} classes"
        )


def _expectation(name: str, width: object, classes: object) -> str:
    if not (isinstance(width, int) and isinstance(classes, int)):
        wanted = "whole class numbers below the number of classes, or from 0 to 1"
    elif classes == 1:
        wanted = "from 0 (absent) to 1 (present), since there is one class"
    elif width == classes:
        wanted = "from 0 (absent) to 1 (present), since each class has its own"
    else:
        wanted = f"whole class numbers from 0 to {classes - 1}"
    return f"{name} expects labels that are {wanted}, or negative if unknown. Received:"


def _refuse_unless(valid: Tensor, labels: Tensor, message: str) -> None:
    """Does nothing under XLA, JAX's transformations or `torch.compile`."""
    if backend.in_graph():
        backend.assert_all(valid, message, labels)
    elif backend.has_values(valid) and not ops.all(valid):
        wrong = ops.convert_to_numpy(labels)[~ops.convert_to_numpy(valid)]
        raise ValueError(f"{message} a label of {wrong[0]:g}")
