"""The mortality task's rules in both databases, on made-up and simulated rows."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import roc_auc_score

import tfds_builders
from tests.builders import made_up
from tests.builders.forms import with_times
from tests.builders.helpers import (
    assert_same_stays,
    edit_table,
    examples,
    refused,
    set_cell,
)
from tests.builders.made_up import HEART_RATE
from tfds_builders import DataWarning, mimic3_mortality, mimic4_mortality, read_stays

BOTH = [made_up.Database, made_up.Database4]


@pytest.fixture(params=BOTH)
def database(request, tmp_path):
    return request.param(tmp_path / "tables", "mortality")


def charted_stay(database, subject, hours=72, **columns):
    stay = database.stay(subject, hours=hours, **columns)
    database.chart(stay, 1, HEART_RATE, "80")
    return stay


def labels(database, config="benchmark"):
    """Gives the label of each subject but the three that fill the splits."""
    got, _ = database.build(config)
    by_subject = {int(n.partition("_")[0]): e["labels"].item() for n, e in got.items()}
    return {subject: label for subject, label in by_subject.items() if subject > 3}


def test_labels_of_both_configs(database):
    # Admitted on 14 March at 06:00, and discharged at hour 96, on 18 March at 08:00.
    for subject, (hours, flag, dod) in {
        10: (None, 0, ""),
        11: (96, 1, ""),
        12: (None, 1, "2150-03-17"),
        13: (96.5, 1, "2150-03-19"),  # Recorded after the discharge.
        14: (None, 0, "2150-03-18"),  # Left alive, and died later that day.
        15: (None, 0, "2150-03-19"),
        16: (48, 1, "2150-03-16"),  # Dead at the moment of the prediction.
        17: (48.01, 1, "2150-03-16"),
    }.items():
        database.death(charted_stay(database, subject), hours, flag=flag, dod=dod)
    assert labels(database) == {10: 0, 11: 1, 12: 1, 13: 0, 14: 1, 15: 0, 16: 1, 17: 1}
    assert labels(database, "clean") == {
        10: 0,
        11: 1,
        12: 1,
        13: 1,
        14: 0,
        15: 0,
        17: 1,
    }


def test_only_the_admission_of_the_death_is_labelled(database):
    charted_stay(database, 9)
    last = database.stay(9, start=1000, hours=72)
    database.chart(last, 1001, HEART_RATE, "80")
    database.death(last, 1072, flag=1, dod="2150-04-28")
    for config in ("benchmark", "clean"):
        got, _ = database.build(config)
        assert [got[f"9_episode{n}_timeseries.csv"]["labels"] for n in "12"] == [0, 1]


def test_which_stays_are_examples(database):
    charted_stay(database, 10, hours=48)
    charted_stay(database, 11, hours=47.99)
    charted_stay(database, 12, codes=[""])
    charted_stay(database, 13, OUTTIME="", LOS="")
    database.chart(database.stay(14, hours=72), 48.01, HEART_RATE, "80")
    database.chart(database.stay(15, hours=72), 48, HEART_RATE, "80")
    assert labels(database).keys() == {10, 15}
    _, account = database.build()
    assert {cause: count for cause, count in account["stays"].items() if count} == {
        "read": 9,
        "removed: no length of stay": 1,
        "removed: shorter than 48 hours": 1,
        "removed: no diagnosis": 1,
        "removed: no observation": 1,
        "kept": 5,
    }
    assert account["events"]["dropped: not by hour 48 of a stay that is kept"] == 4


@pytest.mark.parametrize("config", ["benchmark", "clean"])
def test_nothing_after_hour_48_reaches_the_series(database, config):
    stay = charted_stay(database, 9)
    database.chart(stay, 48, HEART_RATE, "81")
    before = database.series(9, config=config)
    assert before["Heart Rate"].tolist() == [80] * 47 + [81]
    for hours in (48 + 1 / 3600, 49, 72):
        # Weight and height have no earlier value that a later one could not replace.
        for item in (HEART_RATE, 226512, 226730):
            database.chart(stay, hours, item, "150")
    stay.update(LOS=9, OUTTIME="2150-03-23 08:00:00")
    database.death(stay, 216, flag=1)
    pd.testing.assert_frame_equal(database.series(9, config=config), before)
    built = database.build(config)[0]["9_episode1_timeseries.csv"]["series"]
    np.testing.assert_array_equal(built, before)


@pytest.mark.parametrize("prefix", ["mimic3", "mimic4"])
def test_series_are_the_first_48_steps_of_phenotypings(tmp_path, prefix):
    folder = getattr(tfds_builders, f"{prefix}_phenotyping").simulate(
        tmp_path, stays=14
    )
    whole = read_stays(folder, f"{prefix}_phenotyping")
    built = examples(getattr(tfds_builders, f"{prefix}_mortality").prepare(folder))
    assert_same_stays(
        {name: stay["series"] for name, stay in built.items()},
        {name: series[:48] for name, series in whole if len(series) > 48},
    )


def test_bad_admissions(tmp_path):
    folder = mimic3_mortality.simulate(tmp_path, stays=25)
    path = folder / "ADMISSIONS.csv"
    with_times(path, "%Y-%m-%d").to_csv(path, index=False)
    with refused(path, "ADMITTIME", "lost their time of day"):
        mimic3_mortality.prepare(folder)
    set_cell(path, "HOSPITAL_EXPIRE_FLAG", 1, "2")
    with refused(path, "line 3, column HOSPITAL_EXPIRE_FLAG", "0 or 1"):
        mimic3_mortality.prepare(folder, config="clean")
    edit_table(path, lambda rows: pd.concat([rows, rows[:1]]))
    with refused(path, "column HADM_ID", "earlier line"):
        mimic3_mortality.prepare(folder)
    edit_table(path, lambda rows: rows.drop(columns="DEATHTIME"))
    with refused(path, "has no column DEATHTIME"):
        mimic3_mortality.prepare(folder)


@pytest.mark.parametrize(
    "package, columns",
    [(mimic3_mortality, {}), (mimic4_mortality, {"period_length": 0, "stay_id": 7})],
)
def test_references_folder(tmp_path, package, columns):
    made_up.write_benchmark_folder(tmp_path / "phenotyping")
    folder = made_up.write_benchmark_folder(tmp_path / "in-hospital-mortality")
    for path in folder.rglob("*listfile.csv"):
        edit_table(
            path,
            lambda rows: rows[["stay"]].assign(
                **columns, y_true=rows.stay.str.startswith("2").astype(int)
            ),
        )
    builder = package.prepare(tmp_path, config="benchmark")
    got = examples(builder)
    assert [got[name]["labels"] for name in sorted(got)] == [0, 1, 0, 0]
    assert got["4_episode1_timeseries.csv"]["series"][:, 50].tolist() == [84] * 48
    expected = {name: stay["series"] for name, stay in got.items()}
    assert_same_stays(read_stays(folder, f"{builder.name}/benchmark"), expected)
    with refused("listfile.csv has no column", "y_true"):
        package.prepare(tmp_path / "phenotyping", config="benchmark")


def test_whole_stay_files_are_cut_at_hour_48_and_short_ones_left_out(tmp_path):
    lines = [{"Hours": 47.5, "Heart Rate": 70}, {"Hours": 48.1, "Heart Rate": 200}]
    for name in ("long", "short"):
        made_up.write_stay_file(tmp_path / f"{name}.csv", lines)
    listed = "stay,period_length\nlong.csv,90\nshort.csv,47.9\n"
    (tmp_path / "listfile.csv").write_text(listed)
    with pytest.warns(DataWarning, match="shorter than 48 hours, such as short.csv"):
        [(name, series)] = read_stays(tmp_path, "mimic3_mortality")
    assert name == "long.csv" and series[:, 50].tolist() == [86] * 47 + [70]
    with refused("shorter than 48 hours"):
        read_stays(tmp_path / "short.csv", "mimic3_mortality")


def test_simulated_deaths_can_be_learned_from_the_first_48_hours():
    builder = mimic4_mortality.prepare_simulated(stays=600)
    stays = list(examples(builder).values())
    channels = [value for value, _ in builder.info.metadata["continuous"].values()]
    x = np.array([stay["series"][:, channels].mean(axis=0) for stay in stays], float)
    x = (x - x.mean(0)) / x.std(0)
    died = np.array([stay["labels"][0] for stay in stays])
    assert len(stays) == 600 and 0.08 < died.mean() < 0.25
    model = RidgeClassifier(30).fit(x[:400], died[:400])
    assert roc_auc_score(died[400:], model.decision_function(x[400:])) > 0.65
