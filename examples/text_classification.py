"""Classifies texts of any length with capsules, beside an average of their words.

The texts are six files of the `fortune` program (on Debian, `apt install fortunes`).

python examples/text_classification.py
python examples/text_classification.py --routing agglomerative
"""

import argparse
from pathlib import Path

import keras
import numpy as np
from keras import layers

import keras_caps

TOPICS = ["computers", "definitions", "politics", "science", "songs-poems", "work"]
WORDS, LONGEST = 10_000, 60

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--data", type=Path, default="/usr/share/games/fortunes")
parser.add_argument("--routing", choices=keras_caps.layers.ROUTINGS, default="dynamic")
parser.add_argument("--epochs", type=int, default=10)
flags = parser.parse_args()
if missing := [topic for topic in TOPICS if not (flags.data / topic).is_file()]:
    parser.error(f"{flags.data} has no file {missing[0]}. Install `fortunes`.")

# Load: a text that occurs twice is kept once, so that no test text is trained on.
topic_of = {
    text.strip(): label
    for label, topic in enumerate(TOPICS)
    for text in (flags.data / topic).read_text("utf-8").split("\n%\n")
    if text.strip()
}
texts, labels = np.array([*topic_of], object), np.array([*topic_of.values()])
order = np.random.default_rng(0).permutation(len(texts))
test, validation, train = np.split(order, [len(order) // 5, len(order) * 3 // 10])
vectorize = layers.TextVectorization(WORDS, output_sequence_length=LONGEST)
vectorize.adapt(texts[train])
tokens = keras.ops.convert_to_numpy(vectorize(texts))  # padded with 0


def classifier(*head: keras.Layer) -> keras.Model:
    words = layers.Embedding(WORDS, 32, mask_zero=True)
    return keras.Sequential([keras.Input((None,), dtype="int32"), words, *head])


# Build: each word is a child capsule, and each topic a parent. The words share one
# transform, so a text may have any length, and the mask keeps padding from voting.
keras.utils.set_random_seed(0)
routing = keras_caps.layers.ROUTINGS[flags.routing]
capsules = classifier(
    routing(len(TOPICS), 16, share_transform=True), keras_caps.CapsuleActivation()
)
capsules.compile(
    keras.optimizers.Adam(0.005),
    keras_caps.losses.MarginLoss(),
    metrics=["sparse_categorical_accuracy"],
)

plain = classifier(
    layers.GlobalAveragePooling1D(),
    layers.Dense(16 * len(TOPICS), activation="relu"),
    layers.Dense(len(TOPICS), activation="softmax"),
)
plain.compile(
    keras.optimizers.Adam(0.005),
    "sparse_categorical_crossentropy",
    metrics=["sparse_categorical_accuracy"],
)

# Fit and report: each keeps its best epoch on the validation texts.
for name, model in {"capsules": capsules, "plain": plain}.items():
    best = keras.callbacks.EarlyStopping(
        "val_sparse_categorical_accuracy", patience=3, restore_best_weights=True
    )
    model.fit(
        tokens[train],
        labels[train],
        epochs=flags.epochs,
        validation_data=(tokens[validation], labels[validation]),
        callbacks=[best],
        verbose=0,
    )
    _, accuracy = model.evaluate(tokens[test], labels[test], verbose=0)
    print(f"{name}: accuracy {accuracy:.1%} on {len(test):,} test texts")
