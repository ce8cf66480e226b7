"""Simulated stays of 12 hours, in which each label has one planted cause.

Lactate at hours 8 and 9 decides death, the ward decides where a patient goes next,
and age decides the days in hospital. Patients have two stays each.
"""

import numpy as np
import pandas as pd

WARDS = {"east": "home", "north": "nursing", "west": "rehab"}


def planted_tables(stays=400, *, seed=0, lift=0.0):
    """`lift` raises the log odds of death, as another hospital might."""
    generator = np.random.default_rng(seed)
    ids = np.array([f"stay-{seed}-{number:04}" for number in range(stays)])
    hours = np.arange(12)
    danger = generator.normal(size=stays)
    series = {
        "lactate": 3 + generator.normal(0, 0.8, (stays, 12)),
        "pulse": generator.normal(80, 10, (stays, 12)),
        "temp": generator.normal(37, 0.5, (stays, 12)),
    }
    series["lactate"][:, 8:10] = 3 + 1.5 * danger[:, None]
    age, ward = generator.integers(30, 90, stays), generator.choice([*WARDS], stays)
    parts = [
        {"id": ids.repeat(12), "time": np.tile(hours, stays), "variable": name}
        | {"value": values.round(2).ravel()}
        for name, values in series.items()
    ]
    parts += [
        {"id": ids, "time": np.nan, "variable": name, "value": values.astype(object)}
        for name, values in {"age": age, "ward": ward}.items()
    ]
    labels = {
        "id": ids,
        "patient": [f"patient-{number // 2:04}" for number in range(stays)],
        "death": np.where(
            generator.logistic(size=stays) < 4 * danger - 2 + lift, "yes", "no"
        ),
        "next": pd.Series(ward).map(WARDS),
        "days": np.exp(age / 30 + generator.normal(0, 0.1, stays)).round(1),
    }
    return pd.concat(map(pd.DataFrame, parts), ignore_index=True), pd.DataFrame(labels)
