"""Marks the pixels where shapes overlap, by a capsule U-Net and by a plain one.

The images are those of the generated `shapes` dataset.

python examples/segmentation.py
python examples/segmentation.py --routing inverted-attention
"""

import argparse
from typing import Any

import keras
from keras import layers

import keras_caps
from keras_caps.experiments import load_shapes

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--routing", choices=keras_caps.layers.ROUTINGS, default="dynamic")
parser.add_argument("--limit", type=int, default=4000, help="images of each split")
parser.add_argument("--epochs", type=int, default=3)
flags = parser.parse_args()


def capsule_u_net(features: Any) -> Any:
    def convolve(x: Any, types: int, size: int, strides: int = 1) -> Any:
        routing = keras_caps.layers.ROUTINGS[flags.routing](types, 8)
        return keras_caps.ConvCapsule2D(routing, size, strides=strides, padding="same")(
            x
        )

    fine = keras_caps.PrimaryConvCapsule2D(2, 8)(features)
    coarse = convolve(fine, 4, 3, strides=2)
    coarse = keras_caps.AddCapsules()([coarse, convolve(coarse, 4, 3)])
    both = keras_caps.ConcatenateCapsules()(
        [fine, keras_caps.UpsampleCapsules()(coarse)]
    )
    # The plain network normalises what its Dense layer reads, so this one does too.
    last = keras_caps.CapsuleNormalization()(convolve(both, 2, 1))
    poses = keras_caps.CapsulePose(weighted=True)(last)
    return layers.Reshape((28, 28, 16))(poses)


def plain_u_net(features: Any) -> Any:
    """It is as wide, with a channel for each entry of a pose."""

    def convolve(x: Any, filters: int, size: int, strides: int = 1) -> Any:
        x = layers.Conv2D(filters, size, strides, "same", use_bias=False)(x)
        return layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))

    fine = convolve(features, 16, 1)
    coarse = convolve(fine, 32, 3, strides=2)
    coarse = layers.Add()([coarse, convolve(coarse, 32, 3)])
    return convolve(layers.Concatenate()([fine, layers.UpSampling2D()(coarse)]), 16, 1)


# Load the images. A pixel that is drawn, and belongs to no one shape, is an overlap.
data = {
    split: (images.astype("float32"), images * (groups[..., None] == 0))
    for split, (images, groups) in load_shapes(limit=flags.limit).items()
}

# Build, compile, fit and evaluate each network in the same way.
for name, u_net in {"capsules": capsule_u_net, "plain": plain_u_net}.items():
    keras.utils.set_random_seed(0)
    image = keras.Input((28, 28, 1))
    features = layers.Conv2D(16, 7, padding="same", activation="relu")(image)
    rare = keras.initializers.Constant(-4)  # few pixels are overlaps
    model = keras.Model(image, layers.Dense(1, bias_initializer=rare)(u_net(features)))
    steps = flags.epochs * -(-len(data["train"][0]) // 16)
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.02, steps)),
        keras.losses.BinaryCrossentropy(from_logits=True),
        metrics=[keras.metrics.BinaryIoU([1], threshold=0)],
    )
    model.fit(*data["train"], batch_size=16, epochs=flags.epochs, verbose=0)
    _, iou = model.evaluate(*data["test"], verbose=0)
    print(f"{name}: test IoU {iou:.3f}, with {model.count_params():,} weights")
