"""Folders in the MEDS format, made up and real."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_caps.experiments import InputError
from keras_caps.experiments.clinical.data.meds import read_meds
from tfds_builders.reading import parquet

START = pd.Timestamp("2150-03-14")
EVENT = pa.schema(
    {
        "subject_id": pa.int64(),
        "time": pa.timestamp("us"),
        "code": pa.string(),
        "numeric_value": pa.float32(),
        "text_value": pa.large_string(),
    }
)


def at(hours):
    return None if hours is None else START + pd.Timedelta(hours=hours)


def write(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = table if isinstance(table, pa.Table) else pa.table(table)
    pyarrow.parquet.write_table(table, path)
    return path


def write_events(path, events):
    """`events` are (subject, hours, code, number, text); the last two may be absent."""
    rows = [(s, at(hours), *rest, None, None)[:5] for s, hours, *rest in events]
    named = [dict(zip(EVENT.names, row, strict=True)) for row in rows]
    return write(path, pa.Table.from_pylist(named, EVENT))


def write_labels(path, stays, **values):
    subjects, hours = zip(*stays, strict=True)
    columns = {"subject_id": subjects, "prediction_time": list(map(at, hours))}
    return write(path, columns | (values or {"boolean_value": [True] * len(stays)}))


def write_folder(folder, events, stays, splits=None, **values):
    write_events(folder / "data" / "train" / "0.parquet", events)
    write_labels(folder / "labels" / "death.parquet", stays, **values)
    if splits:
        table = {"subject_id": list(splits), "split": list(splits.values())}
        write(folder / "metadata" / "subject_splits.parquet", table)
    return folder


@pytest.fixture
def folder(tmp_path):
    events = [(subject, 1, "HR", 70 + subject) for subject in (1, 2, 3)]
    return write_folder(tmp_path, events, [(1, 2), (2, 2), (3, 2)])


def test_what_each_event_becomes(tmp_path):
    events = [
        (1, None, "GENDER//M"),
        (1, None, "HEIGHT", 170),
        (1, None, "HEIGHT", 172),
        (1, 10 - 40 * 365.25 * 24, "MEDS_BIRTH"),
        (1, 1, "HR", 80),
        (1, 2, "HR"),
        (1, 3, "GCS", 4, "Spontaneously"),
        (1, 4, "RHYTHM", None, "AF"),
        (1, 5, "BMI", None, "26.5"),
        (2, None, "GENDER//F"),
        (3, 1, "HR", 99),
    ]
    tables = read_meds(write_folder(tmp_path, events, [(1, 10), (2, 10)]))
    one, two = (f"{subject}@2150-03-14T10:00:00" for subject in "12")
    assert set(tables.events.itertuples(index=False, name=None)) == {
        (one, pd.NaT, "sex", 1),
        (one, pd.NaT, "HEIGHT", 171),
        (one, pd.NaT, "age", 40),
        (one, at(1), "HR", 80),
        (one, at(2), "HR=recorded", 1),
        (one, at(3), "GCS", 4),
        (one, at(4), "RHYTHM=AF", 1),
        (one, at(5), "BMI", 26.5),
        (two, pd.NaT, "sex", 0),
    }
    assert tables.labels.to_dict("list") == {
        "id": [one, two],
        "patient": [1, 2],
        "prediction_time": [at(10)] * 2,
        "death": [1, 1],
    }


pairs = st.tuples(st.integers(1, 3), st.integers(0, 12))


@pytest.mark.filterwarnings("ignore:Left out")
@given(st.lists(pairs, max_size=30), st.sets(pairs, max_size=8), st.integers(1, 6))
def test_a_stay_has_exactly_its_windows_events(tmp_path_factory, when, stays, history):
    when, stays = [(1, 0), *when], [*(stays | {(1, 0)})]
    events = [(subject, hour, "X", n) for n, (subject, hour) in enumerate(when)]
    folder = write_folder(tmp_path_factory.mktemp("meds"), events, stays)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parquet, "BATCH_ROWS", 7)
        got = read_meds(folder, history=history).events
    assert sorted(zip(got.id, got.value, strict=True)) == sorted(
        (f"{subject}@{at(end).isoformat()}", value)
        for subject, end in stays
        for owner, hour, _, value in events
        if owner == subject and end - history <= hour <= end
    )


def test_a_microsecond_after_the_prediction_time_is_too_late(tmp_path):
    events = [(1, 2, "HR", 80), (1, 2 + 1.01 / 3.6e9, "MEDS_DEATH")]
    tables = read_meds(write_folder(tmp_path, events, [(1, 2)]))
    assert list(tables.events.variable) == ["HR"]


def test_variables_are_those_of_most_training_stays_or_those_named(tmp_path):
    events = [(1, 1, "B", 1), (2, 1, "B", 1), (1, 1, "C", 1), *[(1, 1, "D", 1)] * 5]
    events += [(subject, 1, code, 1) for subject in (3, 4, 5) for code in "AB"]
    splits = {1: "train", 2: "train", 3: "tuning", 4: "held_out", 5: "held_out"}
    folder = write_folder(tmp_path, events, [(s, 2) for s in splits], splits)
    tables = read_meds(folder, variables=2)
    assert set(tables.events.variable) == {"B", "C"}
    assert tables.account == {"Variables that are too rare": 1}
    assert list(tables.labels.split) == ["train", "train", "validation", "test", "test"]
    with pytest.warns(UserWarning, match="Left out 1 stay.* no usable event"):
        tables = read_meds(folder, variables=["A", "D", "absent"], splits=False)
    assert set(tables.events.variable) == {"A", "D"}
    assert list(tables.labels.patient) == [1, 3, 4, 5] and "split" not in tables.labels


def test_splits_that_do_not_cover_the_labels(tmp_path):
    events, stays = [(s, 1, "HR", 1) for s in range(4)], [(s, 2) for s in range(4)]
    splits = {0: "train", 1: "tuning", 2: "held_out", 3: "external"}
    with pytest.warns(UserWarning, match="1 stay.* outside the splits"):
        tables = read_meds(write_folder(tmp_path, events, stays, splits))
    assert list(tables.labels.patient) == [0, 1, 2]
    with pytest.warns(UserWarning, match="No label is in the MEDS split tuning"):
        tables = read_meds(write_folder(tmp_path, events, stays, splits | {1: "train"}))
    assert len(tables.labels) == 4 and "split" not in tables.labels


@pytest.mark.parametrize(
    "column, values, kinds",
    [
        ("boolean_value", [True, False, None], {}),
        ("integer_value", [0, 1, None], {"task": "number"}),
        ("float_value", [0.5, -1, None], {"task": "number"}),
        ("categorical_value", ["1", "None", None], {"task": "class"}),
    ],
)
def test_each_kind_of_label(folder, column, values, kinds):
    unused = {"boolean_value": pa.nulls(3, pa.bool_()), "float_value": pa.nulls(3)}
    stays = [(1, 2), (2, 2), (3, 2)]
    path = write_labels(folder / "task.parquet", stays, **unused | {column: values})
    tables = read_meds(folder, path)
    assert list(tables.labels.task[:2]) == values[:2] and tables.kinds == kinds
    assert tables.labels.task.isna().tolist() == [False, False, True]


def test_labels_as_a_name_as_shards_as_csv_or_without_values(folder):
    expected = read_meds(folder).labels
    whole = pd.read_parquet(folder / "labels" / "death.parquet")
    whole.to_csv(folder / "death.csv", sep=";")
    for shard, rows in enumerate([whole[2:], whole[:0], whole[:2]]):
        write(folder / "death" / "train" / f"{shard}.parquet", pa.table(rows))
    write_events(folder / "data" / "empty.parquet", [])
    write(folder / "labels" / "new.parquet", pa.table(whole.iloc[:, :2]))
    for labels in ("death", "death.parquet", folder / "death.csv", folder / "death"):
        pd.testing.assert_frame_equal(read_meds(folder, labels).labels, expected)
    assert list(read_meds(folder, "new").labels) == ["id", "patient", "prediction_time"]
    with pytest.raises(InputError, match="has 2 tasks.* one of death, new"):
        read_meds(folder)


def test_bad_input(folder):
    def refused(pattern, *arguments, **options):
        with pytest.raises(InputError, match=pattern):
            read_meds(*arguments, **options)

    refused("holds data/ and metadata/", folder / "data")
    refused("sepsis is no task.* one of death", folder, "sepsis")
    refused("history=0", folder, history=0)
    refused("at least 1", folder, variables=0)
    refused("no usable event in the 0.5 hours", folder, history=0.5)
    path = folder / "bad.parquet"
    refused("no usable event", folder, write_labels(path, [(77, 2)]))
    refused("row 2.* same subject and time", folder, write_labels(path, [(1, 2)] * 2))
    refused(
        "prediction_time: .* empty", folder, write_labels(path, [(1, 2), (2, None)])
    )
    both = {"boolean_value": [True], "float_value": [2.0]}
    refused("has both", folder, write_labels(path, [(1, 2)], **both))
    zoned = {"subject_id": [1], "prediction_time": [at(2).tz_localize("Asia/Tokyo")]}
    refused("zone Asia/Tokyo", folder, write(path, zoned))
    shard = write_events(folder / "data" / "1.parquet", [(1, 1, "HR", np.inf)])
    refused("1.parquet, row 1, column numeric_value", folder)
    shard.write_bytes(shard.read_bytes()[:-9])
    refused("1.parquet is truncated", folder)
    write(shard, {"patient_id": [1], "time": [at(1)], "code": ["HR"]})
    refused("1.parquet has no column subject_id", folder)


def test_the_demo(shared):
    folder = shared("mimic-iv-demo-meds")
    events, labels, _, _ = read_meds(folder, history=24)
    assert (len(labels), labels.patient.nunique()) == (74, 56)
    assert labels.icu_mortality_first_24h.sum() == 9
    assert labels.split.value_counts().tolist() == [60, 8, 6]
    assert events.variable.nunique() == 102

    # The same heart rates are in the database's own table.
    columns = ["subject_id", "charttime", "itemid", "valuenum"]
    chart = pd.read_csv(
        shared("mimic-iv-demo") / "icu" / "chartevents.csv.gz", usecols=columns
    ).query("itemid == 220045")
    chart = chart.merge(labels, left_on="subject_id", right_on="patient")
    before = chart.prediction_time - pd.to_datetime(chart.charttime)
    chart = chart[before.between(pd.Timedelta(0), pd.Timedelta(hours=24))]
    ours = events[events.variable == "LAB//220045//bpm"]
    assert len(ours) > 1500
    assert sorted(zip(ours.id, ours.value, strict=True)) == sorted(
        zip(chart.id, chart.valuenum, strict=True)
    )
