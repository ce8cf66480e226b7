"""Recommends films from several interests a user, beside five plain models.

python examples/recommendation.py                # downloads MovieLens, 1 MB
python examples/recommendation.py --data FOLDER  # with MovieLens's ratings.csv

From a user's last 20 films, each model ranks all the others. The score is how often
the next film is among the first 20, for users who were not trained on.
"""

import argparse
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd
from keras import layers, ops

import keras_caps

URL = "https://files.grouplens.org/datasets/movielens/ml-latest-small.zip"
HISTORY, TOP, DIM, INTERESTS, BATCH_SIZE, EPOCHS = 20, 20, 64, 4, 256, 4
# Each model's learning rate and length of interests, from benchmarks/recommendation.py.
TUNED: dict[str, tuple[float, float | None]] = {
    "MIND": (0.01, 4),
    "average": (0.02, None),
    "average by recency": (0.01, 4),
    "GRU": (0.02, None),
    "attention": (0.01, 4),
}
Examples = tuple[np.ndarray, np.ndarray]  # histories, and the film that came next


def load(folder: Path | None) -> pd.DataFrame:
    """Ratings in order of time, of films that have five or more, numbered from 1."""
    try:
        path = (folder or download()) / "ratings.csv"
        ratings = pd.read_csv(path, usecols=["userId", "movieId", "timestamp"]).dropna()
    except Exception as error:  # `get_file` raises no narrower class.
        raise SystemExit(
            f"Could not read ratings.csv: {error}\nGive --data a folder with that file "
            f"of {URL}."
        ) from None
    ratings = ratings[ratings.groupby("movieId")["userId"].transform("size") >= 5]
    ratings = ratings.assign(film=1 + pd.factorize(ratings["movieId"])[0])
    # The file lists the ratings of one second by id, an order that a model could learn.
    return ratings.sample(frac=1, random_state=0).sort_values(
        "timestamp", kind="stable"
    )


def download() -> Path:
    return Path(keras.utils.get_file(origin=URL, extract=True), "ml-latest-small")


def examples(ratings: pd.DataFrame) -> Examples:
    """Each rating but a user's first, with the films before it. Padding is 0."""
    by_user = ratings.groupby("userId")["film"]
    earlier = [by_user.shift(n, fill_value=0) for n in range(HISTORY, 0, -1)]
    histories = np.stack(earlier, axis=1).astype("int32")
    has_history = histories[:, -1] > 0
    return histories[has_history], ratings["film"].to_numpy()[has_history]


class Recency(keras.Layer):
    """Learns a weight for each place in a history. The latest film starts highest."""

    def build(self, input_shape: Any) -> None:
        start = keras.initializers.Constant(np.linspace(-1, 0, HISTORY))
        self.logits = self.add_weight((HISTORY,), start)

    def call(self, history: Any) -> Any:
        return ops.where(history > 0, ops.exp(3 * self.logits), 0.0)


def interests(model: str, films: Any, history: Any) -> Any:
    """A user's vectors, `[batch, interests, DIM]`, from their films' embeddings."""
    is_film = ops.not_equal(history, 0)
    if model == "average":
        return layers.GlobalAveragePooling1D(keepdims=True)(films, mask=is_film)
    if model == "GRU":
        return layers.GRU(DIM)(films, mask=is_film)[:, None]
    weights = Recency()(history)
    if model == "MIND":
        # Each film is a child capsule, whose activation says how recent it is. Its
        # embedding is its vote: with so few ratings, a learned transform does harm.
        routing = keras_caps.InterestRouting(INTERESTS, DIM, tie_parents=True)
        votes = ops.expand_dims(films, 1)  # One vote serves all the interests.
        return keras_caps.CapsulePose(weighted=True)(routing((votes, weights)))
    logits = ops.log(weights + 1e-12)[..., None]
    if model == "attention":
        logits += layers.Dense(INTERESTS)(layers.Dense(DIM, "tanh")(films))
    return ops.einsum("bni,bnd->bid", ops.softmax(logits, axis=1), films)


def build(model: str, film_count: int, length: float | None) -> keras.Model:
    """From a history to a logit for each film. `length` is that of every interest."""
    history = keras.Input((HISTORY,), dtype="int32")
    films = layers.Dropout(0.3)(layers.Embedding(film_count, DIM)(history))
    vectors = interests(model, films, history)
    if length:
        vectors = length * layers.UnitNormalization()(vectors)
    # A film scores highly if it suits any of the interests.
    logits = ops.logsumexp(layers.Dense(film_count)(vectors), axis=1)
    return keras.Model(history, logits)


def fit(network: keras.Model, data: Examples, epochs: int, rate: float) -> None:
    steps = epochs * -(-len(data[0]) // BATCH_SIZE)
    network.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(rate, steps)),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    network.fit(*data, BATCH_SIZE, epochs, verbose=0)


def hits(scores: np.ndarray, data: Examples) -> np.ndarray:
    """Whether each next film is near the top. A tie or NaN counts against it."""
    histories, next_films = data
    is_ahead = ~(scores < scores[np.arange(len(scores)), next_films][:, None])
    # Nobody rates a film twice, so the history's films are not recommended.
    np.put_along_axis(is_ahead, histories, False, axis=1)
    return is_ahead.sum(axis=1) <= TOP


def popularity(train: Examples, film_count: int, rows: int) -> np.ndarray:
    counts = np.bincount(train[1], minlength=film_count)
    return np.broadcast_to(counts, (rows, film_count))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path, help="a folder with ratings.csv")
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()

    # Load the ratings, and hold out every fifth user.
    ratings = load(flags.data)
    film_count, is_test = int(ratings["film"].max()) + 1, ratings["userId"] % 5 == 0
    train, test = examples(ratings[~is_test]), examples(ratings[is_test])

    # Build, compile, fit and evaluate each model.
    for model, (rate, length) in TUNED.items():
        keras.utils.set_random_seed(flags.seed)
        network = build(model, film_count, length)
        fit(network, train, flags.epochs, rate)
        recall = hits(network.predict(test[0], 1024, verbose=0), test).mean()
        kind = "capsules" if model == "MIND" else "plain"
        print(f"{kind} ({model}): {recall:.1%} recall at {TOP}", flush=True)
    recall = hits(popularity(train, film_count, len(test[0])), test).mean()
    print(f"plain (most popular): {recall:.1%} recall at {TOP}")


if __name__ == "__main__":
    main()
