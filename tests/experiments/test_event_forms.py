"""The same events give the same stays, however they are typed, saved and ordered."""

import datetime
import io
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_caps.experiments import Cohort, InputError
from keras_caps.experiments.clinical.data import table_stays
from keras_caps.experiments.clinical.data.windows import last_windows
from keras_caps.experiments.clinical.report.sample import Sample
from tests.own_tables import load, stays_of
from tfds_builders.reading import delimited, own_table

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
HEADER = "id,time,variable,value"
LABELS = pd.DataFrame({"id": range(4), "y": [0, 1, 0, 1]})


def by_hand(events, step_seconds):
    """Each stay's series from whole seconds, one event at a time."""
    variables = sorted({variable for _, _, variable, _ in events})
    stays = {}
    for stay in {event[0] for event in events}:
        own = [event[1:] for event in events if event[0] == stay]
        start = min((second for second, _, _ in own if second is not None), default=0)
        cells = {}
        for second, variable, value in own:
            row = 0 if second is None else (second - start) // step_seconds
            cells.setdefault((row, variables.index(variable)), []).append(value)
        series = np.zeros((max(cells)[0] + 1, 2 * len(variables)), "float32")
        for (row, channel), values in sorted(cells.items()):
            series[row:, channel] = sum(values) / len(values)
            series[row, len(variables) + channel] = 1
        stays[str(stay)] = series
    return stays


def time_forms(seconds, admitted):
    durations = pd.to_timedelta(seconds, unit="s")
    moments = admitted + durations
    local = moments.dt.tz_localize("UTC").dt.tz_convert("Europe/Berlin")

    def clock(s):
        sign, s = "-" * (s < 0), int(abs(s))
        return f"{sign}{s // 3600}:{s // 60 % 60:02}:{s % 60:02}"

    return {
        "hours": seconds / 3600,
        "rounded hours from another origin": (seconds / 3600 + 7.3).round(5),
        "single precision": (seconds / 3600).astype("float32"),
        "durations": durations,
        "a spreadsheet's durations": seconds.map(clock, na_action="ignore"),
        "timestamps": moments,
        "fractions of a second": moments + pd.Timedelta(milliseconds=750),
        "a time zone that changes": local,
    }


SECONDS = st.integers(-8, 120).map(lambda n: 900 * n) | st.integers(-7200, 108_000)
VALUES = st.integers(-40, 400).map(lambda n: n / 4)
EVENT = st.tuples(st.integers(0, 3), SECONDS, st.sampled_from(["hr", "t"]), VALUES)


@settings(max_examples=5)
@given(
    st.lists(EVENT, min_size=12, max_size=40),
    st.sampled_from([900, 3600, 7200]),
    st.integers(0, 2**16),
)
def test_every_form_of_the_events_gives_one_cohort(tmp_path, events, step, seed):
    events = [*events, *((stay, None, "age", 40.0 + stay) for stay in range(4))]
    expected = by_hand(events, step)
    table = pd.DataFrame(events, columns=HEADER.split(",")).astype({"time": float})
    admitted = pd.Timestamp("2024-03-30 21:47:13") + table["id"] * pd.Timedelta("37min")
    digests = set()
    for number, times in enumerate(time_forms(table["time"], admitted).values()):
        frame = table.assign(time=times).sample(frac=1, random_state=seed + number)
        frame.to_csv(tmp_path / "e.csv", index=False)
        frame.to_csv(tmp_path / "e.txt", sep=";", decimal=",")
        frame.to_parquet(tmp_path / "e.parquet")
        for name in ("e.csv", "e.txt", "e.parquet"):
            found = stays_of(tmp_path / name, step=step / 3600, time_unit="hours")
            np.testing.assert_equal(found, expected)
        for read in (
            frame,
            pd.read_csv(tmp_path / "e.csv"),
            pd.read_parquet(tmp_path / "e.parquet", dtype_backend="pyarrow"),
        ):
            cohort = Cohort.from_table(
                read, LABELS, step=step / 3600, time_unit="hours"
            )
            digests.add(cohort.fingerprint())
    ordered = [expected[name] for name in sorted(expected)]
    same = Cohort.from_arrays(ordered, LABELS[["y"]], continuous=cohort.continuous)
    assert digests == {same.fingerprint()}


@given(st.lists(EVENT, min_size=30, max_size=80), st.integers(1, 12), st.integers(3, 9))
def test_reading_in_parts_keeps_what_the_window_needs(monkeypatch, events, steps, size):
    monkeypatch.setattr(table_stays, "_CELLS_BETWEEN_MERGES", 4)
    frame = pd.DataFrame(events, columns=HEADER.split(",")).eval("time = time / 3600")
    monkeypatch.setattr(own_table, "PART_ROWS", size)
    kept = load(frame, steps=steps).series
    whole, width = by_hand(events, 3600), len(kept.variables)
    for carried in ([], [(i, width + i) for i in range(width)]):
        expected = last_windows([whole[name] for name in kept.names], steps, carried)
        np.testing.assert_equal(last_windows(kept, steps, carried), expected)
    assert len(kept.value) <= len(kept) * width * (steps + 1)


@pytest.fixture(params=["file", "frame"])
def read(request, tmp_path):
    """Reads rows as the command does, and as Python does a table of text."""

    def read(rows):
        text = f"{HEADER}\n" + rows.replace(" / ", "\n")
        if request.param == "frame":
            frame = pd.read_csv(io.StringIO(text), dtype=str, keep_default_na=False)
            frame.index = pd.RangeIndex(2, len(frame) + 2, name="line")
            return stays_of(frame)
        (tmp_path / "e.csv").write_text(text)
        return stays_of(tmp_path / "e.csv")

    return read


@pytest.mark.parametrize(
    "times",
    [
        ("0.75", "1.25", "2.75"),
        ("0:45", "1:15", "2:45"),
        ("-0:15", "0:15", "1:45"),
        ("23:45:00", "24:15:00", "25:45:00"),
        ("-1 days +23:45:00", "0 days 00:15:00", "0 days 01:45:00"),
        ("23:45:00", '"1 day, 0:15:00"', '"1 day, 1:45:00"'),
        ("P0DT0H45M0S", "PT1H15M", "PT2H45M"),
        ("2024-01-01 00:45", "2024-01-01T01:15", "2024-01-01 02:45:00 UTC"),
        ("14.03.2150 08:30", "14.03.2150 09:00", "14.03.2150 10:30"),
        ("3/14/2150 11:30:00 AM", "3/14/2150 12:00:00 PM", "3/14/2150 1:30:00 PM"),
        ("14-Mar-2150 08:30", "14-mar-2150 09:00", "14-MAR-2150 10:30"),
        ("13/01/2024 23:30", "14/01/2024 00:00", "14/01/2024 01:30"),
        ("2150/3/14 8:30", "2150/3/14 9:00", "2150/3/14 10:30"),
        ('"0,75"', '"1,25"', '"2,75"'),
        ("2024-01-01 00:45+01:00", "2024-01-01 00:15Z", "2024-01-01 03:45 +0200"),
    ],
)
def test_steps_count_from_the_first_event(read, times):
    rows = "1,{},t,37 / 1,{},t,40 / 1,{},t,36".format(*times)
    np.testing.assert_equal(read(rows), {"1": [[38.5, 1], [38.5, 0], [36, 1]]})


def test_static_values_and_truth_values(read):
    stays = read("1,,ill,True / 1,5,t,37 / 1,6,t,38 / 1,,ill,1 / 2.0,NA,ill,FALSE")
    expected = {"1": [[1, 37, 1, 1], [1, 38, 0, 1]], "2": [[0, 0, 1, 0]]}
    np.testing.assert_equal(stays, expected)


def test_what_has_no_value_is_counted_and_named(read):
    left_out = r"Left out 1 event\(s\) without a value: 't'"
    with pytest.warns(UserWarning, match=left_out):
        assert list(read("1,0,t,37 / 1,0,t, / 1,soon,t,NULL / ,,,")) == ["1"]


def test_two_spellings_of_a_variable_are_refused_and_those_of_a_category_merged():
    names = ["temp", "TEMP", "temp.", "tempo"]
    frame = pd.DataFrame({"id": range(4), "time": 0, "variable": names, "value": 1})
    with pytest.raises(InputError, match="^'TEMP', 'temp', 'temp.' may be one var"):
        Cohort.from_table(frame, LABELS)
    assert len(Cohort.from_table(frame, LABELS, variables=names).continuous) == 4
    rhythms = frame.assign(variable="rhythm", value=["AF", "af", "AF", "sinus"])
    assert [*Cohort.from_table(rhythms, LABELS).continuous] == [
        "rhythm=AF",
        "rhythm=sinus",
    ]


def test_parquet_of_long_ids_as_floats_and_no_times(tmp_path):
    frame = pd.DataFrame({"id": [1.2e12] * 2, "time": None, "variable": "a"})
    frame.assign(value=[3, None]).to_parquet(tmp_path / "e.parquet")
    with pytest.warns(UserWarning, match="without a value: 'a'"):
        stays = stays_of(tmp_path / "e.parquet")
    np.testing.assert_equal(stays, {"1200000000000": [[3, 1]]})


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1,0,t,37 / NULL,1,t,40", "line 3.*column id: the id is empty"),
        (r"\N,0,t,37", "line 2.*column id: the id is empty"),
        ("1.23457E+11,0,t,37", "line 2.*column id: the id has been rounded"),
        ("1,0,,37", "line 2.*column variable: the variable is empty"),
        ('1,0,t,"1,250"', "line 2.*column value: 1,250 may be 1250 or 1.25"),
        ("1,0,t,inf", "line 2.*column value"),
        ("1,,t,37 / 1,,t,40", "line 3: the time is empty.*'t' is then both 37 and 40"),
        ("1,0,t,37 / 1,2024-01-01,t,37", "line 3.*column time"),
        ("1,2024-01-01,t,37 / 1,2025,t,37", "line 3.*column time"),
        ("1,1:30,t,37 / 1,5,t,37", "line 3.*column time"),
        (
            "1,2024-01-01 08:00+01:00,t,1 / 1,2024-01-01 08:00,t,1",
            "line 3.*local or UTC",
        ),
        ("1,01/02/2024,t,37", "line 2.*column time: the date is ambiguous"),
        ("1,20240131,t,37 / 1,20240201,t,37", "line 2.*may be dates such as"),
        ("1,45321.25,t,37 / 1,45321.5,t,37", "line 2.*day numbers.*--time-unit days"),
        ("1,00:30,t,37 / 1,23:30,t,37", "line 2.*times of day.*column date"),
        (
            "a,1900-01-01 00:00,t,1 / a,2024-03-01 08:00,t,39",
            "Stay 'a' spans .* from 1900-01-01 00:00:00 to 2024-03-01 08:00:00",
        ),
    ],
)
def test_what_is_unclear_is_refused_by_place(read, rows, message):
    with pytest.raises(InputError, match=message):
        read(rows)


@pytest.mark.parametrize("block_bytes", [8, 1 << 20])
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1;0;p;1.250 / 1;0;t;37,5", "line 2, column value: 1.250 may be 1250 or 1.25"),
        (
            "1;0;t;37.5 / 1;0;p;1,250",
            "line 3, .*line 2, column value has a decimal point",
        ),
        (
            "1;0,5;t;37 / 1;1;p;1.250",
            "line 3, .*line 2, column time has a decimal comma",
        ),
    ],
)
def test_mixed_decimal_marks(tmp_path, monkeypatch, block_bytes, rows, message):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", block_bytes)
    lines = [HEADER.replace(",", ";"), *rows.split(" / ")]
    (tmp_path / "e.csv").write_text("\n".join(lines))
    with pytest.raises(InputError, match=message):
        stays_of(tmp_path / "e.csv")


def test_times_that_change_their_form_between_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 4)
    (tmp_path / "e.csv").write_text(f"{HEADER}\n1,0,t,37\n1,2024-01-01,t,37\n")
    with pytest.raises(InputError, match="line 3: .* from numbers to timestamps"):
        stays_of(tmp_path / "e.csv")


@pytest.mark.parametrize("encoding", ["cp1252", "cp1251", "utf-16"])
def test_text_that_is_not_utf_8_is_read_once_its_encoding_is_named(tmp_path, encoding):
    name = "пульс" if encoding == "cp1251" else "Température"
    (tmp_path / "e.csv").write_text(f"{HEADER}\n1,0,{name},37\n", encoding)
    with pytest.raises(InputError, match="e.csv is not UTF-8 text.*--encoding"):
        load(tmp_path / "e.csv")
    assert load(tmp_path / "e.csv", encoding=encoding).series.variables == [name]
    with pytest.raises(InputError, match="There is no encoding 'ansi-ish'"):
        load(tmp_path / "e.csv", encoding="ansi-ish")


@pytest.mark.parametrize(
    "times",
    [
        [datetime.date(2024, 2, 28), datetime.date(2024, 3, 1)],
        [datetime.timedelta(0), datetime.timedelta(2)],
        pd.array([0, 48], "Int64"),
    ],
)
def test_other_types_of_time(tmp_path, times):
    frame = pd.DataFrame({"id": 1, "time": times, "variable": "t", "value": [1, 2]})
    frame.to_parquet(tmp_path / "e.parquet")
    frame.to_csv(tmp_path / "e.csv")
    frames = frame, frame.astype(object), frame.astype("category")
    for table in (*tmp_path.iterdir(), *frames):
        np.testing.assert_equal(
            stays_of(table, step=24), {"1": [[1, 1], [1, 0], [2, 1]]}
        )


@pytest.mark.parametrize(
    ("column", "cells", "message"),
    [
        ("id", np.array([2.0**53, 1]), "id has been rounded"),
        ("id", np.array([30_000_001, 1], "float32"), "id has been rounded"),
        ("value", pd.to_timedelta([1, 2], unit="h"), "not a time"),
        ("time", [True, False], "neither hours"),
    ],
)
def test_types_that_would_be_misread(column, cells, message):
    frame = pd.DataFrame({"id": [1, 2], "time": 0, "variable": "t", "value": 1})
    with pytest.raises(InputError, match=f"row 0, .*{message}"):
        stays_of(frame.assign(**{column: cells}))


def test_long_sparse_stays_are_not_laid_out():
    rows = [
        (i, hour, f"v{i % 20}", 1 + hour) for i in range(200) for hour in (0, 19999)
    ]
    events = pd.DataFrame(rows, columns=HEADER.split(","))
    labels = pd.DataFrame({"id": range(200), "y": np.arange(200) % 2})
    tracemalloc.start()
    cohort = Cohort.from_table(events, labels, step=1)
    windows = last_windows(cohort.test.series, 3)
    digest, pooled = cohort.fingerprint(), Sample.of(cohort).series
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20
    np.testing.assert_equal(windows.sum(axis=-1), [[1, 1, 20001]] * 30)
    np.testing.assert_equal(cohort.test.series[4][-3:], windows[4])
    np.testing.assert_equal(pooled[174][-3:], windows[4])
    assert Cohort.from_table(events[::-1], labels, step=1).fingerprint() == digest
    other = Cohort.from_table(events.assign(value=1), labels, step=1)
    assert other.fingerprint() != digest
