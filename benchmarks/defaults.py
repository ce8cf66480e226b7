"""Trains each routing with default arguments, beside a plain network.

The plain network has the same depth and width, and both get 300 steps of Adam at a
learning rate of 0.001, in batches of 32. The script prints test accuracies in percent.

python benchmarks/defaults.py digits
python benchmarks/defaults.py fashion --data /usr/share/datasets/fashion-mnist
python benchmarks/defaults.py text --data BANKING77_FOLDER  # needs `.[pretrained]`
python benchmarks/defaults.py digits --cells dense:8:8 --scale 100
"""

import argparse
import sys
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import pandas as pd
from keras import layers
from sklearn.datasets import load_digits

import keras_caps
from keras_caps.experiments import load_images
from keras_caps.layers import ROUTINGS

STEPS, BATCH_SIZE, TEST_SIZE = 300, 32, 2000
ENCODER = "hf://sentence-transformers/all-MiniLM-L6-v2"
# Each cell is the kind of network, the number of routings, and the size of a capsule.
IMAGE_CELLS = [
    "dense:1:4", "dense:2:16", "dense:3:8", "dense:4:4", "dense:4:16",
    "conv:1:8", "conv:2:4", "conv:3:16", "conv:4:8",
]  # fmt: skip


class Data(NamedTuple):
    train_inputs: np.ndarray
    train_labels: np.ndarray
    test_inputs: np.ndarray
    test_labels: np.ndarray

    @property
    def classes(self) -> int:
        return int(self.train_labels.max()) + 1


def split(inputs: np.ndarray, labels: np.ndarray, test_size: int) -> Data:
    order = np.random.default_rng(0).permutation(len(labels))
    test, train = order[:test_size], order[test_size:]
    return Data(inputs[train], labels[train], inputs[test], labels[test])


def digits() -> Data:
    found = load_digits()
    return split(found.images[..., None].astype("float32") / 16, found.target, 600)


def fashion(folder: Path) -> Data:
    size = STEPS * BATCH_SIZE + TEST_SIZE
    images, labels = load_images(data=folder, limit=size)["train"]
    return split(images.astype("float32") / 255, labels, TEST_SIZE)


def text(folder: Path, intents: int) -> Data:
    """A frozen encoder's tokens for the first intents of BANKING77. Padding is 0."""
    import keras_hub

    table = pd.read_csv(folder / "train.csv")
    labels = pd.factorize(table["category"])[0]
    texts, labels = table["text"][labels < intents], labels[labels < intents]
    tokenise = keras_hub.models.BertTextClassifierPreprocessor.from_preset(
        ENCODER, sequence_length=24
    )
    inputs = tokenise(list(texts))
    encoder = keras_hub.models.BertBackbone.from_preset(ENCODER)
    tokens = encoder.predict(inputs, verbose=0)["sequence_output"]
    tokens *= np.asarray(inputs["padding_mask"])[..., None]
    return split(tokens, labels, len(labels) // 4)


def capsule_layers(
    name: str, kind: str, depth: int, dim: int, classes: int, width: int
) -> list[Any]:
    routing = ROUTINGS[name]
    if kind == "head":
        return [keras_caps.CapsuleHead(classes, routing=name, capsule_dim=dim)]
    if kind == "tokens":
        stack = [routing(classes, dim, share_transform=True)]
    elif kind == "dense":
        stack = [keras_caps.PrimaryCapsule(width, dim)]
        stack += [routing(16, dim) for _ in range(depth - 1)]
        stack += [routing(classes, dim)]
    else:
        stack = [keras_caps.PrimaryConvCapsule2D(4, dim)]
        stack += [
            keras_caps.ConvCapsule2D(routing(4, dim), 3, padding="same")
            for _ in range(depth - 1)
        ]
        stack += [keras_caps.ClassCapsule(routing(classes, dim))]
    return [*stack, keras_caps.CapsuleActivation()]


def plain_layers(
    kind: str, depth: int, dim: int, classes: int, width: int
) -> list[Any]:
    if kind in ("head", "tokens"):
        stack = [layers.GlobalAveragePooling1D()]
    elif kind == "dense":
        widths = [width] + [16] * (depth - 1)
        stack = [layers.Dense(count * dim, "relu") for count in widths]
    else:
        stack = [
            layers.Conv2D(4 * dim, size, padding="same", activation="relu")
            for size in [1] + [3] * (depth - 1)
        ]
        stack += [layers.GlobalAveragePooling2D()]
    return [*stack, layers.Dense(classes, "softmax")]


def first_layer(kind: str, data: Data) -> keras.Layer:
    """What both networks start with."""
    if kind == "dense":
        return layers.Flatten()
    if kind == "conv":
        size, strides = (3, 1) if data.train_inputs.shape[1] == 8 else (7, 4)
        return layers.Conv2D(16, size, strides, activation="relu")
    return layers.Masking()


def accuracy(name: str, cell: str, data: Data, seed: int, width: int = 16) -> float:
    keras.backend.clear_session()
    keras.utils.set_random_seed(seed)
    kind, depth, dim = cell.split(":")
    sizes = kind, int(depth), int(dim), data.classes, width
    stack = plain_layers(*sizes) if name == "plain" else capsule_layers(name, *sizes)
    inputs = keras.Input(data.train_inputs.shape[1:])
    model = keras.Sequential([inputs, first_layer(kind, data), *stack])
    has_softmax = name == "plain" or kind == "head"
    loss = keras.losses.SparseCategoricalCrossentropy()
    model.compile("adam", loss if has_softmax else keras_caps.losses.MarginLoss())

    random, count = np.random.default_rng(seed), len(data.train_labels)
    epochs = [random.permutation(count) for _ in range(STEPS * BATCH_SIZE // count + 1)]
    order = np.concatenate(epochs)[: STEPS * BATCH_SIZE]
    batches = data.train_inputs[order], data.train_labels[order]
    model.fit(*batches, BATCH_SIZE, shuffle=False, verbose=0)
    scores = keras.ops.convert_to_numpy(model(data.test_inputs))
    return 100 * float(np.mean(scores.argmax(axis=1) == data.test_labels))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("dataset", choices=["digits", "fashion", "text"])
    parser.add_argument("--data", type=Path, help="the folder of fashion or text")
    parser.add_argument("--cells", nargs="+", help="such as conv:3:16")
    models = ["plain", *ROUTINGS]
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--seeds", nargs="+", type=int, default=[100])
    parser.add_argument("--intents", type=int, default=20, help="of text")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the inputs")
    parser.add_argument("--children", type=int, default=16, help="primary capsules")
    flags = parser.parse_args()
    if flags.dataset != "digits" and not flags.data:
        parser.error(f"{flags.dataset} needs --data")

    if flags.dataset == "text":
        data, cells = text(flags.data, flags.intents), ["tokens:1:16", "head:1:8"]
    else:
        data = digits() if flags.dataset == "digits" else fashion(flags.data)
        cells = IMAGE_CELLS
    cells = flags.cells or cells
    data = data._replace(
        train_inputs=data.train_inputs * flags.scale,
        test_inputs=data.test_inputs * flags.scale,
    )
    print("| |", " | ".join(cells), "|\n|" + "---|" * (1 + len(cells)))
    for name in flags.models:
        means = [
            np.mean(
                [accuracy(name, cell, data, s, flags.children) for s in flags.seeds]
            )
            for cell in cells
        ]
        print(f"| {name} |", " | ".join(f"{mean:.0f}" for mean in means), "|")
        sys.stdout.flush()


if __name__ == "__main__":
    main()
