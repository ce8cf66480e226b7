"""Scoring a table: what a model sees of it, what it warns of, and what is written."""

import io
import json
import shutil
import zipfile
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest

from keras_caps.experiments import (
    Cohort,
    InputError,
    predict_labels,
    study_phenotyping,
    train_phenotyping,
)
from keras_caps.experiments.clinical.encoded_cohort import EncodedCohort
from keras_caps.experiments.clinical.phenotyping_settings import complete
from keras_caps_cli.main import main
from tests.toy_stays import SMALL, toy_cohort, toy_tables

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
STORED = Path(__file__).parents[1] / "stored" / "runs"


def table(rows):
    return pd.read_csv(
        io.StringIO("id,time,variable,value\n" + rows.replace(" / ", "\n"))
    )


def ward(seed, stays=200):
    """Age and pain only at hour 0, and the rest at hours 20 to 32."""
    random = np.random.default_rng(seed)
    age, pain = random.uniform(20, 90, stays), random.integers(0, 9, stays)
    rows = []
    for stay in range(stays):
        rows += [(stay, 0, "age", age[stay]), (stay, 0, "pain", pain[stay])]
        for hour in range(20, 33):
            rows.append((stay, hour, "temp", random.normal(37.3, 0.8)))
            rows.append((stay, hour, "glucose", random.lognormal(4.8, 0.3)))
    labels = pd.DataFrame({"id": range(stays), "old": age > 55, "calm": pain < 2})
    return pd.DataFrame(rows, columns=["id", "time", "variable", "value"]), labels


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    cohort, out = Cohort.from_table(*ward(0)), tmp_path_factory.mktemp("run")
    return train_phenotyping(cohort, out, model="logistic", steps=12)


@pytest.mark.usefixtures("untraced")
def test_a_value_from_before_the_window_counts_even_if_it_is_zero(run):
    events, labels = ward(1)
    risks = predict_labels(run.folder, events).loc[labels["id"]]
    assert ((risks > 0.5).to_numpy() == labels[["old", "calm"]]).mean().min() > 0.9
    series = Cohort.from_table(events, labels).test.series
    np.testing.assert_allclose(
        keras.saving.load_model(run.folder / "model.keras").predict_on_batch(
            np.pad(series, [(0, 0), (2, 3), (0, 0)])
        ),
        predict_labels(run.model, series),
        atol=1e-6,
    )


def test_a_static_value_scores_as_one_at_the_start(run):
    static = table("1,,age,85 / 1,0,temp,37 / 1,15,temp,37 / 2,,age,25 / 2,0,temp,37")
    risks = predict_labels(run.model, static)
    pd.testing.assert_frame_equal(risks, predict_labels(run.model, static.fillna(0)))
    assert risks["old"][1] > 0.5 > risks["old"][2]


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        ("1,0,temp,98.6 / 1,1,temp,99.1", "values of 'temp' far outside"),
        ("1,0,glucose,5.5 / 1,2,glucose,6.1", "values of 'glucose' far outside"),
        ("1,0,temp,37 / 1,8761,glucose,80", "a gap far longer"),
        (" / ".join(f"1,{60 * n},temp,37" for n in range(9)), "a span far longer"),
        ("1,0,temp,", "no usable event"),
    ],
)
def test_a_stay_that_cannot_be_scored_gets_a_reason_and_no_number(run, rows, reason):
    with pytest.warns(UserWarning) as caught:
        risks = predict_labels(run.model, table(f"{rows} / 2,0,age,80"))
    assert f"No score for 1 stay(s) with {reason}" in str(caught[-1].message)
    assert list(risks) == ["old", "calm", "not_scored"]
    assert risks.loc[1][:2].isna().all() and risks["not_scored"][1].startswith(reason)
    assert risks["old"][2] > 0.5 and risks["not_scored"][2] == ""


def test_one_mistyped_value_still_gets_a_risk(run):
    rows = "1,0,age,80 / 1,1,temp,370 / 2,0,temp,37 / 2,1,temp,3.7 / 2,2,temp,37"
    rows += " / 1,2,temp,370"  # As copied from the hour before.
    with pytest.warns(UserWarning, match="3 of 5 values of 'temp' are far outside"):
        risks = predict_labels(run.model, table(rows))
    assert list(risks) == ["old", "calm"] and risks.notna().all().all()


def test_a_table_in_fahrenheit_gets_no_numbers_even_with_one_value_a_stay(
    run, tmp_path
):
    events = ward(1, 30)[0].query("time <= 20")
    is_temp = events["variable"] == "temp"
    events = events.assign(value=events["value"].mask(is_temp, lambda c: c * 1.8 + 32))
    events.to_csv(tmp_path / "new.csv")
    with pytest.warns(UserWarning, match="No score for 30 stay"):
        predict(run.folder, tmp_path / "new.csv", "--out", tmp_path / "out.csv")
    written = pd.read_csv(tmp_path / "out.csv")
    assert written[["old", "calm"]].isna().all().all()
    assert written["not_scored"].str.contains("'temp' .* another unit").all()


def test_a_small_cohorts_model_tells_another_unit_from_a_sick_patient(tmp_path):
    random = np.random.default_rng(0)
    values = {
        "temp": random.normal(37, 0.8, 60),
        "troponin": random.lognormal(-3, 2, 60),
    }
    events = pd.DataFrame(values | {"id": range(60), "time": 0})
    cohort = Cohort.from_table(events, events[["id"]].eval("ill = id % 2"))
    model = train_phenotyping(cohort, tmp_path, model="logistic").model
    sick = events.assign(troponin=events["troponin"].clip(1, 5))
    assert predict_labels(model, sick)["ill"].notna().all()
    with pytest.warns(UserWarning, match="No score for 60 stay.*'temp'"):
        predict_labels(model, events.eval("temp = temp * 1.8 + 32"))


def test_an_empty_series_gets_no_number(run):
    series = {
        "none": np.zeros((5, 8)),
        "some": Cohort.from_table(*ward(1)).test.series[0],
    }
    with pytest.warns(UserWarning, match="no measurement: 'none'"):
        risks = predict_labels(run.model, series)
    assert risks["old"].isna().tolist() == [True, False]


def test_a_table_that_is_unlike_trainings_as_a_whole(run):
    events = ward(1, 30)[0]
    with pytest.warns(UserWarning, match="No stay has 'temp'"):
        predict_labels(run.model, events[events["variable"] != "temp"])
    in_days = events.assign(time=events["time"] / 24)
    with pytest.raises(InputError, match="No stay passes 2 hours.*--time-unit days"):
        predict_labels(run.model, in_days)
    pd.testing.assert_frame_equal(
        predict_labels(run.model, in_days, time_unit="days"),
        predict_labels(run.model, events),
    )


def test_a_stay_with_a_mistyped_year_is_left_out_of_training():
    events, labels = ward(0, 30)
    events.loc[60, "time"] += 8760
    with pytest.warns(
        UserWarning, match=r"1 stay\(s\) with a gap .*mistyped date: '2'"
    ):
        cohort = Cohort.from_table(events, labels)
    assert len(cohort.stays) == 29 and cohort.steps == 33


def test_all_unknown_variables_are_named(run):
    with pytest.raises(InputError, match="row 1: .* nothing of 'tmep', 'Age'"):
        predict_labels(run.model, table("1,0,temp,37 / 1,0,tmep,37 / 1,0,Age,50"))


@pytest.mark.parametrize("kind", [int, float, str, "category", "Int64"])
def test_scores_join_to_the_table_by_id(run, kind):
    events = table("2,0,age,25 / 10,0,age,85").astype({"id": kind})
    joined = events.join(predict_labels(run.model, events), on="id")
    assert joined["old"][0] < 0.5 < joined["old"][1]


def test_a_label_named_like_an_average_is_refused_before_training(tmp_path):
    events, labels = ward(0, 40)
    cohort = Cohort.from_table(events, labels.rename(columns={"old": "Micro average"}))
    with pytest.raises(InputError, match="'Micro average'.*Rename"):
        study_phenotyping(cohort, tmp_path)
    assert not any(tmp_path.iterdir())


def predict(*words):
    main(["predict", *map(str, words)])


def test_the_command_scores_durations_and_writes_a_row_for_each_stay(run, tmp_path):
    events = table("a,0,age,25 / a,1,temp,39 / b,2,age,80").replace("a", "a\rb")
    events["time"] = pd.to_timedelta(events["time"], unit="h")
    events.to_parquet(tmp_path / "new.parquet")
    predict(run.folder, tmp_path / "new.parquet", "--out", tmp_path / "out.csv")
    written = pd.read_csv(tmp_path / "out.csv", index_col="stay")
    assert list(written.index) == ["a\rb", "b"]
    np.testing.assert_allclose(written, predict_labels(run.model, events), 1e-5)


def test_the_command_writes_parquet_that_only_its_owner_can_read(run, tmp_path):
    events, out = ward(1, 4)[0], tmp_path / "new" / "risks.parquet"
    events[:50].to_csv(tmp_path / "a.csv")
    events[50:].to_parquet(tmp_path / "b.parquet")
    predict(run.folder, tmp_path / "a.csv", tmp_path / "b.parquet", "--out", out)
    written = pd.read_parquet(out).set_index("stay")
    np.testing.assert_allclose(written, predict_labels(run.model, events), 1e-6)
    assert (out.stat().st_mode & 0o777, out.parent.stat().st_mode & 0o777) == (
        0o600,
        0o700,
    )


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("run/model.keras", "is an input"),
        ("run/metrics.json", "belongs to the run"),
        ("run/run.json", "belongs to the run"),
        ("link.csv", "belongs to the run"),
        ("risks.xlsx", "as .csv or .parquet"),
        ("other.keras", "name of a model"),
        ("stays/deep/ICUSTAYS.csv", "is an input"),
        ("linked.csv", "is an input"),
        ("test_listfile.csv", "is an input"),
        ("stays/earlier.csv", "cannot be read"),
    ],
)
def test_the_scores_replace_no_input_and_no_result(run, tmp_path, out, message):
    shutil.copytree(run.folder, tmp_path / "run")
    (tmp_path / "stays/deep").mkdir(parents=True)
    (tmp_path / "stays/earlier.csv").write_text("stay,old,calm\n")
    (tmp_path / "stays/LABEVENTS.csv").symlink_to(tmp_path / "linked.csv")
    (tmp_path / "link.csv").symlink_to(tmp_path / "run/metrics.json")
    if not (tmp_path / out).exists():
        (tmp_path / out).write_text("mine")
    before = (tmp_path / out).read_bytes()
    with pytest.raises(SystemExit, match=message):
        predict(
            tmp_path / "run", tmp_path / "stays", "--out", tmp_path / out, "--overwrite"
        )
    assert (tmp_path / out).read_bytes() == before


@pytest.mark.parametrize("member", ["config.json", "model.weights.h5"])
def test_a_damaged_model_is_named_with_the_way_out(run, tmp_path, member):
    with (
        zipfile.ZipFile(run.folder / "model.keras") as whole,
        zipfile.ZipFile(tmp_path / "model.keras", "w") as cut,
    ):
        for name in whole.namelist():
            cut.writestr(name, whole.read(name)[: 2000 if name == member else None])
    with pytest.raises(InputError, match="model.keras cannot be loaded.*again"):
        predict_labels(tmp_path, table("1,0,temp,37"))


def off_the_hour():
    """Toy stays that start at 0.75, which version 0.1 cut into other steps."""
    events, labels = toy_tables()
    return events.assign(time=events["time"] + 0.75), labels


def first_release():
    return json.loads((STORED / "off-the-hour.json").read_text())


def test_a_stored_model_reads_tables_as_it_was_trained_to():
    risks = predict_labels(STORED / "finished", off_the_hour()[0])[:8]
    np.testing.assert_allclose(risks, first_release()["stored model"], atol=1e-4)


def test_a_stored_run_resumes_on_the_stays_as_it_read_them(tmp_path):
    out = shutil.copytree(STORED / "interrupted-off-the-hour", tmp_path / "run")
    events, labels = off_the_hour()
    cohort = Cohort.from_table(events, labels, simulated=True)
    assert cohort.fingerprint() not in (out / "run.json").read_text()
    train_phenotyping(cohort, out, **SMALL | {"input_dropout": 0, "dropout": 0})
    risks = predict_labels(out, events)[:8]
    np.testing.assert_allclose(risks, first_release()["resumed run"], atol=2e-3)


@pytest.mark.usefixtures("untraced")
def test_weights_bring_the_reading_that_they_were_trained_with(tmp_path):
    settings = complete(SMALL | {"model": "logistic"})
    cohort, events = toy_cohort(), off_the_hour()[0][:200]
    data = EncodedCohort(cohort, 6)
    earlier = EncodedCohort(cohort.with_reading(1), 6)
    risks = []
    for source in (data, earlier):
        trained = source.network(settings)
        trained.save_weights(tmp_path / "m.weights.h5")
        fresh = data.network(settings)
        fresh.load_weights(tmp_path / "m.weights.h5")
        risks.append(predict_labels(trained, events))
        pd.testing.assert_frame_equal(predict_labels(fresh, events), risks[-1])
        np.testing.assert_allclose(
            data.predict(fresh, "test"), source.predict(trained, "test")
        )
    assert not np.allclose(*risks, atol=0.01)
    pd.testing.assert_frame_equal(
        predict_labels(data.network(settings), events), risks[0]
    )
