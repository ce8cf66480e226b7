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


def fit_scores(labels: Shape, scores: Shape) -> bool:
    """Whether labels of this shape are class numbers, or one number a class."""
    forms = scores, scores[:-1], (*scores[:-1], 1)
    return any(shapes_agree(labels, form) for form in forms)


def present_and_absent(
    owner: object, labels: Tensor, scores: Tensor
) -> tuple[Tensor, Tensor]:
    """How far each class is present and absent, each shaped like `scores`.

    Both are 0 for a negative label, which is unknown. A label that has no meaning
    raises an error or, where compiled code cannot, makes both NaN.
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
    numbers = ops.cast(ops.arange(classes), labels.dtype)
    is_class = ops.cast(labels == numbers, labels.dtype)
    targets = ops.where(numbered, is_class, labels)
    meaningful = ops.where(
        numbered, ops.any(is_class, axis=-1, keepdims=True), labels <= 1
    )
    valid = ops.where(labels < 0, labels > -math.inf, meaningful)
    _refuse_unless(valid, labels, _expectation(name, width, classes))

    known = ops.cast(labels >= 0, labels.dtype)
    # The NaN comes last: XLA turns a product with a comparison into a choice of 0.
    present, absent = (
        ops.cast(ops.where(valid, share * known, math.nan), scores.dtype)
        for share in (targets, 1 - targets)
    )
    return present, absent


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
