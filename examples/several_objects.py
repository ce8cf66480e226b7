"""Trains on images of one object, and recognises two at once.

python examples/several_objects.py  # downloads Fashion-MNIST
python examples/several_objects.py --data /usr/share/datasets/fashion-mnist

`keras-caps several-objects` also augments the images, scores many kinds of scene, and
fits a threshold that counts the objects.
"""

import argparse
import math

import keras
import numpy as np
from keras import layers

import keras_caps
from keras_caps.experiments import load_images
from keras_caps.models import BlankPreservingNorm, ObjectFinder

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--dataset", help="a TFDS dataset (default: fashion_mnist)")
parser.add_argument("--data", help="a folder of IDX files, in its place")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--limit", type=int, help="use so many images of each split")
flags = parser.parse_args()

# Load the splits, each a pair of images and class numbers. The background must be 0.
splits = load_images(flags.dataset, flags.data, limit=flags.limit)
images, labels = splits["train"]
_, rows, columns, channels = images.shape
classes = int(labels.max()) + 1

# Build a model for images of any size. Blank regions give it no features.
keras.utils.set_random_seed(0)
image = keras.Input((None, None, channels), name="image")
x = layers.Rescaling(1 / 255)(image)
for filters, size, strides in (32, 5, 2), (48, 3, 2), (64, 3, 1):
    x = layers.Conv2D(filters, size, strides, "same", use_bias=False)(x)
    x = BlankPreservingNorm(momentum=0.9)(x)

# There are four capsules at every fourth pixel. With no bias, blank ones are inactive.
no_bias = keras.constraints.MaxNorm(0)
parts = keras_caps.PrimaryConvCapsule2D(
    4, 16, 3, padding="same", activation="squash", bias_constraint=no_bias
)(x)

# A class is active if some of its votes line up, wherever they come from.
routing = keras_caps.SpectralCapsule(
    classes,
    16,
    eta=6.0,
    transform="linear",
    return_couplings=True,
    as_published=True,  # Unscaled, a nearly blank window stays faint.
)
head = keras_caps.ClassCapsule(routing, coordinate_addition=False)

# Outside training, this layer finds each object by the couplings, and routes it alone.
scores = ObjectFinder(head, [math.ceil(rows / 4), math.ceil(columns / 4)])(parts)
model = keras.Model(image, scores, name="several_objects")

# Compile, and fit on single objects.
steps = flags.epochs * -(-len(images) // 64)
model.compile(
    keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.006, steps)),
    "binary_crossentropy",
)
model.fit(images, keras.utils.to_categorical(labels), 64, flags.epochs, verbose=2)

# Evaluate on test images of different classes, one above the other.
images, labels = splits["test"]
pairs = np.arange(len(images) // 2 * 2).reshape(-1, 2)
pairs = pairs[labels[pairs[:, 0]] != labels[pairs[:, 1]]]
scenes = images[pairs].reshape(-1, 2 * rows, columns, channels)
found = np.argsort(model.predict(scenes, verbose=0))[:, -2:]
both = np.all(np.sort(found) == np.sort(labels[pairs]), axis=1)
print(f"Both objects right: {both.mean():.1%} of {len(scenes):,} scenes")
