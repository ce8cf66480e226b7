"""Tunes and scores the models of examples/recommendation.py on MovieLens.

    python -m benchmarks.recommendation FOLDER

Every model tries the same settings, and keeps those with the best recall for a fifth
of the users. It is then trained on them too, with new seeds, and scored on another
fifth. The interval of the capsules' lead resamples those users.
"""

import argparse
import itertools
import time
from pathlib import Path

import keras
import numpy as np
import pandas as pd
from scipy import stats

from examples import recommendation as example

TRIALS = list(itertools.product((0.01, 0.02), (None, 4)))  # Rates, and lengths.


def lead_interval(leads: np.ndarray, users: np.ndarray) -> np.ndarray:
    by_user = pd.Series(leads).groupby(users)
    found = stats.bootstrap(
        (by_user.sum(), by_user.size()),
        lambda sums, sizes, axis: 100 * sums.sum(axis) / sizes.sum(axis),
        paired=True,
        method="percentile",
        random_state=0,
    )
    return np.round(found.confidence_interval, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[700, 701, 702])
    parser.add_argument("--models", nargs="+", default=list(example.TUNED))
    flags = parser.parse_args()

    ratings = example.load(flags.folder)
    film_count, fifth = int(ratings["film"].max()) + 1, ratings["userId"] % 5
    tuning = [example.examples(ratings[part]) for part in (fifth > 1, fifth == 1)]
    train, test = (example.examples(ratings[part]) for part in (fifth > 0, fifth == 0))
    users = ratings["userId"][fifth == 0]
    users = users[users.duplicated()].to_numpy()  # A first rating has no history.

    def hits(
        model: str, trial: tuple, seed: int, *data: example.Examples
    ) -> np.ndarray:
        keras.utils.set_random_seed(seed)
        network = example.build(model, film_count, trial[1])
        example.fit(network, data[0], example.EPOCHS, trial[0])
        return example.hits(network.predict(data[1][0], 1024, verbose=0), data[1])

    found = {}
    for model in flags.models:
        tried = {x: float(100 * hits(model, x, 0, *tuning).mean()) for x in TRIALS}
        best, started = max(tried, key=tried.__getitem__), time.process_time()
        found[model] = np.array(
            [hits(model, best, s, train, test) for s in flags.seeds]
        )
        seconds = (time.process_time() - started) / len(flags.seeds)
        by_seed = np.round(100 * found[model].mean(axis=1), 1)
        print(f"{model}, on validation: {np.round([*tried.values()], 2)}; best {best}")
        print(f"{model}, by seed: {by_seed}, in {seconds:.0f} CPU s each", flush=True)
    scores = example.popularity(train, film_count, len(users))
    found["most popular"] = example.hits(scores, test)[None]

    print(f"{len(users):,} ratings of {len(set(users))} users; {film_count - 1} films")
    for model, own in found.items():
        leads = found[flags.models[0]].mean(axis=0) - own.mean(axis=0)
        lead = f"{100 * leads.mean():.1f} {lead_interval(leads, users)}"
        print(f"{model}: recall {own.mean():.1%}; {flags.models[0]} leads by {lead}")


if __name__ == "__main__":
    main()
