"""Tables as hospitals have them: own names, units, wide forms, laboratories' cells."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from keras_caps.experiments import Cohort, InputError, predict_labels, train_phenotyping
from keras_caps_cli.main import main
from tests.own_tables import by_id, load, stays_of, table
from tests.planted_stays import planted_tables

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
WITH_UNITS = "id,time,variable,value,unit"


@pytest.fixture(scope="module")
def tables():
    events, labels = planted_tables(120)
    return events, labels[["id", "patient", "death"]]


def as_wide(events):
    timed = events.dropna().pivot(
        index=["id", "time"], columns="variable", values="value"
    )
    static = events[events["time"].isna()].pivot(
        index="id", columns="variable", values="value"
    )
    return timed.reset_index(), static.reset_index()


def test_every_shape_of_the_tables_gives_one_cohort(tables, tmp_path):
    events, labels = tables
    expected = Cohort.from_table(events, labels).fingerprint()
    wide, static = as_wide(events)
    events[:900].to_csv(tmp_path / "a.csv")
    events[900:].astype({"value": str}).to_parquet(tmp_path / "b.parquet")
    labels.to_csv(tmp_path / "l.csv")
    wide.to_csv(tmp_path / "wide.csv", sep=";")
    own = {"id": "Stay No", "time": "Min", "variable": "item", "value": "result"}
    in_minutes = events.assign(time=events["time"] * 60).rename(columns=own)
    own_labels = labels.rename(columns={"id": "Stay No", "patient": "who"})
    for given, given_labels, options in [
        ([tmp_path / "a.csv", tmp_path / "b.parquet"], tmp_path / "l.csv", {}),
        (events, pd.read_csv(tmp_path / "l.csv"), {}),  # It has `Unnamed: 0`.
        (pa.table(events.astype({"value": str})), pa.table(labels), {}),
        (
            events.set_index(["id", "time"]),
            labels.set_index("id").rename_axis(None),
            {},
        ),
        (events, labels.rename(columns={"patient": "subject_id"}), {}),
        ([wide, events[events["time"].isna()]], labels, {}),
        (tmp_path / "wide.csv", labels.merge(static), {"covariates": ["age", "ward"]}),
        (
            in_minutes,
            own_labels,
            {"columns": own | {"patient": "who"}, "time_unit": "minutes"},
        ),
    ]:
        assert (
            Cohort.from_table(given, given_labels, **options).fingerprint() == expected
        )


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (
            lambda t: t.rename(columns={"id": "stay_id"}),
            {},
            "only 'stay_id'.*--columns id=",
        ),
        (lambda t: t.assign(death=1), {}, "'death' may be no measurement.*--variables"),
        (
            lambda t: t.assign(hadm_id=1, outtime=3),
            {},
            "'hadm_id', 'outtime' may be no",
        ),
        (
            lambda t: t.melt(["id", "time"], var_name="label", value_name="valuenum"),
            {},
            "long",
        ),
        (lambda t: t, {"variables": ["pulse", "pluse"]}, "no 'pluse'"),
        (lambda t: t, {"columns": {"unit": "uom"}}, "no column 'uom'"),
        (lambda t: t, {"columns": {"stay": "id"}}, "'stay' is no role"),
        (lambda t: t, {"outcomes": ["dead"]}, "no column 'dead' to read as an outcome"),
        (lambda t: t, {"outcomes": "death", "covariates": "death"}, "for another use"),
        (
            lambda t: t.assign(time=t["time"] * 60),
            {"window": 24},
            "hours.*--time-unit min",
        ),
        (
            lambda t: t.to_numpy(),
            {},
            "must be a data frame, an Arrow table, or the path",
        ),
    ],
)
def test_what_is_doubtful_is_refused_with_the_argument_that_settles_it(
    tables, change, options, message
):
    with pytest.raises(InputError, match=message):
        Cohort.from_table(change(as_wide(tables[0])[0]), tables[1], **options)


def test_age_and_sex_in_the_labels_are_inputs(tables, capsys):
    events, labels = tables[0].query("variable != 'age'"), tables[1]
    labels = labels.assign(age=np.arange(120) / 2 + 30, sex=np.arange(120) % 2)
    cohort = Cohort.from_table(events, labels)
    assert cohort.label_names == ["death"] and {*cohort.demographics} == {"age", "sex"}
    assert by_id(cohort)["stay-0-0003"][-1, cohort.demographics["age"]] == 31.5
    assert "reads 'age', 'sex' from the labels" in capsys.readouterr().err
    asked = Cohort.from_table(events, labels, outcomes=["age"], existing_scores=["sex"])
    assert asked.label_names == ["age"] and not asked.demographics
    assert asked.stays["score:sex"]["stay-0-0003"] == 1


@pytest.mark.parametrize("cells", [("Y", None), (1, -1)])
def test_a_label_without_a_non_case_is_refused(tables, tmp_path, cells):
    cohort = Cohort.from_table(tables[0], tables[1].assign(death=list(cells) * 60))
    with pytest.raises(InputError, match="No training stay is a non-case of 'death'"):
        train_phenotyping(cohort, tmp_path)


def test_a_variable_in_two_units_is_two_variables():
    rows = "1,0,crea,1.0,mg/dL / 1,1,crea,88,µmol/L / 1,2,crea,1.1,MG/DL / 1,0,t,37,C"
    series = load(table(f"{rows} / 1,1,t,38,C / 1,2,t,39,", WITH_UNITS)).series
    assert series.variables == ["crea [MG/DL]", "crea [µmol/L]", "t"]
    np.testing.assert_allclose(series[0][-1, :3], [1.1, 88, 39])


def test_a_column_of_wards_is_not_taken_for_units(tables):
    events = tables[0].assign(
        unit=np.where(tables[0]["id"] < "stay-0-0060", "ICU", "CCU")
    )
    with pytest.raises(InputError, match="may be wards.*--columns unit="):
        Cohort.from_table(events, tables[1])
    assert (
        "pulse"
        in Cohort.from_table(events, tables[1], columns={"unit": None}).continuous
    )


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["36.5 °C", "37°C", '"38,5 °C"'], {"x": [36.5, 37, 38.5]}),
        (["<0.01", ">= 5", "0.5", "7 H"], {"x": [0.01, 5, 0.5, 7]}),
        (["３６．５", "37"], {"x": [36.5, 37]}),
        (["e\u0301leve\u0301", "élevé"], {"x=élevé": [1, 1]}),
        (["95%", "97 %"], {"x": [95, 97]}),
        (
            ["36 °C", "37 °C", "98 °F", "99 °F"],
            {"x [°C]": [36, 37], "x [°F]": [98, 99]},
        ),
        (["1 None", "2 To pain"], {"x=1 None": [1], "x=2 To pain": [1]}),
        (["1+", "2-5", "1+"], {"x=1+": [1, 1], "x=2-5": [1]}),
        (["", "NULL"], {"x=recorded": [1, 1]}),
    ],
)
def test_a_laboratorys_cells(cells, expected):
    series = load(table(" / ".join(f"1,{n},x,{c}" for n, c in enumerate(cells)))).series
    _, channel, value = series.measured(0)
    found = {name: value[channel == i] for i, name in enumerate(series.variables)}
    np.testing.assert_equal(found, {k: np.float32(v) for k, v in expected.items()})


def test_words_among_numbers_are_left_out_and_counted():
    cells = ["4.1", "haemolysed", "-", "4.3", "4.4"]
    events = table(" / ".join(f"1,{n},k,{cell}" for n, cell in enumerate(cells)))
    with pytest.warns(UserWarning, match="2 event.* with a word .*: 'k'"):
        found = load(events)
    assert found.series.variables == ["k"]
    assert found.account == {"Events with a word where others have a number": 2}
    with pytest.warns(UserWarning):
        assert stays_of(events)["1"][:, 1].tolist() == [1, 0, 0, 1, 1]


def test_a_model_reads_new_stays_in_its_own_units(tables, tmp_path):
    events, labels = tables
    events = events.assign(unit=events["variable"].map({"temp": "°C"}))
    model = train_phenotyping(
        Cohort.from_table(events, labels), tmp_path, model="logistic"
    ).model
    expected = predict_labels(model, events)
    pd.testing.assert_frame_equal(
        predict_labels(model, events.drop(columns="unit")), expected
    )
    with pytest.raises(InputError, match=r"knows nothing of 'temp \[°F\]'"):
        predict_labels(model, events.replace("°C", "°F"))


@pytest.mark.usefixtures("few_trees")
def test_the_command_takes_a_wide_table_with_a_hospitals_own_names(
    tables, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    wide, static = as_wide(tables[0])
    wide = wide.assign(time=wide["time"] * 60, nurse_id=7)
    wide.rename(columns={"id": "Fall", "time": "Minute", "temp": "Körper"}).to_csv(
        "wide.csv", encoding="cp1252"
    )
    labels = tables[1].merge(static).assign(saps=np.arange(120), remark="none")
    labels.rename(columns={"id": "Fall", "patient": "Person"}).to_csv("labels.csv")
    main(
        [
            "phenotyping",
            "--events",
            "wide.csv",
            "--labels",
            "labels.csv",
            "--encoding",
            "cp1252",
            "--window",
            "11",
            "--columns",
            "id=Fall",
            "time=Minute",
            "patient=Person",
            "--time-unit",
            "minutes",
            "--model",
            "logistic",
            "--variables",
            "lactate",
            "Körper",
            "--outcomes",
            "death",
            "--covariates",
            "age",
            "ward",
            "--existing-scores",
            "saps",
            "--out",
            "run",
        ]
    )
    with pytest.raises(SystemExit, match="reads 'age', 'ward' from the labels"):
        main(["predict", "run", "wide.csv", "--encoding", "cp1252"])
    main(
        ["predict", "run", "wide.csv", "--encoding", "cp1252", "--labels", "labels.csv"]
    )
    risks = pd.read_csv("predictions.csv")["death"]
    assert (
        risks[labels["death"] == "yes"].mean()
        > risks[labels["death"] == "no"].mean() + 0.2
    )
