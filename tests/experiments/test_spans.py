"""A stay's series covers its span, and nothing from after its prediction time."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_predict

from keras_caps.experiments import (
    Cohort,
    InputError,
    load_cohort,
    predict_labels,
    train_phenotyping,
)
from keras_caps.experiments.clinical.data.windows import last_windows
from keras_caps.experiments.clinical.report.sample import Sample
from keras_caps_cli.main import main
from tests.own_tables import by_id, stays_of, table

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SILENT = "Stays with a record that stops before the prediction time"
THREE = pd.DataFrame({"id": [1, 2, 3], "y": [0, 1, 0]})


def noise(ends, seed=0, regular=True):
    """A pulse of pure noise about every 2 hours, until each stay's end."""
    random = np.random.default_rng(seed)
    gaps = (
        np.full((len(ends), 70), 2.0)
        if regular
        else random.exponential(2, (len(ends), 70))
    )
    hours = gaps.cumsum(axis=1) - gaps[:, :1]
    stay, _ = within = np.nonzero(hours <= np.asarray(ends)[:, None])
    events = {"id": stay, "time": hours[within], "variable": "pulse"}
    return pd.DataFrame(events | {"value": random.normal(80, 10, len(stay))})


def leak(cohort):
    """The cross-validated AUROC of a regression on how each series ends."""
    sample = Sample.of(cohort)
    masks = [series[:, 1] for series in sample.series]
    x = [(len(m), m.sum(), m[::-1].argmax(), m[-6:].sum()) for m in masks]
    y = sample.labels[:, 0]
    model = LogisticRegression(max_iter=1000)
    return roc_auc_score(y, cross_val_predict(model, x, y, method="decision_function"))


@pytest.mark.parametrize("regular", [True, False], ids=["regular", "irregular"])
@pytest.mark.parametrize("form", ["window", "prediction_time", "cut", "end_time"])
@pytest.mark.parametrize(
    ("cases_end", "others_end"),
    [((4, 70), (60, 60)), ((4, 70), (40, 120)), ((60, 90), (4, 70))],
    ids=["cases end early", "both vary", "cases stay on"],
)
def test_noise_scores_at_chance_however_the_length_depends_on_the_outcome(
    cases_end, others_end, form, regular
):
    random = np.random.default_rng(1)
    is_case = random.random(1500) < 0.5
    ends = np.where(
        is_case, random.uniform(*cases_end, 1500), random.uniform(*others_end, 1500)
    )
    events, labels = (
        noise(ends, 2, regular),
        pd.DataFrame({"id": range(1500), "y": is_case}),
    )
    if form in ("cut", "end_time"):
        events = events[events["time"] <= 48]
    assert leak(Cohort.from_table(events, labels)) > 0.65
    if form in ("prediction_time", "end_time"):
        labels[form] = ends if form == "end_time" else 48
    cohort = Cohort.from_table(
        events, labels, window=None if form == "prediction_time" else 48
    )
    assert abs(leak(cohort) - 0.5) < 0.06
    assert len(cohort.stays) > 0.85 * (ends >= 48).sum()
    assert (
        len(cohort.stays) + sum(n for k, n in cohort.account.items() if "Stays" in k)
        == 1500
    )


@pytest.fixture(scope="module")
def ward():
    """Survivors run to hour 60, and so do a few of those who die."""
    random = np.random.default_rng(0)
    died = np.arange(600) % 2 == 0
    ends = np.where(died & (np.arange(600) % 6 > 0), random.uniform(4, 40, 600), 60)
    return noise(ends), pd.DataFrame({"id": range(600), "death": died}), ends


@pytest.fixture(scope="module")
def model(ward, tmp_path_factory):
    cohort, out = (
        Cohort.from_table(*ward[:2], window=48),
        tmp_path_factory.mktemp("run"),
    )
    return train_phenotyping(cohort, out, model="logistic", verbose=False).model


def test_a_model_scores_only_the_stays_that_are_at_risk(ward, model):
    events, labels = noise(ward[2], seed=9), ward[1]
    with pytest.warns(UserWarning, match="No score for 200 stay.* record that stops"):
        risks = predict_labels(model, events).sort_index()["death"]
    assert risks.notna().tolist() == (ward[2] == 60).tolist()
    assert (
        abs(roc_auc_score(labels["death"][risks.notna()], risks.dropna()) - 0.5) < 0.1
    )
    with pytest.warns(UserWarning, match="No score for 1 stay"):
        assert predict_labels(model, noise([6]))["death"].isna().all()
    with pytest.warns(UserWarning, match="before the end of the model's window"):
        predict_labels(model, noise([60]), labels=table("0,6", "id,prediction_time"))
    # This record was cut just before the measurement of hour 48.
    assert predict_labels(model, noise([47]))["death"].notna().all()


def test_a_study_whose_cases_all_end_early_is_refused(ward, tmp_path):
    events, labels, ends = ward
    cohort = Cohort.from_table(events, labels.assign(death=ends < 48), window=48)
    assert cohort.account[SILENT] == 200 and len(cohort.stays) == 400
    with pytest.raises(
        InputError, match="No training stay is a case.* 200 with a record"
    ):
        train_phenotyping(cohort, tmp_path)


@pytest.mark.parametrize("cut", [48, 47, 8])
def test_a_table_that_was_cut_beforehand_keeps_its_stays(cut):
    labels = pd.DataFrame({"id": range(30), "y": np.arange(30) % 2})
    cohort = Cohort.from_table(noise([cut] * 30), labels, window=48)
    assert not cohort.account
    assert [len(series) for series in by_id(cohort).values()] == [49] * 30


def test_the_terminal_says_that_whole_stays_were_read(ward, capsys):
    Cohort.from_table(*ward[:2])
    assert "Whole stays were read" in capsys.readouterr().err
    Cohort.from_table(*ward[:2], window=48)
    said = capsys.readouterr().err
    assert "Whole stays" not in said and "200 with a record that stops" in said


EVENT = st.tuples(
    st.integers(1, 3),
    st.floats(0.001, 90),
    st.sampled_from(["pulse", "rhythm", "new"]),
    st.sampled_from(["7", "1e6", "<0.01", "haemolysed", "AF", "98 °F"]),
)


@given(st.lists(EVENT, max_size=20), st.booleans())
def test_no_event_after_the_prediction_time_changes_a_series(later, by_window):
    rows = [(s, h, "pulse", str(70 + s * h)) for s in (1, 2, 3) for h in (0, 5, 9, 99)]
    rows += [(1, 3, "rhythm", "sinus"), (2, None, "age", "50")]
    labels = THREE if by_window else THREE.assign(prediction_time=6)
    found = []
    for extra in [], [(stay, 6 + hours, *rest) for stay, hours, *rest in later]:
        events = pd.DataFrame(rows + extra, columns=["id", "time", "variable", "value"])
        cohort = Cohort.from_table(events, labels, window=6 if by_window else None)
        found.append((cohort.channel_names, by_id(cohort)))
    np.testing.assert_equal(*found)


def test_a_series_ends_at_its_prediction_time_even_if_all_it_carries_is_zero():
    events = table("1,0,pain,0 / 2,0,pain,3 / 2,24,pain,4 / 3,0,pain,3 / 3,24,pain,4")
    labels = THREE.assign(prediction_time=[5, 24, 2400], end_time=3000)
    series = by_id(Cohort.from_table(events, labels, step=1))
    assert {name: len(one) for name, one in series.items()} == {
        "1": 6,
        "2": 25,
        "3": 2401,
    }
    np.testing.assert_allclose(series["1"], [[0, 1]] + [[0, 0]] * 5, atol=1e-20)


@pytest.mark.parametrize(("window", "step", "steps"), [(72, 1, 73), (720, 4, 181)])
def test_the_model_reads_the_whole_span(tmp_path, window, step, steps):
    """The first lactate decides the label, and a later one hides it from a carry."""
    ill = np.arange(200) % 2
    rows = [(s, h, "pulse", 80) for s in range(200) for h in range(0, window + 1, 12)]
    rows += [(s, 0, "lactate", 1 + 4 * ill[s] + s / 999) for s in range(200)]
    rows += [(s, 8, "lactate", 2) for s in range(200)]
    events = pd.DataFrame(rows, columns=["id", "time", "variable", "value"])
    cohort = Cohort.from_table(
        events, pd.DataFrame({"id": range(200), "ill": ill}), window=window
    )
    assert (cohort.source["step"], cohort.steps) == (step, steps)
    if window == 72:
        run = train_phenotyping(cohort, tmp_path, model="logistic", verbose=False)
        assert run.metrics["test"]["labels"]["ill"]["auroc"] == 1


def test_a_datasets_early_values_reach_the_steps_that_are_read():
    whole, cropped = (load_cohort(stays=30, steps=steps) for steps in (None, 4))
    expected = last_windows(whole.train.series, 4, whole.carried)
    np.testing.assert_equal(
        last_windows(cropped.train.series, 4, cropped.carried), expected
    )
    earlier = cropped.with_reading(2)
    without = last_windows(earlier.train.series, 4, earlier.carried)
    np.testing.assert_equal(without, last_windows(whole.train.series, 4))
    assert (expected != without).any()


def test_a_date_and_a_time_of_day_are_joined():
    rows = "1,2024-01-13,08:00,t,1 / 1,2024-01-15,08:00,t,3 / 1,14.01.2024,8:00 PM,t,2"
    events = table(rows, "id,date,time,variable,value")
    np.testing.assert_equal(stays_of(events, step=12)["1"][:, 0], [1, 1, 1, 2, 3])
    np.testing.assert_equal(stays_of(events, step=12, window=24)["1"][:, 0], [1, 1, 1])
    with pytest.raises(InputError, match="row 0, column time: .*--columns date="):
        stays_of(events.assign(time=8))
    named = events.rename(columns={"date": "Chart day"})
    with pytest.raises(InputError, match="times of day.*--columns date=Chart day"):
        stays_of(named)
    assert len(stays_of(named, columns={"date": "Chart day"})["1"]) == 49


@pytest.mark.parametrize(
    ("prediction", "is_known"),
    [("2024-01-14 01:00", False), ("2024-01-14", False), ("2024-01-15 00:00", True)],
)
def test_what_has_only_a_date_is_known_from_the_end_of_that_day(prediction, is_known):
    rows = [f"{s},2024-01-{day} 20:00,t,37" for s in (1, 2, 3) for day in (13, 15)]
    events = table(" / ".join([*rows, "1,2024-01-14,intubated,1"]))
    cohort = Cohort.from_table(events, THREE.assign(prediction_time=prediction))
    assert ("intubated" in cohort.continuous) == is_known


def test_among_events_that_have_only_dates_a_date_takes_in_its_own_day():
    events = table(
        " / ".join(f"{s},2024-01-{d},t,{d}" for s in (1, 2, 3) for d in (13, 14, 15))
    )
    cohort = Cohort.from_table(
        events, THREE.assign(prediction_time="2024-01-14"), step=24
    )
    assert by_id(cohort)["1"][:, 0].tolist() == [13, 14]


def test_values_that_have_lost_their_time_are_left_out():
    rows = [f"{s},{hour},pulse,80" for s in (1, 2, 3) for hour in (0, 4, 30)]
    events = table(" / ".join([*rows, "1,30,lactate,9 / 2,,lactate,8 / 2,,age,50"]))
    with pytest.warns(UserWarning, match="1 event.* without a time.*'lactate'"):
        cohort = Cohort.from_table(events, THREE, window=4)
    assert list(cohort.continuous) == ["age", "pulse"]


def test_a_model_needs_the_prediction_time_that_it_was_trained_with(ward, tmp_path):
    events, labels, _ = ward
    cohort = Cohort.from_table(events, labels.assign(prediction_time=4))
    model = train_phenotyping(cohort, tmp_path / "run", model="logistic").model
    new, times = noise([60] * 3), table("0,4 / 1,4 / 2,4", "id,prediction_time")
    with pytest.raises(InputError, match="trained with a prediction time.*already-cut"):
        predict_labels(model, new)
    with pytest.raises(InputError, match="`already_cut` .* either given here"):
        predict_labels(model, new, labels=times, already_cut=True)
    expected = predict_labels(model, new, labels=times)
    new[new["time"] <= 4].to_csv(tmp_path / "cut.csv")
    words = [
        "predict",
        tmp_path / "run",
        tmp_path / "cut.csv",
        "--out",
        tmp_path / "o.csv",
    ]
    with pytest.raises(SystemExit, match="trained with a prediction time"):
        main(list(map(str, words)))
    main([*map(str, words), "--already-cut"])
    np.testing.assert_allclose(
        pd.read_csv(tmp_path / "o.csv", index_col=0), expected, 1e-5
    )

    lost = pd.concat([new, table("0,,pulse,200")])
    with pytest.warns(UserWarning, match="without a time"):
        np.testing.assert_allclose(predict_labels(model, lost, labels=times), expected)
    with pytest.warns(UserWarning, match="No score for 3 stay.* record that stops"):
        predict_labels(model, new, labels=times.assign(prediction_time=2400))
