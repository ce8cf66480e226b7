"""Trains a small convolutional network with capsules to classify images.

python examples/image_classification.py  # downloads Fashion-MNIST
python examples/image_classification.py --data /usr/share/datasets/fashion-mnist

`keras-caps image-classification` has the papers' networks, and resumes a stopped run.
"""

import argparse

import keras
from keras import layers

import keras_caps
from keras_caps.experiments import load_images

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--dataset", help="a TFDS dataset (default: fashion_mnist)")
parser.add_argument("--data", help="a folder of IDX files, in its place")
parser.add_argument("--routing", choices=keras_caps.layers.ROUTINGS, default="dynamic")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--limit", type=int, help="use so many images of each split")
flags = parser.parse_args()

# Load the splits, each a pair of images and class numbers.
splits = load_images(flags.dataset, flags.data, limit=flags.limit)
images, labels = splits["train"]
classes = int(labels.max()) + 1

# Build the model. Ordinary convolutions find features.
keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input(images.shape[1:]), layers.Rescaling(1 / 255)])
for filters, size, strides in (32, 5, 2), (48, 3, 2), (64, 3, 1):
    model.add(layers.Conv2D(filters, size, strides, "same", use_bias=False))
    model.add(layers.BatchNormalization(momentum=0.9))
    model.add(layers.ReLU())

# One more convolution makes 4 capsules of 16 numbers at each position.
model.add(keras_caps.PrimaryConvCapsule2D(4, 16, 3, strides=2))
model.add(keras_caps.FlattenCapsules())

# They vote for a capsule for each class, whose activation is the class's score.
routing = keras_caps.layers.ROUTINGS[flags.routing]  # such as keras_caps.DynamicRouting
model.add(routing(classes, 16))
model.add(keras_caps.CapsuleActivation())

# Compile and fit.
steps = flags.epochs * -(-len(images) // 64)
model.compile(
    keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.003, steps)),
    keras_caps.losses.MarginLoss(),
    metrics=["sparse_categorical_accuracy"],
)
model.fit(
    images, labels, 64, flags.epochs, validation_data=splits["validation"], verbose=2
)

# Evaluate.
_, accuracy = model.evaluate(*splits["test"], verbose=0)
print(f"Test accuracy: {accuracy:.1%}")
