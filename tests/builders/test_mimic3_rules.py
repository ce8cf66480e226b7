"""The benchmark's rules and `clean`'s, on made-up rows."""

import numpy as np
import pytest

from tests.builders.made_up import CODES, HEART_RATE, UNLISTED_CODE
from tfds_builders import DataWarning
from tfds_builders.icu.channels import Channels
from tfds_builders.icu.values import Dropped, charted_value

BENCHMARK, CLEAN = Channels(clean=False), Channels(clean=True)
SAME = object()


@pytest.mark.parametrize(
    "item, text, unit, expected, if_clean",
    [
        (115, "Brisk", "", 0, SAME),
        (115, "Abnormal >3 secs", "", 1, SAME),
        (115, "Other/Remarks", "", Dropped.BY_RULE, SAME),
        (51, "120/80", "", 120, SAME),
        (8368, "120/80", "", 80, SAME),
        (51, "-5", "", -5, Dropped.IMPOSSIBLE),
        (51, "high", "", Dropped.UNREADABLE, SAME),
        (3420, "40", "%", 0.4, SAME),
        (3420, "0.4", "", 0.004, 0.4),
        (189, ".4", "TORR", 0.4, SAME),
        (807, "7.", "", 7, SAME),
        (807, "1e3", "", Dropped.BY_RULE, SAME),
        (807, "<10", "", Dropped.BY_RULE, SAME),
        (780, "7.4 ", "", Dropped.BY_RULE, SAME),
        (780, "5", "", 5, Dropped.IMPOSSIBLE),
        (646, ".5", "", 50, SAME),
        (646, "1", "", 100, SAME),
        (678, "98.6", "Deg. F", 37, SAME),
        (678, "77", "Deg. F", 77, 25),
        (676, "37", "Deg. C", 37, SAME),
        (3582, "3200", "", 90.7184, SAME),
        (763, "3200", "OZ", 90.7184, SAME),
        (763, "200", "lbs", 90.7184, SAME),
        (226531, "200", "", 90.7184, SAME),
        (1394, "75", "", 190, SAME),
        (226707, "25", "Inch", 64, SAME),
        (226730, "170.5", "cm", 170.5, SAME),
        (211, "NULL", "", Dropped.MISSING, SAME),
        (211, "inf", "", Dropped.UNREADABLE, SAME),
        (211, "1e300", "", Dropped.UNREADABLE, SAME),
        (211, "900", "", 900, Dropped.IMPOSSIBLE),
        (220739, "None", "", 4, 0),
        (184, "1 No Response", "", 2, 0),
        (184, "closed", "", Dropped.UNREADABLE, SAME),
        (198, "15.0", "", 4, 12),
    ],
)
def test_value(item, text, unit, expected, if_clean):
    if_clean = expected if if_clean is SAME else if_clean
    assert charted_value(item, text, unit, BENCHMARK) == pytest.approx(expected)
    assert charted_value(item, text, unit, CLEAN) == pytest.approx(if_clean)


def test_steps_take_the_latest_value_and_carry_it_forward(database):
    stay = database.stay(9, hours=6)
    for hours, value in [(-0.1, 1), (1.5, 2), (2, 3), (2.001, 4), (6, 5), (6.1, 6)]:
        database.chart(stay, hours, HEART_RATE, value)
    series = database.series(9)
    assert series["Heart Rate"].tolist() == [86, 3, 4, 4, 4, 5]
    assert series["mask->Heart Rate"].tolist() == [0, 1, 1, 0, 0, 1]
    assert series["Glascow coma scale total->15"].all()


def test_ties_go_by_text_in_the_benchmark_and_by_number_in_clean(database):
    stay = database.stay(9)
    for item in (HEART_RATE, 51):
        database.chart(stay, 0, item, "99")
        database.chart(stay, 0, item, "100")
    columns = ["Heart Rate", "Systolic blood pressure"]
    assert database.series(9)[columns].iloc[0].tolist() == [99, 100]
    assert database.series(9, config="clean")[columns].iloc[0].tolist() == [100, 100]


def test_clean_gives_each_answer_one_channel(database):
    stay = database.stay(9)
    database.chart(stay, 0.5, 184, "2 To pain")
    database.chart(stay, 1.5, 220739, "To Pain ")
    series = database.series(9, config="clean")
    assert series.shape[1] == 60
    assert series["Glascow coma scale eye opening->2 To pain"].all()
    assert series["mask->Glascow coma scale eye opening"].tolist()[:3] == [1, 1, 0]


def test_another_admissions_event_counts_only_up_to_outtime(database):
    # LOS runs an hour past OUTTIME.
    first, second = database.stay(9, hours=2, LOS=0.125), database.stay(9, start=500)
    database.chart(second, 500.5, HEART_RATE, "60")
    database.chart(second, 0.5, HEART_RATE, "61")
    database.chart(first, 2.5, 51, "130")
    database.chart(second, 2.5, HEART_RATE, "62")  # Shares a moment with the stay's.
    database.chart(second, 2.75, HEART_RATE, "63")
    series = database.series(9)
    assert series["Heart Rate"].tolist() == [61, 61, 62]
    assert series["Systolic blood pressure"].tolist() == [118, 118, 130]


def test_cohort_rules_and_their_account(database):
    stays = [
        database.stay(10, age=300),
        database.stay(11, age=18),
        database.stay(12, age=17.999),
        database.stay(13, LAST_WARDID=6),
        database.stay(14, LAST_CAREUNIT="SICU"),
        database.stay(15, HADM_ID=900),
        database.stay(15, start=10, HADM_ID=900),
        database.stay(16, HADM_ID=901),
        database.stay(16, start=10, HADM_ID=901, LAST_WARDID=6),
        database.stay(17, start=-900, OUTTIME="", LOS=""),
        database.stay(17),
        database.stay(18, codes=["", "99999"]),
        database.stay(19),
    ]
    del database.patients[19]
    for stay in stays:
        database.chart(stay, 1, HEART_RATE, "80")
    database.stay(20)  # A patient with no events.
    got, account = database.build()
    kept = ["1_episode1", "10_episode1", "11_episode1", "16_episode1", "17_episode2"]
    assert {name: example["split"] for name, example in got.items()} == {
        **{f"{name}_timeseries.csv": "train" for name in kept},
        "2_episode1_timeseries.csv": "validation",
        "3_episode1_timeseries.csv": "test",
    }
    assert account["stays"] == {
        "read": 17,
        "removed: moved between wards or units": 3,
        "removed: not in ADMISSIONS or PATIENTS": 1,
        "removed: several stays in one admission": 2,
        "removed: under 18": 1,
        "removed: no length of stay": 1,
        "removed: no diagnosis": 1,
        "removed: no observation": 1,
        "kept": 7,
    }


def test_every_event_is_accounted_for(database):
    stay = database.stay(9)
    database.chart(stay, 1, HEART_RATE, "90", ICUSTAY_ID="")
    database.chart(stay, 1, HEART_RATE, "80")
    database.chart(stay, 2, 999, "1")
    database.chart(stay, 2, HEART_RATE, "1", HADM_ID="")
    database.chart(stay, 2, HEART_RATE, "1", SUBJECT_ID=1)
    database.chart(stay, 2, HEART_RATE, "1", ICUSTAY_ID=777)
    database.chart(stay, 2, HEART_RATE, "")
    database.chart(stay, 2, 807, "NEG")
    database.chart(stay, 2, HEART_RATE, "see note")
    database.chart(stay, 99, HEART_RATE, "1")
    with pytest.warns(DataWarning, match="were dropped: 1"):
        got, account = database.build()
    assert account["events"] == {
        "read": 14,
        "dropped: not one of the 17 variables": 1,
        "dropped: no HADM_ID": 1,
        "dropped: admission outside the cohort": 1,
        "dropped: another ICU stay": 1,
        "dropped: no value": 1,
        "dropped: text that the benchmark's rules drop": 1,
        "dropped: a value that would crash the benchmark": 1,
        "dropped: physiologically impossible": 0,
        "dropped: a greater value has the same time": 1,
        "dropped: not during a stay that is kept": 1,
        "kept": 5,
    }
    assert (got["9_episode1_timeseries.csv"]["series"][:, 50] == 90).all()
    assert account["observed"]["Glucose"] == {"stays": 1 / 4, "hours": 1 / 20}


def test_labels_need_the_dictionary_in_the_benchmark_only(database):
    stay = database.stay(9, codes=[CODES[3], CODES[7], "V100", UNLISTED_CODE])
    database.chart(stay, 1, HEART_RATE, "80")
    for config, expected in {"benchmark": [3, 7], "clean": [3, 7, 24]}.items():
        got, account = database.build(config)
        labels = got["9_episode1_timeseries.csv"]["labels"]
        assert np.flatnonzero(labels).tolist() == expected
    frequencies = account["label_frequencies"]["Shock"]
    assert frequencies == {"train": 0.5, "validation": 0, "test": 0}


def test_event_table_without_values_is_warned_of(database):
    database.labs[0]["VALUE"] = ""
    with pytest.warns(DataWarning, match="No row of .*LABEVENTS.csv has a usable"):
        database.build()


def test_blanked_none_is_warned_of(database):
    stay = database.stay(9)
    database.chart(stay, 1, 220739, "To Pain")
    database.chart(stay, 2, 220739, "")
    with pytest.warns(DataWarning, match="CHARTEVENTS.*never `None`"):
        _, account = database.build()
    assert "keep_default_na" in account["warnings"][0]
    database.chart(stay, 3, 220739, "None")
    assert database.build()[1]["warnings"] == []
