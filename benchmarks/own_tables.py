"""Scores the default model of a user's own tables against logistic regression.

    python benchmarks/own_tables.py PHYSIONET_FOLDER [--stays 1000 4000] [--seeds 3]

PhysioNet 2012's set A is read as a table of events, and each seed draws the stays to
learn from, a sixth of them for validation. Set B's 4,000 stays are scored. The defaults
were chosen on set C (`--scored c`), so that set B stays a fair test.
"""

import argparse
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score


def read_events(archive_path: Path) -> pd.DataFrame:
    rows = []
    with tarfile.open(archive_path) as archive:
        for record in archive:
            if file := archive.extractfile(record):
                stay, lines = Path(record.name).stem, file.read().decode().split()[1:]
                rows += [(stay, *line.split(",")) for line in lines]
    events = pd.DataFrame(rows, columns=["id", "time", "variable", "value"])
    is_used = ~events["variable"].isin(["", "RecordID", "ICUType"])
    return events[is_used & (events["value"] != "-1")]


def read_labels(path: Path) -> pd.DataFrame:
    """Every stay of the challenge lasted 48 hours, however early its record stops."""
    outcomes = pd.read_csv(path, dtype={"RecordID": str})
    labels = {"id": outcomes["RecordID"], "death": outcomes["In-hospital_death"]}
    return pd.DataFrame(labels).assign(end_time="48:00")


def aurocs(events: pd.DataFrame, labels: pd.DataFrame, seed: int) -> dict[str, float]:
    from keras_caps.experiments import Cohort, train_phenotyping

    events = events[events["id"].isin(labels["id"])]
    cohort = Cohort.from_table(events, labels, window=48, drop_unmatched=True)
    with tempfile.TemporaryDirectory() as folder:
        train_phenotyping(cohort, folder, seed=seed, verbose=False)
        table = pd.read_csv(Path(folder, "private", "predictions.csv"))
    risks = table.filter(like="death: ")
    return {"scored": len(table)} | {
        str(name).removeprefix("death: "): roc_auc_score(table["death"], column)
        for name, column in risks.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the archives and outcome files")
    parser.add_argument("--stays", type=int, nargs="+", default=[1000, 4000])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--scored", choices=["b", "c"], default="b")
    flags = parser.parse_args()

    sets = "a", flags.scored
    events = pd.concat(read_events(flags.folder / f"set-{s}.tar.gz") for s in sets)
    home, away = (read_labels(flags.folder / f"Outcomes-{s}.txt") for s in sets)
    rows = []
    for stays in flags.stays:
        splits = np.where(np.arange(stays) % 6, "train", "validation")
        for seed in range(flags.seeds):
            drawn = home.sample(stays, random_state=seed).assign(split=splits)
            started = time.process_time()
            row = aurocs(events, pd.concat([drawn, away.assign(split="test")]), seed)
            row["lead"] = row["average of the models"] - row["logistic regression"]
            row["CPU seconds"] = round(time.process_time() - started)
            rows.append({"stays": stays, "seed": seed} | row)
            print({name: round(x, 4) for name, x in rows[-1].items()}, flush=True)
    table = pd.DataFrame(rows).drop(columns="seed")
    print(table.groupby("stays").mean().round(4).to_string())


if __name__ == "__main__":
    main()
