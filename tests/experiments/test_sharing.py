"""Nothing that is meant to be shared holds what nine patients or fewer have."""

import io
import re
import warnings
import zipfile

import h5py
import numpy as np
import pandas as pd
import pytest

from keras_caps.experiments import (
    Cohort,
    evaluate_model,
    explain_model,
    train_phenotyping,
)
from tests.planted_stays import planted_tables
from tests.toy_stays import SMALL

pytestmark = pytest.mark.usefixtures("few_trees")
WORD = "zebrafish"


def tables_with_secrets(seed):
    """Tables in which a few patients, of four stays each, have values of their own."""
    generator = np.random.default_rng(seed)
    events, labels = planted_tables(480, seed=seed)
    labels["patient"] = np.arange(480) // 4
    few = generator.choice(120, 9 - 4 * (seed % 3), replace=False)
    is_theirs = labels["patient"].isin(few)
    theirs = labels.loc[is_theirs, "id"]
    # Two values lie where a median would be, and two where a maximum would be.
    middles = 80.0123 + seed / 1000, float(labels["days"].median()) + 0.0123
    extremes = 41.7319, 977.531
    for variable, value in ("pulse", middles[0]), ("temp", extremes[0]):
        rows = events["id"].isin(theirs) & (events["variable"] == variable)
        events.loc[rows, "value"] = value
    events.loc[events["id"].isin(theirs) & (events["variable"] == "ward"), "value"] = (
        WORD
    )
    rare = pd.DataFrame(
        {"id": theirs, "time": 3, "variable": f"{WORD} test", "value": 5.0}
    )
    labels = labels.assign(
        days=labels["days"].mask(is_theirs, middles[1]),
        cost=np.where(is_theirs, extremes[1], generator.uniform(1, 9, 480)),
        next=labels["next"].mask(is_theirs, WORD),
        site=np.where(is_theirs, WORD, "main"),
    )
    return pd.concat([events, rare]), labels, [*middles, *extremes]


def contents(path):
    """The bytes of a file, or of each member if it is a saved model."""
    if path.suffix != ".keras":
        return [path.read_bytes()]
    with zipfile.ZipFile(path) as archive:
        return [archive.read(name) for name in archive.namelist()]


def numbers_in(content):
    """Every number of a file, whether it is written as text or is a weight."""
    if content.startswith(b"\x89PNG"):
        return np.zeros(0)
    if not content.startswith(b"\x89HDF"):
        return np.array(re.findall(rb"\d+\.\d+", content), float)
    arrays = []
    with h5py.File(io.BytesIO(content)) as file:
        file.visititems(
            lambda _, x: arrays.append(np.ravel(x)) if hasattr(x, "shape") else None
        )
    return np.concatenate(arrays, dtype=float)


def leaks(path, values):
    found = []
    for content in contents(path):
        found += re.findall(rb"%s|stay-\d" % WORD.encode(), content)
        numbers = numbers_in(content)
        for value in values:
            as_bytes = (np.array(value, kind).tobytes() for kind in ("f4", "f8"))
            is_there = np.isclose(numbers, value, rtol=3e-7, atol=0).any()
            if is_there or any(pattern in content for pattern in as_bytes):
                found.append(value)
    return found


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.sampled("0")
def test_a_value_of_nine_patients_or_fewer_is_in_no_model_or_report(seed, tmp_path):
    events, labels, values = tables_with_secrets(seed)
    options = {"subgroups": ["site"], "kinds": {"next": "class"}}
    with warnings.catch_warnings(action="ignore"):
        cohort = Cohort.from_table(events, labels, window=11, **options)
        settings = SMALL | {"steps": cohort.steps, "epochs": 1}
        model = train_phenotyping(
            cohort, tmp_path / "run", report=True, **settings
        ).model
        evaluate_model(
            model,
            events,
            labels,
            tmp_path / "away",
            subgroups=["site"],
            recalibrate=True,
        )
        explain_model(model, events, tmp_path / "why", labels=labels, sample=16)

    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    found = {
        path.relative_to(tmp_path).as_posix(): leaks(path, values) for path in files
    }
    assert sum(name.endswith(".keras") for name in found) == 8
    assert {name: x for name, x in found.items() if x and "/private/" not in name} == {}
    # The search does find them where they belong.
    assert {values[-1], WORD.encode()} <= {*found["away/private/predictions.csv"]}
    assert [path for path in tmp_path.rglob("*") if path.stat().st_mode & 0o077] == []


def test_a_cohorts_explanation_pools_what_few_patients_have(tmp_path):
    events, labels = planted_tables(120)
    number = events["id"].str[-4:].astype(int)
    is_temp = events["variable"] == "temp"
    # Each hour's temperature is of five patients, who have two stays each.
    events = events[~is_temp | (number // 10 == events["time"])]
    cohort = Cohort.from_table(events, labels[["id", "patient", "death"]])
    model = train_phenotyping(cohort, tmp_path / "run", model="logistic").model
    events = events[(events["variable"] != "pulse") | (events["id"] < "stay-0-0018")]
    wanted = labels[["id", "patient"]][:60]
    with warnings.catch_warnings(action="ignore"):
        found = explain_model(model, events, tmp_path / "why", labels=wanted)
    hours = found.effects.groupby("variable")["hour"].agg(list)
    assert hours["temp"] == [0, 2, 4] and len(hours["lactate"]) == 12
    assert "pulse" not in hours and "(rarer variables)" in hours
    change = found.prediction - found.reference
    assert found.effects["effect"].sum() == pytest.approx(change, abs=1e-4)
