"""Recommends from several interests a user, beside one vector a user.

The users are simulated: each picks items from one to four topics of their own.

python examples/recommendation.py
"""

import argparse

import keras
import numpy as np
from keras import layers

import keras_caps

TOPICS, PER_TOPIC, LONGEST, DIM, TOP = 50, 20, 20, 32, 20
ITEMS = 1 + TOPICS * PER_TOPIC  # item 0 is padding

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--users", type=int, default=20_000)
parser.add_argument("--epochs", type=int, default=5)
flags = parser.parse_args()


def simulate(users: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Histories of 5 to 20 items, padded at the end, and each user's next item."""
    random = np.random.default_rng(seed)
    own = random.integers(TOPICS, size=(users, 4))
    which = random.integers(
        random.integers(1, 5, (users, 1)), size=(users, LONGEST + 1)
    )
    popularity = 1 / np.arange(1, PER_TOPIC + 1)
    within = random.choice(PER_TOPIC, which.shape, p=popularity / popularity.sum())
    items = 1 + np.take_along_axis(own, which, axis=1) * PER_TOPIC + within
    lengths = random.integers(5, LONGEST + 1, (users, 1))
    return items[:, :-1] * (np.arange(LONGEST) < lengths), items[:, -1]


def recommender(with_capsules: bool) -> tuple[keras.Model, keras.Model]:
    """A model to train, and one from a history to a score for every item."""
    keras.utils.set_random_seed(0)
    history, target = (
        keras.Input((None,), dtype="int32"),
        keras.Input((), dtype="int32"),
    )
    # In reverse, it gives a vector's product with every item's embedding.
    embed = layers.ReversibleEmbedding(ITEMS, DIM, mask_zero=True)
    if with_capsules:
        # MIND: up to four interests, fewer for a short history.
        interests = keras_caps.InterestRouting(
            4, DIM, share_transform=True, tie_parents=True, adaptive=True
        )(embed(history))
        # Training sees the target, and teaches only the interest that is nearest it.
        user = keras_caps.LabelAwareAttention()(interests, embed(target))
        vectors = keras_caps.CapsulePose(weighted=True)(interests)
    else:
        user = layers.Dense(DIM)(layers.GlobalAveragePooling1D()(embed(history)))
        vectors = layers.Reshape((1, DIM))(user)
    # Serving does not see it: an item's score is its best with any of the vectors.
    served = keras.ops.max(embed(vectors, reverse=True), axis=1)
    logits = embed(user, reverse=True)
    return keras.Model([history, target], logits), keras.Model(history, served)


histories, targets = simulate(flags.users, seed=0)
new_histories, new_targets = simulate(max(flags.users // 4, 1), seed=1)
for name in "capsules", "plain":
    trainer, server = recommender(name == "capsules")
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    trainer.compile(keras.optimizers.Adam(0.01), loss)
    trainer.fit([histories, targets], targets, 128, flags.epochs, verbose=0)
    top = np.argsort(-server.predict(new_histories, 512, verbose=0))[:, :TOP]
    recall = np.mean((top == new_targets[:, None]).any(axis=1))
    print(f"{name}: recall@{TOP} {recall:.1%} on {len(top):,} new simulated users")
