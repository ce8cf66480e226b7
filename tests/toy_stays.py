"""A small, made-up table of stays whose labels follow from their measurements."""

import numpy as np
import pandas as pd

from keras_caps.experiments import Cohort

SMALL = {
    "steps": 6,
    "filters": 4,
    "features": 16,
    "primary_capsules": 3,
    "primary_dim": 3,
    "capsule_dim": 3,
    "batch_size": 32,
    "learning_rate": 0.01,
    "epochs": 2,
}
# A formula, markup and mathtext, all of which must stay text.
ODD_LABEL = "=1+1 <b>$\\nope$"


def toy_tables(stays=320):
    generator = np.random.default_rng(0)
    fever, shock = generator.random((2, stays)) < 0.4
    rows = []
    for stay in range(stays):
        name = f"stay-{stay:04}"
        rows += [(name, 0, "age", 30 + stay % 60), (name, 0, "sex", stay % 2)]
        for hour in range(generator.integers(3, 10)):
            noise = generator.normal(size=2)
            rows.append((name, hour + 0.25, "temp", 37 + 2 * fever[stay] + noise[0]))
            rows.append((name, hour + 0.5, "map", 80 - 20 * shock[stay] + 9 * noise[1]))
    events = pd.DataFrame(rows, columns=["id", "time", "variable", "value"]).round(2)
    labels = {"id": events["id"].unique(), "fever": fever, ODD_LABEL: shock, "never": 0}
    return events, pd.DataFrame(labels)


def toy_cohort(**description):
    return Cohort.from_table(*toy_tables(), simulated=True, **description)
