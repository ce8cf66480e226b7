"""Finds the intents of questions to a bank, with capsules and with plain pooling.

python examples/text_classification.py                # downloads BANKING77, 1 MB
python examples/text_classification.py --data FOLDER  # with train.csv and test.csv
python examples/text_classification.py --pretrained   # needs the `pretrained` extra

Every model trains on questions with one intent. It is also scored on two and three
questions joined by "and", where all the intents must be right.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd
from keras import layers, ops

import keras_caps

URL = "https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/57ec275/banking_data"
ENCODER = "hf://sentence-transformers/all-MiniLM-L6-v2"
POOLINGS = ["average", "max", "max-of-logits", "max-of-sigmoids", "attention"]
WORDS, LONGEST, BATCH_SIZE, EPOCHS = 3000, 32, 64, 5
# Each head's learning rate on words and on the encoder, from benchmarks/text.py.
TUNED = {
    "spectral": (0.01, 0.003),
    "self": (0.01, 0.003),
    "average": (0.03, 0.03),
    "max": (0.01, 0.03),
    "max-of-logits": (0.01, 0.03),
    "max-of-sigmoids": (0.01, 0.03),
    "attention": (0.01, 0.01),
}
# From texts and the number of questions in each to padded arrays.
Reader = Callable[[list[str], int], np.ndarray]


def load(folder: Path | None, name: str) -> pd.DataFrame:
    """A table with the columns `text` and `category`."""
    try:
        path = folder / name if folder else download(name)
        return pd.read_csv(path, usecols=["text", "category"]).dropna()
    except Exception as error:  # `get_file` raises no narrower class.
        raise SystemExit(
            f"Could not read {name}: {error}\nGive --data a folder with a copy of "
            f"{URL}/{name}."
        ) from None


def download(name: str) -> str:
    return keras.utils.get_file(origin=f"{URL}/{name}", cache_subdir="banking77")


def word_reader(training_texts: list[str]) -> Reader:
    """It gives each word's number, and 0 for padding."""
    vectorize = layers.TextVectorization(WORDS, ragged=True)
    vectorize.adapt(training_texts)
    return lambda texts, questions: keras.utils.pad_sequences(
        vectorize(texts).to_list(), LONGEST * questions, padding="post"
    )


def pretrained_reader() -> Reader:
    """It gives each token's vector from a frozen encoder, and zeros for padding."""
    import keras_hub  # It comes with `pip install '.[pretrained]'`.

    tokenize = keras_hub.models.BertTextClassifierPreprocessor.from_preset(ENCODER)
    encoder = keras_hub.models.BertBackbone.from_preset(ENCODER)

    def read(texts: list[str], questions: int) -> np.ndarray:
        tokenize.sequence_length = LONGEST * questions
        inputs = tokenize(texts)
        vectors = encoder.predict(inputs, verbose=0)["sequence_output"]
        return vectors * np.asarray(inputs["padding_mask"])[..., None]

    return read


def plain_head(pooling: str, tokens: Any, mask: Any, classes: int) -> Any:
    dense = layers.Dense(classes)
    padding = ops.where(mask, 0.0, -1e9)[..., None]
    if pooling == "average":
        return dense(layers.GlobalAveragePooling1D()(tokens, mask=mask))
    if pooling == "max":
        return dense(ops.max(tokens + padding, axis=1))
    if pooling == "max-of-logits":
        return ops.max(dense(tokens) + padding, axis=1)
    if pooling == "max-of-sigmoids":  # It differs in its loss, and so in its start.
        rare = keras.initializers.Constant(-np.log(classes))
        return ops.max(
            layers.Dense(classes, bias_initializer=rare)(tokens) + padding, 1
        )
    # With attention, each class weighs the tokens in its own way.
    weights = ops.softmax(layers.Dense(classes)(tokens) + padding, axis=1)
    return ops.sum(weights * dense(tokens), axis=1)


def build(head: str, example: np.ndarray, classes: int) -> keras.Model:
    """From arrays like `example` to logits. `head` is a routing or a pooling."""
    inputs = keras.Input((None, *example.shape[1:]), dtype=example.dtype.name)
    if example.ndim == 2:  # The pretrained encoder has made the tokens already.
        tokens, mask = inputs, ops.any(ops.not_equal(inputs, 0), axis=-1)
    else:
        mask = ops.not_equal(inputs, 0)
        tokens = layers.SpatialDropout1D(0.3)(layers.Embedding(WORDS, 64)(inputs))
        tokens = layers.Conv1D(128, 3, padding="same", activation="relu")(tokens)
    if head in POOLINGS:
        return keras.Model(inputs, plain_head(head, tokens, mask, classes), name=head)
    capsules = keras_caps.CapsuleHead(classes, routing=head, activation=None)
    return keras.Model(inputs, capsules(tokens, mask=mask), name=head)


def learning_rate(head: str, pretrained: bool) -> float:
    return TUNED.get(head, TUNED["spectral"])[pretrained]


def fit(
    model: keras.Model, inputs: np.ndarray, labels: np.ndarray, epochs: int, rate: float
) -> None:
    steps = epochs * -(-len(inputs) // BATCH_SIZE)
    schedule = keras.optimizers.schedules.CosineDecay(rate, steps)
    loss = keras.losses.CategoricalCrossentropy(from_logits=True)
    if model.name == "max-of-sigmoids":
        loss = keras.losses.BinaryCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(schedule), loss)
    model.fit(inputs, labels, BATCH_SIZE, epochs, verbose=0)


def one_hot(table: pd.DataFrame, intents: np.ndarray) -> np.ndarray:
    return (table[["category"]].to_numpy() == intents).astype("float32")


def joined(table: pd.DataFrame, intents: np.ndarray, read: Reader) -> list[tuple]:
    """Inputs and labels of texts with one, two and three different intents."""
    order, found = np.random.default_rng(0).permutation(len(table)), []
    for count in 1, 2, 3:
        groups = order[: len(order) // count * count].reshape(-1, count)
        labels = one_hot(table, intents)[groups].sum(axis=1)
        differ = labels.max(axis=1) <= 1
        texts = [" and ".join(table["text"].iloc[group]) for group in groups[differ]]
        found.append((read(texts, count), labels[differ]))
    return found


def percent_right(model: keras.Model, inputs: np.ndarray, labels: np.ndarray) -> float:
    """A text is right if each of its intents scores higher than every other intent."""
    logits = model.predict(inputs, 128, verbose=0)
    lowest = np.where(labels, logits, np.inf).min(axis=1)
    highest_other = np.where(labels, -np.inf, logits).max(axis=1)
    return 100 * np.mean(labels.any(axis=1) & (lowest > highest_other))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path, help="a folder with the two CSV files")
    parser.add_argument("--pretrained", action="store_true", help=f"use {ENCODER}")
    routings = keras_caps.layers.ROUTINGS
    parser.add_argument("--routing", choices=routings, default="spectral")
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()

    # Load the questions, and turn them into arrays.
    train, test = load(flags.data, "train.csv"), load(flags.data, "test.csv")
    intents, texts = np.unique(train["category"]), list(train["text"])
    read = pretrained_reader() if flags.pretrained else word_reader(texts)
    inputs, labels = read(texts, 1), one_hot(train, intents)
    tests = joined(test, intents, read)

    # Build, compile, fit and evaluate each head.
    for head in flags.routing, *POOLINGS:
        keras.utils.set_random_seed(flags.seed)
        model = build(head, inputs[0], len(intents))
        fit(model, inputs, labels, flags.epochs, learning_rate(head, flags.pretrained))
        one, two, three = (percent_right(model, *data) for data in tests)
        kind = "plain" if head in POOLINGS else "capsules"
        scores = f"{one:.1f}% with one intent, {two:.1f}% two, {three:.1f}% three"
        print(f"{kind} ({head}): {scores}", flush=True)


if __name__ == "__main__":
    main()
