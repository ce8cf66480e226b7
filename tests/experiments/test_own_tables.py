"""Patients, prediction times, categories and kinds of label, in frames and in files."""

import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_caps.experiments import Cohort, InputError
from keras_caps.experiments.clinical.data import splitting, variables
from keras_caps.experiments.clinical.held_out import CrossValidation
from keras_caps.experiments.clinical.report.sample import Sample
from tests.planted_stays import planted_tables
from tfds_builders.reading import delimited

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
THREE = "a,0,t,36 / b,0,t,37 / c,0,t,38"
START = pd.Timestamp("2024-03-30 21:00")


@pytest.fixture(params=["file", "frame"])
def read(request, tmp_path):
    """Makes a cohort of rows of text, with its stays in order of id."""

    def read(events, labels, **options):
        tables = []
        for name, rows in ("e", f"id,time,variable,value / {events}"), ("l", labels):
            text = rows.replace(" / ", "\n")
            (tmp_path / name).write_text(text)
            frame = pd.read_csv(io.StringIO(text), dtype=str, keep_default_na=False)
            tables.append(frame if request.param == "frame" else tmp_path / name)
        sample = Sample.of(Cohort.from_table(*tables, **options))
        order = sample.stays.index.argsort()
        return sample, [sample.series[i] for i in order], sample.labels[order]

    return read


@given(st.lists(st.integers(0, 25), min_size=30, max_size=90), st.integers(0, 99))
def test_no_patient_is_in_two_splits_or_folds(patients, seed):
    patients = [*patients, *range(8)]
    ids = np.arange(len(patients))
    events = pd.DataFrame({"id": ids, "time": 0, "variable": "t", "value": ids + 1})
    labels = pd.DataFrame({"id": ids, "Patient": patients, "ill": ids % 3 == 0})
    cohort = Cohort.from_table(events, labels, seed=seed)
    crossed = CrossValidation(cohort, 3, seed)

    def stays_of(split):  # By what the model is given, not by the cohort's own list.
        return [int(series[0, 0]) - 1 for series in split.series]

    def check(*splits):
        stays = [stays_of(split) for split in splits]
        assert sorted(sum(stays, [])) == list(ids)
        people = [{patients[stay] for stay in part} for part in stays]
        assert sum(map(len, people)) == len(set(patients))
        for split, part in zip(splits, stays, strict=True):
            assert list(split.labels[:, 0]) == [stay % 3 == 0 for stay in part]

    check(cohort.train, cohort.validation, cohort.test)
    folds = [crossed._divided(rows) for rows in crossed.folds]
    for fold in folds:
        check(fold.train, fold.validation, fold.test)
    check(*(fold.test for fold in folds))
    check(crossed.whole.train, crossed.whole.validation)


def test_folds_share_out_a_rare_label():
    cases = np.arange(100) < 10
    fold = splitting.deal(np.arange(100), cases, 5, seed=3)
    assert list(np.bincount(fold[cases])) == [2] * 5
    assert list(np.bincount(fold)) == [20] * 5


def test_folds_do_not_undo_splits_that_may_stand_for_patients():
    events, labels = planted_tables(30)
    del labels["next"]
    labels["split"] = np.repeat(splitting.SPLITS, 10)
    with pytest.raises(InputError, match="column patient"):
        CrossValidation(Cohort.from_table(events, labels.drop(columns="patient")), 3, 0)
    with pytest.warns(UserWarning, match="pools the given splits"):
        CrossValidation(Cohort.from_table(events, labels), 3, 0)
    with pytest.raises(InputError, match="from 2 to half of the 15 patients"):
        CrossValidation(Cohort.from_table(events, labels.drop(columns="split")), 8, 0)


FORMS = {
    "hours": lambda hours: hours,
    "durations": lambda hours: pd.to_timedelta(hours, "h"),
    "timestamps": lambda hours: START + pd.to_timedelta(hours, "h"),
    "zones": lambda hours: (
        START.tz_localize("Europe/Berlin") + pd.to_timedelta(hours, "h")
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_cutoff_is_the_same_as_deleting_the_later_events(tmp_path, monkeypatch, form):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 4096)
    events, labels = planted_tables(12)
    events["time"] += 2
    ends = pd.Series(np.arange(12) / 2 + 4, labels["id"])
    late = {"id": labels["id"], "time": 40.0, "variable": "autopsy", "value": "done"}
    events = pd.concat([events, pd.DataFrame(late)]).sample(frac=1, random_state=0)
    timed = events.assign(time=FORMS[form](events["time"])).astype({"value": str})
    until = labels.assign(prediction_time=FORMS[form](ends.reset_index(drop=True)))
    for table, window, last in [
        (until, None, events["id"].map(ends)),
        (labels, 5, 7),
        (until, 5, events["id"].map(ends).clip(upper=7)),
    ]:
        is_late = events["time"] > last
        ends_in_hours = (labels["id"].map(ends) * (table is until)).replace(0, 99)
        cut = labels.assign(
            prediction_time=ends_in_hours.clip(upper=7 if window else 99)
        )
        expected = Cohort.from_table(events[~is_late], cut.assign(end_time=40))
        timed.to_csv(tmp_path / "e.csv", sep=";")
        table.to_csv(tmp_path / "l.csv", sep=";", decimal=",")
        timed.to_parquet(tmp_path / "e.parquet")
        table.to_parquet(tmp_path / "l.parquet")
        files = [(tmp_path / f"e.{x}", tmp_path / f"l.{x}") for x in ("csv", "parquet")]
        for pair in (timed, table), *files:
            cohort = Cohort.from_table(*pair, window=window)
            assert cohort.fingerprint() == expected.fingerprint()
            assert cohort.channel_names == expected.channel_names
            assert cohort.account == {
                "Events after the time of prediction": is_late.sum()
            }


def test_hours_and_durations_may_be_mixed_between_the_tables(read):
    events = f"{THREE} / a,1.5,t,39 / a,1.6,t,45"
    _, series, _ = read(events, "id,prediction_time,y / a,1:30,1 / b,0:00,0 / c,0:00,0")
    assert series[0][:, 0].tolist() == [36, 39]


def test_categories_become_variables_and_subgroups(read):
    events = "a,0,t,37 / a,1,rhythm,AF / a,0,rhythm,sinus / b,,sex, F / c,,sex,M"
    sample, series, _ = read(events, "id,y / a,1 / b,0 / c,0")
    assert list(sample.continuous) == [
        "rhythm=AF",
        "rhythm=sinus",
        "sex=F",
        "sex=M",
        "t",
    ]
    assert series[0].tolist() == [
        [0, 1, 0, 0, 37, 0, 1, 0, 0, 1],
        [1, 1, 0, 0, 37, 1, 0, 0, 0, 0],
    ]
    events, labels = planted_tables(90)
    labels["site"] = ["rare"] * 9 + ["large"] * 81
    groups = Sample.of(Cohort.from_table(events, labels, subgroups=["site"])).groups()
    assert groups["ward=east"].sum() == (events["value"] == "east").sum()
    assert groups["site=large"].sum() == 81
    assert "site=rare" not in groups


def test_each_kind_of_label(read):
    labels = (
        "ID,Died,Pain level,Länge,grade,note / a,Yes,None,2.5,1,x / b,no,Mild,,3,y / "
        "c,TRUE,Mild,10,2,z / d,,,-3,,"
    )
    kinds = {"grade": "class", "note": "ignore"}
    splits = ["split", "train", "validation", "test", "train"]
    labels = " / ".join(map(",".join, zip(labels.split(" / "), splits, strict=True)))
    sample, _, found = read(f"{THREE} / d,0,t,39", labels, kinds=kinds)
    assert sample.kinds.names == [
        *("Died", "Pain level=Mild", "Pain level=None", "Länge"),
        *("grade=1", "grade=2", "grade=3"),
    ]
    expected = [
        [1, 0, 1, 2.5, 1, 0, 0],
        [0, 1, 0, np.nan, 0, 0, 1],
        [1, 1, 0, 10, 0, 1, 0],
        [-1, -1, -1, -3, -1, -1, -1],
    ]
    np.testing.assert_equal(found, expected)


def test_what_is_left_out_is_counted(read):
    events = f"{THREE} / a,9,t,1 / a,1,t, / late,9,t,37 / other,0,t,37 / other,1,t,"
    labels = "id,prediction_time,y,end_time / a,5,1, / b,5,0,5 / c,5,0,7"
    labels += " / late,5,1, / none,5,1,"
    with pytest.warns(UserWarning) as caught:
        sample, *_ = read(events, labels, drop_unmatched=True)
    assert sorted(sample.stays.index) == ["a", "b", "c"]
    assert sample.account == {
        "Stays with events and no row of labels": 1,
        "Stays with labels and no events": 1,
        "Stays with no usable event by the time of prediction": 1,
        "Events after the time of prediction": 2,
        "Events without a value": 1,
    }
    assert len(caught) == 4


@pytest.mark.parametrize(
    ("events", "labels", "message"),
    [
        (THREE, "id,y / a,1 / b,2 / c,1", "holds 1, 2. .*--kinds y=class"),
        (THREE, "id,y / a,1.5 / b,-1 / c,9", "stay 'b': '-1' may stand for unknown"),
        (THREE, "id,y / a,yes / b,yse / c,no", "stay 'b': 'yse' is unlike"),
        (THREE, "id,y / a,3.5 / b,>30 / c,1", "stay 'b': '>30' is unlike"),
        (THREE, 'id,y / a,"1,250" / b,2.5 / c,3', "1,250 may be 1250 or 1.25"),
        (THREE, 'id,y / a,"1.204,5" / b,"2,5" / c,', "'1.204,5' is not a plain number"),
        (THREE, "id,y / a,home. / b,home / c,died", "one spelling"),
        (THREE, "id,y / a,Home / b,home / c,died", "one spelling"),
        (THREE, "id,y / a,home / b,home / c,home", "two or more classes"),
        (THREE, "id,y,hadm_id / a,1,11 / b,0,12 / c,1,13", "looks like an id"),
        (THREE, "id,patient / a,1 / b,2 / c,3", "no column to predict"),
        (
            THREE,
            "id,patient,y / a,1,1 / b,,0 / c,3,1",
            "(line 3|row 1), column patient: the id is empty",
        ),
        (
            THREE,
            "id,patient,split,y / a,7,train,1 / b,7,test,0 / c,3,validation,1",
            "more than one split, such as '7'",
        ),
        (THREE, "id,prediction_time,y / a,1,1 / b,,0 / c,1,1", "'b': it is empty"),
        ("a,0,t,1", "id,prediction_time,y / a,2024-01-31,1", "Give both in one form"),
        (
            "a,2024-01-31 13:00+01:00,t,1",
            "id,prediction_time,y / a,2024-01-31 13:00,1",
            "one has a time zone",
        ),
        (f"{THREE} / 007,0,t,1", "id,y / a,1 / 7,0", "'007' in the events and '7'"),
        (THREE, "id,y / x,1", "3 id.s. have events and no row of labels"),
        (
            THREE,
            "id,y,SAPS II / a,1,20 / b,0,31 / c,0,9",
            "'SAPS II' is probably no out",
        ),
        (
            "a,,sex,1 / b,,sex,2 / c,,sex,2",
            "id,y / a,1 / b,0 / c,0",
            "'sex' holds 1, 2",
        ),
        (THREE, "id,y,Sex / a,1,1 / b,0,2 / c,0,2", "'Sex' holds 1, 2. Write 0 for"),
    ],
)
def test_what_is_unclear_is_refused(read, events, labels, message):
    with pytest.raises(InputError, match=message):
        read(events, labels, drop_unmatched=True)


def test_free_text_is_not_taken_for_categories(read):
    count = variables.MAX_CATEGORIES + 1
    events = " / ".join(f"a,0,t,note {n}" for n in range(count))
    with pytest.raises(InputError, match="'t' has over 100 categories"):
        read(events, "id,y / a,1")
