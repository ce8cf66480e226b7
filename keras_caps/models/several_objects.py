"""A network that learns from images of one object, and recognises several at once."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import layers

from keras_caps.layers import (
    AgglomerativeRouting,
    ClassCapsule,
    DynamicRouting,
    EMRouting,
    PrimaryConvCapsule2D,
    Routing,
    SpectralCapsule,
)
from keras_caps.models.blank_preserving_norm import BlankPreservingNorm
from keras_caps.models.channels_last import channels_last
from keras_caps.models.finder import STRIDE
from keras_caps.models.object_finder import ObjectFinder
from keras_caps.models.position_pooling import (
    POOLINGS,
    PositionPooling,
    logits_per_position,
)
from keras_caps.models.sliding_window import MARGIN, SlidingWindow
from keras_caps.ops import checks
from keras_caps.settings import OBJECTS

_TRUNK = (32, 5, 2), (48, 3, 2), (64, 3, 1)  # Filters, kernel size and strides.
_TYPES, _DIM = 4, 16


def several_objects_network(
    object_shape: Sequence[int],
    classes: int,
    *,
    head: str = "spectral",
    sharpness: float | None = None,
    most_objects: int = 6,
) -> keras.Model:
    """Builds a model from images of any size to a score from 0 to 1 for each class.

    Pixels run from 0, which is the background, to 255. All heads have the same
    convolutions, and about as many weights.

    Args:
        object_shape: `[rows, columns, channels]` of an image of one object.
        classes: The number of classes.
        head: A routing: `"spectral"`, `"em"`, `"dynamic"`, `"agglomerative"`, or
            `"dynamic-1"`, which has one iteration. Or a pooling without capsules:
            `"max"`, `"average"`, `"attention"`, `"evidence"` or `"vote"`. Or
            `"window"`, a plain classifier that is slid over the image.
        sharpness: Spectral routing's `eta`; the inverse of EM's or agglomerative
            routing's temperature, or of dynamic routing's `kl_weight`; the starting
            scale of the votes of `"dynamic-1"`; or the factor of a plain head's logits.
        most_objects: The most classes that it finds in one image.

    Example:

    >>> model = keras_caps.models.several_objects_network((28, 28, 1), 10)
    >>> model.input_shape, model.output_shape
    ((None, None, None, 1), (None, 10))
    """
    checks.one_of("head", head, OBJECTS.settings["head"].range)
    if sharpness is None:
        sharpness = OBJECTS.settings["sharpness"].default_for(head)
    checks.positive_number("sharpness", sharpness)
    *size, channels = object_shape
    window = [math.ceil(side / STRIDE) for side in size]

    image = keras.Input((None, None, channels), name="image")
    x: Any = layers.Rescaling(1 / 255)(image)
    if head == "window":
        classifier = _window_classifier(window, channels, classes, sharpness)
        scores = SlidingWindow(classifier, window, most_objects=most_objects)(x)
        return keras.Model(image, scores, name="several_objects")
    with channels_last():
        for filters, width, strides in _TRUNK:
            x = layers.Conv2D(filters, width, strides, "same", use_bias=False)(x)
            x = BlankPreservingNorm(momentum=0.9)(x)
        if head in POOLINGS:
            x = _plain_features(x, logits_per_position(head, classes), classes)
            last = PositionPooling(head, classes, math.prod(window), sharpness)
        else:
            x = PrimaryConvCapsule2D(
                _TYPES,
                _DIM,
                3,
                padding="same",
                activation="squash",
                bias_constraint=keras.constraints.MaxNorm(0),  # blank stays blank
            )(x)
            routing = _routing(head, classes, sharpness)
            last = ClassCapsule(routing, coordinate_addition=False)
    scores = ObjectFinder(last, window, most_objects=most_objects)(x)
    return keras.Model(image, scores, name="several_objects")


@channels_last()
def _window_classifier(
    window: Sequence[int], channels: int, classes: int, sharpness: float
) -> keras.Model:
    """Its last convolution is as wide as gives it the weights of the capsules."""
    features = _TYPES * _DIM
    positions = math.prod(cells // 2 + 1 for cells in window)
    capsule_weights = features * (9 * features + classes * _DIM)
    last = round(capsule_weights / (9 * features + 4 + positions * (classes + 1)))
    sides = [STRIDE * cells + 2 * MARGIN for cells in window]
    x = pixels = keras.Input((*sides, channels))
    for filters, width, strides in *_TRUNK, (last, 3, 2):
        x = layers.Conv2D(filters, width, strides, "same", use_bias=False)(x)
        x = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))
    logits = layers.Dense(classes + 1)(layers.Flatten()(x))
    return keras.Model(pixels, layers.Rescaling(sharpness)(logits))


def _plain_features(x: Any, logits: int, classes: int) -> Any:
    """As wide as gives the head the weights of the capsules' transforms."""
    width = _TYPES * _DIM
    hidden = round(width * classes * _DIM / (width + logits))
    x = layers.Conv2D(width, 3, padding="same", activation="relu", use_bias=False)(x)
    return layers.Dense(hidden, "relu", use_bias=False)(x)


def _routing(head: str, classes: int, sharpness: float) -> Routing:
    # `ObjectFinder` compares windows with each other, so none may be scaled by itself.
    options: dict[str, Any] = {
        "as_published": True,
        "transform": "linear",
        "return_couplings": True,
    }
    if head == "spectral":
        return SpectralCapsule(classes, _DIM, eta=sharpness, **options)
    if head == "em":
        return EMRouting(classes, _DIM, inverse_temperature=sharpness, **options)
    if head == "agglomerative":
        options |= {"iterations": 3, "temperature": 1 / sharpness}
        return AgglomerativeRouting(classes, _DIM, **options)
    # Hundreds of votes add up, and at the usual scale would saturate every parent.
    scale = 0.03
    if head == "dynamic":
        options["kl_weight"] = 1 / sharpness
    else:
        options["iterations"], scale = 1, scale * sharpness
    start = keras.initializers.RandomNormal(stddev=scale)
    return DynamicRouting(classes, _DIM, kernel_initializer=start, **options)
