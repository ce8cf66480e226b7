"""Tunes and scores the heads of examples/text_classification.py on BANKING77.

    python -m benchmarks.text FOLDER [--pretrained]

Every head tries the same learning rates, and keeps the one with the best accuracy on
1,500 validation questions. It is then trained on all questions with new seeds.
"""

import argparse
import time
from pathlib import Path

import keras
import numpy as np
import pandas as pd

from examples import text_classification as example

RATES, VALIDATION = (0.003, 0.01, 0.03), 1500


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--pretrained", action="store_true")
    parser.add_argument("--heads", nargs="+", default=list(example.TUNED))
    parser.add_argument("--seeds", nargs="+", type=int, default=[700, 701, 702])
    flags = parser.parse_args()

    train = example.load(flags.folder, "train.csv").sample(frac=1, random_state=0)
    intents, texts = np.unique(train["category"]), list(train["text"])
    read = (
        example.pretrained_reader() if flags.pretrained else example.word_reader(texts)
    )
    inputs, labels = read(texts, 1), example.one_hot(train, intents)
    tests = example.joined(example.load(flags.folder, "test.csv"), intents, read)

    def trained(head: str, rate: float, seed: int, first: int = 0) -> keras.Model:
        keras.utils.set_random_seed(seed)
        model = example.build(head, inputs[0], len(intents))
        example.fit(model, inputs[first:], labels[first:], example.EPOCHS, rate)
        return model

    rows, held_out = [], (inputs[:VALIDATION], labels[:VALIDATION])
    for head in flags.heads:
        tried = {
            rate: example.percent_right(trained(head, rate, 0, VALIDATION), *held_out)
            for rate in RATES
        }
        rate = max(tried, key=tried.__getitem__)
        print(f"{head}, on validation: {pd.Series(tried).round(1).to_dict()}")
        for seed in flags.seeds:
            started = time.process_time()
            model = trained(head, rate, seed)
            seconds = time.process_time() - started
            scores = [example.percent_right(model, *data) for data in tests]
            print(f"{head}, seed {seed}: {np.round(scores, 1)}", flush=True)
            rows.append([head, rate, *scores, seconds])
    table = pd.DataFrame(rows, columns=["head", "rate", "one", "two", "three", "CPU s"])
    print(table.groupby(["head", "rate"], sort=False).mean().round(1).to_string())


if __name__ == "__main__":
    main()
