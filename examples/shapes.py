"""Groups the pixels of overlapping shapes, with no labels.

python examples/shapes.py

`keras-caps shapes` also draws the groups, takes other routings, and resumes a run.
"""

import argparse
from typing import Any

import keras
from keras import layers, ops

import keras_caps
from keras_caps.experiments import grouping_scores, load_shapes
from keras_caps.models import BandedConv2D, Occlusion, Stamp

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--limit", type=int, help="use so many images of each split")
flags = parser.parse_args()

# Load the images, which are generated once. Training never sees their true groups.
splits = load_shapes(limit=flags.limit)
images = splits["train"][0].astype("float32")
steps = flags.epochs * -(-len(images) // 32)

# Build the model. Detectors as large as a shape are gathered into cells of 4x4 pixels.
keras.utils.set_random_seed(0)
image = keras.Input((28, 28, 1))
x = layers.ZeroPadding2D((2, 4))(image)
x = BandedConv2D(32, (9, 13), activation="relu")(x)
x = layers.Permute((1, 3, 2, 4))(layers.Reshape((6, 4, 6, -1))(x))
x = layers.Reshape((6, 6, -1))(x)

# Each cell is a capsule. As the temperature falls, each joins just one of four wholes.
parts = keras_caps.PrimaryConvCapsule2D(1, 16, activation="squash")(x)
cooling = keras.optimizers.schedules.ExponentialDecay(0.3, steps, 0.1)
routing = keras_caps.AgglomerativeRouting(4, 16, temperature=cooling, as_published=True)
wholes = routing(keras_caps.FlattenCapsules()(parts))

# Each whole draws one shape from its pose, as strongly as it is active.
x = layers.Rescaling(4.0)(keras_caps.CapsulePose()(wholes))
for _ in range(2):
    x = layers.Dense(192, activation="relu")(x)
activation = keras_caps.CapsuleActivation()(wholes)
strength = activation / (ops.max(activation, axis=1, keepdims=True) + 1e-4)
logits = Stamp(28, 13, 6)(x) * (10 * ops.expand_dims(strength, -1)) - 3

# A pixel belongs to the most active of the wholes that draw it.
groups, drawings = Occlusion()(logits, activation)  # both [batch, wholes, pixels]
redrawn = layers.Reshape((28, 28, 1))(ops.sum(groups * drawings, axis=1))
model = keras.Model(image, redrawn)


def distance(true: Any, drawn: Any) -> Any:
    return ops.sqrt(ops.sum(ops.square(true - drawn), axis=(1, 2, 3)) + 1e-6)


# Compile, and fit the model to redraw each image.
rate = keras.optimizers.schedules.CosineDecay(
    0.0, steps, warmup_target=0.005, warmup_steps=steps // 20
)
model.compile(keras.optimizers.Adam(rate, beta_2=0.99), distance)
model.fit(images, images, 32, flags.epochs, verbose=2)

# Evaluate by the adjusted mutual information between the found and the true groups.
images, true_groups = splits["test"]
found = keras.Model(image, groups).predict(images, verbose=0).argmax(axis=1)
scores = grouping_scores(true_groups, found.reshape(true_groups.shape))
print(f"Test AMI: {scores.mean():.3f}")
