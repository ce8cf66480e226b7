"""The network of Wang and Liu (2018) that groups an image's pixels without labels."""

from typing import Any

import keras
from keras import layers, ops

from keras_caps.backend import Tensor
from keras_caps.layers import (
    CapsuleActivation,
    CapsulePose,
    FlattenCapsules,
    PrimaryConvCapsule2D,
    Routing,
)
from keras_caps.layers.base import saveable
from keras_caps.models.banded_conv import BandedConv2D
from keras_caps.models.channels_last import channels_last
from keras_caps.models.occlusion import Occlusion
from keras_caps.models.stamp import Stamp
from keras_caps.ops import checks
from keras_caps.settings import SHAPES

SIDE = 28


@saveable
def reconstruction_distance(images: Tensor, reconstructions: Tensor) -> Tensor:
    """The paper's loss: the Euclidean distance between the two images."""
    squared = ops.sum(ops.square(images - reconstructions), axis=(1, 2, 3))
    return ops.sqrt(squared + 1e-6)


@channels_last()
def grouping_network(
    routing: Routing, *, network: str = "small", primary_dim: int | None = None
) -> keras.Model:
    """Explains a 28x28 image as a mixture of one drawing for each output capsule.

    One decoder, shared by the capsules, turns each pose into a drawing. A pixel belongs
    to the most active of the capsules that draw it.

    Args:
        routing: The routing layer. The paper's has 4 capsules of 16 dimensions.
        network: `"small"` trains on a CPU. `"capsnet"` is the paper's, at full size.
        primary_dim: The size of the primary capsules: by default 16, or the paper's 8.

    Returns:
        A model from images `[batch, 28, 28, 1]` to a dict: `groups` and `drawings`,
        `[batch, 28, 28, capsules]`, and their mixture `reconstruction`, like the image.

    Example:

    >>> model = keras_caps.models.grouping_network(keras_caps.DynamicRouting(4, 16))
    >>> tuple(model(np.zeros((2, 28, 28, 1)))["groups"].shape)
    (2, 28, 28, 4)
    """
    checks.one_of("network", network, SHAPES.settings["network"].range)
    primary_dim = primary_dim or SHAPES.settings["primary_dim"].default_for(network)
    images = keras.Input((SIDE, SIDE, 1), name="image")
    draw = _small if network == "small" else _capsnet
    logits, activation = draw(images, routing, primary_dim)
    groups, drawings = Occlusion(dtype="float32")(logits, activation)

    def as_image(x: Any, name: str) -> Any:
        x = layers.Permute((2, 1), dtype="float32")(x)
        return layers.Reshape((SIDE, SIDE, -1), dtype="float32", name=name)(x)

    outputs = {
        "groups": groups,
        "drawings": drawings,
        "reconstruction": ops.sum(groups * drawings, axis=1, keepdims=True),
    }
    return keras.Model(
        images,
        {name: as_image(x, name) for name, x in outputs.items()},
        name="grouping",
    )


def _small(images: Any, routing: Routing, primary_dim: int) -> Any:
    # Detectors as large as a shape, at every place where one can be centred.
    x = layers.ZeroPadding2D((2, 4))(images)
    x = BandedConv2D(32, (9, 13), activation="relu")(x)
    # One capsule for each 4x4 cell. Reshaping is cheaper than a strided convolution.
    x = layers.Permute((1, 3, 2, 4))(layers.Reshape((6, 4, 6, -1))(x))
    x = layers.Reshape((6, 6, -1))(x)
    primary = PrimaryConvCapsule2D(1, primary_dim, activation="squash")
    capsules = routing(FlattenCapsules()(primary(x)))

    x = layers.Rescaling(4.0)(CapsulePose()(capsules))
    for _ in range(2):
        x = layers.Dense(192, activation="relu")(x)
    # A pose has unit length even where no child chose the capsule. Fading such a
    # capsule out keeps it from drawing a second copy of a shape.
    activation = CapsuleActivation()(capsules)
    strength = activation / (ops.max(activation, axis=1, keepdims=True) + 1e-4)
    logits = Stamp(SIDE, 13, 6)(x) * (10 * ops.expand_dims(strength, -1)) - 3
    return logits, activation


def _capsnet(images: Any, routing: Routing, primary_dim: int) -> Any:
    x = layers.Conv2D(256, 9, activation="relu")(images)
    primary = PrimaryConvCapsule2D(32, primary_dim, 9, strides=2, activation="squash")
    capsules = routing(FlattenCapsules()(primary(x)))
    x = layers.Rescaling(4.0)(CapsulePose()(capsules))
    for units in (512, 1024):
        x = layers.Dense(units, activation="relu")(x)
    return layers.Dense(SIDE * SIDE)(x) - 2, CapsuleActivation()(capsules)
