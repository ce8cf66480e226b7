"""Folders in the MEDS format, made up and real."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_caps.experiments import Cohort, InputError
from keras_caps.experiments.clinical.data import meds
from keras_caps.experiments.clinical.data.events import EventLog
from keras_caps.experiments.clinical.data.rules import Rules
from tests.own_tables import by_id
from tfds_builders.reading import parquet
from tfds_builders.reading.files import File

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


def events_in(folder, history):
    """Each stay's id, with the variable and the number of each event that it sees."""
    source = meds.open_folder(folder, None, Rules(history=history))
    with EventLog(source.rules, source.labels.ids) as log:
        source.read(log)
        ids, codes = log.ids, log.codes
        return sorted(
            (ids[stay], codes[code].variable, value)
            for part in log
            for stay, code, value in zip(part.stay, part.code, part.value, strict=True)
        )


def latest(cohort):
    """By subject, the last value of each variable that the stay has."""
    return {
        int(name.partition("@")[0]): {
            variable: round(float(series[-1, value]), 4)
            for variable, (value, mask) in cohort.continuous.items()
            if series[:, mask].any()
        }
        for name, series in by_id(cohort).items()
    }


def test_what_each_event_becomes(tmp_path):
    born = 10 - 40 * 365.25 * 24
    events = [
        (1, None, "GENDER//M"),
        (1, None, "HEIGHT", 170),
        (1, born, "MEDS_BIRTH"),
        (1, 1, "HR", 80),
        (1, 2, "HR"),
        (1, 3, "GCS", 4, "Spontaneously"),
        (1, 4, "RHYTHM", None, "AF"),
        (1, 5, "BMI", None, "26.5"),
        (1, 5, "TROPONIN", None, "<0.01"),
        (2, None, "GENDER//F"),
        # As `meds_etl` writes them.
        (3, born, "Gender/F"),
        (3, born, "MEDS_BIRTH//estimated"),
    ]
    cohort = Cohort.from_meds(
        write_folder(tmp_path, events, [(1, 10), (2, 10), (3, 10)])
    )
    assert latest(cohort) == {
        1: {"sex": 1, "HEIGHT": 170, "age": 40, "HR": 80, "HR=recorded": 1, "GCS": 4}
        | {"RHYTHM=AF": 1, "BMI": 26.5, "TROPONIN": 0.01},
        2: {"sex": 0},
        3: {"sex": 0, "age": 40},
    }
    assert len(by_id(cohort)["1@2150-03-14T10:00:00"]) == 10
    assert cohort.label_names == ["death"] and sorted(cohort.stays.patient) == [*"123"]


pairs = st.tuples(st.integers(1, 3), st.integers(0, 12))


@given(st.lists(pairs, max_size=30), st.sets(pairs, max_size=8), st.integers(1, 6))
def test_a_stay_has_exactly_its_windows_events(tmp_path_factory, when, stays, history):
    when, stays = [(1, 0), *when], [*(stays | {(1, 0)})]
    events = [(subject, hour, "X", n) for n, (subject, hour) in enumerate(when)]
    folder = write_folder(tmp_path_factory.mktemp("meds"), events, stays)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parquet, "BATCH_ROWS", 7)
        found = events_in(folder, history)
    assert found == sorted(
        (f"{subject}@{at(end).isoformat()}", "X", value)
        for subject, end in stays
        for owner, hour, _, value in events
        if owner == subject and end - history <= hour <= end
    )


def test_subjects_who_have_died_by_the_prediction_time_are_left_out(tmp_path):
    events = [(subject, 1, "HR", 80) for subject in range(6)]
    events += [(0, 0, "MEDS_DEATH"), (1, -900, "MEDS_DEATH//x"), (2, 2, "MEDS_DEATH")]
    events += [(3, 2 + 1.01 / 3.6e9, "MEDS_DEATH")]  # A microsecond too late.
    with pytest.warns(UserWarning, match="3 stay.* a death by the prediction time"):
        cohort = Cohort.from_meds(
            write_folder(tmp_path, events, [(s, 2) for s in range(6)])
        )
    assert latest(cohort) == dict.fromkeys([3, 4, 5], {"HR": 80})
    assert cohort.account == {"Stays with a death by the prediction time": 3}


@pytest.mark.parametrize(
    "lactates",
    [
        [(s, None, "LACTATE", n) for s in (1, 2) for n in range(30)],
        [(1, None, "LACTATE", 9), (1, 70, "LACTATE", 1)],
    ],
)
def test_values_that_have_lost_their_time_are_left_out(folder, lactates):
    write_events(folder / "data" / "1.parquet", [*lactates, (3, None, "HEIGHT", 170)])
    with pytest.warns(UserWarning, match="without a time, .*: 'LACTATE'"):
        cohort = Cohort.from_meds(folder)
    assert list(cohort.continuous) == ["HEIGHT", "HR"]


def test_a_code_in_two_units_is_two_variables(folder):
    rows = {"subject_id": [1, 2], "time": [at(1)] * 2, "code": ["CREA"] * 2}
    rows |= {"numeric_value": [1.0, 88.0], "unit": ["mg/dL", "umol/L"]}
    write(folder / "data" / "1.parquet", rows)
    found = latest(Cohort.from_meds(folder))
    assert found[1]["CREA [mg/dL]"] == 1 and found[2]["CREA [umol/L]"] == 88


def test_measurements_are_chosen_first_or_codes_are_named(tmp_path):
    events = [(s, 1, f"CHECK//{n}", 1) for s in range(40) for n in range(6)]
    events += [(s, 1, f"LAB//{n}", s) for n in range(4) for s in range(20 - n)]
    events += [(s, 1, "NOTE", None, f"Mrs {s} slept") for s in range(40)]
    events += [(s, 1, "RARE", s) for s in range(9)]
    folder = write_folder(tmp_path, events, [(s, 2) for s in range(40)])
    cohort = Cohort.from_meds(folder, variables=4)
    assert list(cohort.continuous) == ["CHECK//0", "LAB//0", "LAB//1", "LAB//2"]
    assert cohort.dropped_variables.to_numpy().tolist()[-3:] == [
        ["LAB//3", 17, "not among the 4 that were chosen"],
        ["RARE", 9, "in fewer than 10 patients"],
        ["NOTE=...", 1, "in fewer than 10 patients"],
    ]
    assert "Mrs" not in str(cohort.source)
    named = Cohort.from_meds(folder, variables=["CHECK//5", "LAB//3", "RARE"])
    assert list(named.continuous) == ["CHECK//5", "LAB//3"]
    with pytest.raises(InputError, match="no 'LAB//9' .* `variables` names"):
        Cohort.from_meds(folder, variables=["LAB//9"])


def test_a_shard_with_long_notes_is_read_in_smaller_batches(folder, monkeypatch):
    monkeypatch.setattr(parquet, "MAX_BATCH_BYTES", 50_000)
    notes = [(1, 1, "NOTE", None, f"{n % 3} {'word ' * 4000}") for n in range(30)]
    path = write_events(folder / "data" / "notes.parquet", notes)
    sizes = [batch.nbytes for batch in parquet.batches(File(path), ["text_value"])]
    assert max(sizes) <= 50_000 and sum(sizes) > 600_000
    assert len(latest(Cohort.from_meds(folder))[1]) == 4


def test_held_out_stays_the_test_split(tmp_path):
    events, stays = [(s, 1, "HR", s) for s in range(41)], [(s, 2) for s in range(41)]
    splits = dict(enumerate(["train"] * 25 + ["held_out"] * 15 + ["external"]))
    with pytest.warns(UserWarning, match="1 stay.* outside the splits"):
        cohort = Cohort.from_meds(write_folder(tmp_path, events, stays, splits))
    split = cohort.stays.set_index(cohort.stays.patient.astype(int)).split.sort_index()
    assert list(split.index[split == "test"]) == list(range(25, 40))
    assert split[:25].value_counts().to_dict() == {"train": 21, "validation": 4}


@pytest.mark.parametrize(
    "column, values, names",
    [
        ("boolean_value", [True, False] * 6, ["task"]),
        ("integer_value", [0, 1] * 6, ["task"]),
        ("integer_value", [0, 1, 2] * 4, ["task=0", "task=1", "task=2"]),
        ("integer_value", list(range(12)), "number"),
        ("float_value", [0.5, -1] * 6, "number"),
        ("categorical_value", ["a", "None"] * 6, ["task=None", "task=a"]),
    ],
)
def test_each_kind_of_label(tmp_path, column, values, names):
    unused = {"boolean_value": pa.nulls(36, pa.bool_()), "float_value": pa.nulls(36)}
    values = values * 3
    events, stays = [(s, 1, "HR", s) for s in range(36)], [(s, 2) for s in range(36)]
    path = write_labels(tmp_path / "task.parquet", stays, **unused | {column: values})
    cohort = Cohort.from_meds(write_folder(tmp_path, events, stays), path)
    assert names == ("number" if cohort.kinds.numbers else cohort.label_names)
    first = cohort.train.labels[0]
    expected = values[int(cohort.stays.patient.iloc[0])]
    assert (
        first[0] == expected
        if len(first) == 1
        else first[names.index(f"task={expected}")]
    )


def test_labels_as_a_name_as_shards_or_as_csv(folder):
    expected = Cohort.from_meds(folder).fingerprint()
    whole = pd.read_parquet(folder / "labels" / "death.parquet")
    whole.to_csv(folder / "death.csv", sep=";")
    for shard, rows in enumerate([whole[2:], whole[:0], whole[:2]]):
        write(folder / "death" / "train" / f"{shard}.parquet", pa.table(rows))
    write_events(folder / "data" / "empty.parquet", [])
    write(folder / "labels" / "new.parquet", pa.table(whole.iloc[:, :2]))
    for labels in ("death", "death.parquet", folder / "death.csv", folder / "death"):
        assert Cohort.from_meds(folder, labels).fingerprint() == expected
    with pytest.raises(InputError, match="has 2 tasks.* one of death, new"):
        Cohort.from_meds(folder)


def test_a_tasks_name_may_have_folders(folder):
    (folder / "labels" / "death.parquet").unlink()
    home = folder / "labels" / "mortality"
    write_labels(home / "icu" / "train" / "0.parquet", [(1, 2), (2, 2), (3, 2)])
    write_labels(home / "hospital" / "0.parquet", [(1, 3), (2, 3), (3, 3)])
    cohort = Cohort.from_meds(folder, "mortality/icu")
    assert cohort.label_names == ["mortality/icu"] and len(cohort.stays) == 3
    for labels in (None, "mortality", home):
        with pytest.raises(InputError, match="one of .*hospital, .*icu, or a file"):
            Cohort.from_meds(folder, labels)


def test_bad_input(folder):
    def refused(pattern, *arguments, **options):
        with pytest.raises(InputError, match=pattern):
            Cohort.from_meds(*arguments, **options)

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


@pytest.mark.filterwarnings("ignore:Left out")
def test_the_demo(shared):
    folder = shared("mimic-iv-demo-meds")
    cohort = Cohort.from_meds(folder, history=24)
    assert (len(cohort.stays), cohort.stays.patient.nunique()) == (74, 56)
    assert (
        sum(
            part.labels.sum() for part in (cohort.train, cohort.validation, cohort.test)
        )
        == 9
    )
    assert cohort.stays.split.value_counts().tolist() == [60, 8, 6]
    assert (len(cohort.continuous), cohort.steps) == (202, 25)
    urine, pao2, fio2 = "226559//ml", "220224//mmHg", "223835//UNK"
    kept = {name.partition("//")[2] for name in cohort.continuous}
    assert {urine, pao2, fio2} <= kept and len(cohort.dropped_variables) > 1000

    # The same heart rates are in the database's own table.
    labels = pd.read_parquet(folder / "labels" / "icu_mortality_first_24h.parquet")
    columns = ["subject_id", "charttime", "itemid", "valuenum"]
    chart = pd.read_csv(
        shared("mimic-iv-demo") / "icu" / "chartevents.csv.gz", usecols=columns
    ).query("itemid == 220045")
    chart = chart.merge(labels)
    before = chart.prediction_time - pd.to_datetime(chart.charttime)
    chart = chart[before.between(pd.Timedelta(0), pd.Timedelta(hours=24))]
    ids = (
        chart.subject_id.astype(str)
        + "@"
        + chart.prediction_time.map(pd.Timestamp.isoformat)
    )
    ours = [
        (s, v) for s, code, v in events_in(folder, 24) if code == "LAB//220045//bpm"
    ]
    assert len(ours) > 1500
    assert sorted(ours) == sorted(zip(ids, chart.valuenum, strict=True))
