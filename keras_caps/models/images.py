"""Image classifiers: CapsNet, Efficient-CapsNet, matrix capsules, and a small pair."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import layers

from keras_caps.layers import (
    ROUTINGS,
    CapsuleActivation,
    CapsuleDropout,
    CapsulesFromVectors,
    ClassCapsule,
    ConvCapsule2D,
    FlattenCapsules,
    PrimaryConvCapsule2D,
    Routing,
    SelectCapsule,
)
from keras_caps.models.channels_last import channels_last
from keras_caps.ops import checks
from keras_caps.settings import ALGORITHMS, IMAGES

# The names of layers that other code looks up.
CAPSULES, DECODER = "class_capsules", "decoder"


def image_network(
    image_shape: Sequence[int],
    classes: int,
    *,
    network: str = "small",
    routing: str | None = None,
    capsule_types: int | None = None,
    capsule_dim: int = 16,
    capsule_dropout: float = 0.0,
    as_published: bool = True,
    **routing_options: Any,
) -> keras.Model:
    """Builds a model from pixels of 0 to 255 to a score from 0 to 1 for each class.

    Args:
        image_shape: `[rows, columns, channels]`, whatever Keras's image data format.
        classes: The number of classes.
        network: `"capsnet"` is that of Sabour et al., `"efficient"` that of Mazzia et
            al., and `"matrix"` that of Hinton et al., in its smaller widths. `"small"`
            trains on a CPU, and `"plain"` is the same with dense layers of as many
            weights in place of its capsules.
        routing: A key of `keras_caps.layers.ROUTINGS`. By default `"em"` for the
            matrix network, `"self-attention"` for the efficient one, and `"dynamic"`
            for the others.
        capsule_types: The number of primary capsules at each position. The efficient
            network has one position.
        capsule_dim: The size of a class capsule.
        capsule_dropout: The share of primary capsules dropped in training. The plain
            network drops that share of the features in their place.
        as_published: For the capsule layers. These networks compare the routings as
            their papers have them, so it is true by default.
        **routing_options: For the routing layers.

    Example:

    >>> keras_caps.models.image_network((28, 28, 1), 10, routing="em").output_shape
    (None, 10)
    """
    checks.one_of("network", network, IMAGES.settings["network"].range)
    if network == "plain" and (routing or routing_options or not as_published):
        raise ValueError("The plain network has no routing to choose or set.")
    is_first = keras.config.image_data_format() == "channels_first"
    if is_first and image_shape[0] < min(image_shape[1:]):
        raise ValueError(
            "`image_shape` must be `[rows, columns, channels]`, also when Keras's "
            f"image data format is channels_first. Received: {image_shape=}"
        )
    routing = routing or IMAGES.settings["routing"].default_for(network)
    checks.one_of("routing", routing, ROUTINGS)
    for name, setting in IMAGES.settings.items():
        default = setting.default_for(network, routing)
        if default is not None and (name == "transform" or routing in setting.by):
            routing_options.setdefault(name, default)
    types = capsule_types or IMAGES.settings["capsule_types"].default_for(network)
    routing_options["as_published"] = as_published
    primary = functools.partial(PrimaryConvCapsule2D, types, as_published=as_published)

    def route(count: int, name: str | None = None) -> Routing:
        return ROUTINGS[routing](count, capsule_dim, name=name, **routing_options)

    images = keras.Input(tuple(image_shape), name="image")
    x = layers.Rescaling(1 / (256 if network == "efficient" else 255))(images)
    with channels_last():
        if network == "plain":
            x = _small_stem(x)
            scores = _plain_head(x, types, capsule_dim, capsule_dropout, classes)
        elif network == "matrix":
            scores = _matrix(x, primary(capsule_dim), route, capsule_dropout, classes)
        else:
            if network == "efficient":
                x = _efficient_primary(x, types)
            else:
                x = _convolutional_primary(x, primary, network, routing)
            x = CapsuleDropout(capsule_dropout)(x)
            scores = CapsuleActivation(dtype="float32")(route(classes, CAPSULES)(x))
    return keras.Model(images, scores, name=network)


def _convolutional_primary(
    x: Any, primary: Callable[..., keras.Layer], network: str, routing: str
) -> Any:
    if network == "capsnet":
        x, dim, size = layers.Conv2D(256, 9, activation="relu")(x), 8, 9
    else:
        x, dim, size = _small_stem(x), 16, 3
    entry = ALGORITHMS.get(routing)  # Users may add to `ROUTINGS` alone.
    kind = "squash" if entry and entry.squashed else "sigmoid"
    x = primary(dim, size, strides=2, activation=kind)(x)
    return FlattenCapsules()(x)


def _efficient_primary(x: Any, count: int) -> Any:
    for filters, size, strides in (32, 5, 1), (64, 3, 1), (64, 3, 1), (8 * count, 3, 2):
        x = layers.Conv2D(
            filters, size, strides, activation="relu", kernel_initializer="he_normal"
        )(x)
        x = layers.BatchNormalization()(x)
    x = layers.DepthwiseConv2D(x.shape[1:3])(x)
    return CapsulesFromVectors(squash="exponential")(layers.Reshape((count, 8))(x))


def _small_stem(x: Any) -> Any:
    for filters, size, strides in (32, 5, 2), (48, 3, 2), (64, 3, 1):
        x = layers.Conv2D(filters, size, strides, "same", use_bias=False)(x)
        x = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))
    return x


def _plain_head(x: Any, types: int, dim: int, dropout: float, classes: int) -> Any:
    x = layers.Flatten()(layers.Conv2D(types * 16, 3, 2, activation="relu")(x))
    x = layers.Dense(classes * dim, activation="relu")(layers.Dropout(dropout)(x))
    return layers.Dense(classes, activation="softmax", dtype="float32")(x)


def _matrix(
    x: Any,
    primary: keras.Layer,
    route: Callable[..., Routing],
    dropout: float,
    classes: int,
) -> Any:
    x = layers.Conv2D(64, 5, strides=2, padding="same", activation="relu")(x)
    x = CapsuleDropout(dropout)(primary(x))
    x = ConvCapsule2D(route(16), 3, strides=2)(x)
    x = ConvCapsule2D(route(16), 3)(x)
    x = ClassCapsule(route(classes), name=CAPSULES)(x)
    return CapsuleActivation(dtype="float32")(x)


def with_decoder(classifier: keras.Model) -> keras.Model:
    """Adds CapsNet's reconstruction decoder to a model from `image_network`.

    Returns:
        A model from `{"image", "label"}` to `{"scores", "reconstruction"}`, whose
        pixels run from 0 to 1. Its layer `"decoder"` is a model from `SelectCapsule`'s
        output to the reconstruction.
    """
    shape = classifier.input_shape[1:]
    label = keras.Input((), dtype="int32", name="label")
    selected = SelectCapsule()(classifier.get_layer(CAPSULES).output, labels=label)
    decoder = keras.Sequential(
        [
            keras.Input(selected.shape[1:]),
            layers.Dense(512, activation="relu"),
            layers.Dense(1024, activation="relu"),
            layers.Dense(math.prod(shape), activation="sigmoid"),
            layers.Reshape(shape, dtype="float32"),
        ],
        name=DECODER,
    )
    return keras.Model(
        {"image": classifier.input, "label": label},
        {"scores": classifier.output, "reconstruction": decoder(selected)},
    )
