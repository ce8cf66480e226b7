import numpy as np
import pandas as pd
import pytest

from keras_caps.experiments import Cohort, InputError

ONES = np.ones((6, 4, 2))
LABELS = pd.DataFrame(
    {"id": [3, 1, 2], "ill": [1, 0, None], "split": ["test", "train", "validation"]}
)
EVENTS = pd.DataFrame(
    [
        (1, 0.0, "hr", 80),
        (1, 0.5, "hr", 90),
        (1, 2.0, "temp", 37),
        (1, 3.0, "temp", None),
        (2, 0.0, "hr", 70),
        (3, 0.0, "hr", 60),
    ],
    columns=["id", "time", "variable", "value"],
)
KNOWN = LABELS.assign(ill=[1, 0, 0])
HOURS = pd.to_timedelta(EVENTS["time"], "h")
STAMPS = pd.Timestamp("2024-01-31 23:40") + HOURS


@pytest.mark.parametrize(
    "events",
    [
        EVENTS,
        EVENTS.iloc[::-1, ::-1].rename(columns=lambda name: f" {name.upper()}"),
        EVENTS.astype({"id": float, "variable": "category"}),
        EVENTS.assign(time=EVENTS["time"].astype(str)),
        EVENTS.assign(time=HOURS),
        EVENTS.assign(time=STAMPS),
        EVENTS.assign(time=STAMPS.astype(str)),
    ],
)
def test_table_becomes_carried_values_and_masks(events):
    cohort = Cohort.from_table(events, KNOWN)
    assert cohort.channel_names == ["hr", "temp", "mask->hr", "mask->temp"]
    assert cohort.continuous == {"hr": (0, 2), "temp": (1, 3)}
    expected = [[85, 0, 1, 0], [85, 0, 0, 0], [85, 37, 0, 1]]
    np.testing.assert_equal(cohort.train.series[0], expected)
    assert cohort.label_names == ["ill"]
    assert (cohort.test.series[0][0, 0], cohort.test.labels[0, 0]) == (60, 1)


@pytest.mark.parametrize(
    ("events", "labels", "message"),
    [
        (EVENTS.drop(columns="time"), KNOWN, "no column 'time'.*--columns time=NAME"),
        (EVENTS.iloc[:0], KNOWN, "no rows"),
        (EVENTS.replace({"value": {90: np.inf}}), KNOWN, "row 1,.*not a finite number"),
        (EVENTS.assign(time="01/02/2024"), KNOWN, "row 0,.*date is ambiguous"),
        (EVENTS.assign(time=EVENTS["time"] * 1e9), KNOWN, "Are the times in hours"),
        (EVENTS.replace({"id": {2: None}}), KNOWN, "row 4,.*id is empty"),
        (EVENTS, KNOWN.iloc[:2], "events and no row of labels, such as '2'"),
        (EVENTS.iloc[:5], KNOWN, "labels and no events, such as '3'"),
        (EVENTS, pd.concat([KNOWN] * 25), "^3 id.* more than one row"),
        (EVENTS, KNOWN.drop(columns="id"), "no column 'id'"),
        (EVENTS, KNOWN.assign(ill=["1", "0", "?"]), "stay .2.: .*unlike the"),
        (EVENTS, KNOWN.replace("validation", "dev"), "`splits` must give"),
        (EVENTS, KNOWN.assign(split="test"), "no train stays"),
        (EVENTS, LABELS, "None of the validation labels"),
    ],
)
def test_bad_tables_are_named(events, labels, message):
    with pytest.raises(InputError, match=message):
        Cohort.from_table(events, labels, step=1)


@pytest.mark.parametrize(
    ("series", "labels", "options", "message"),
    [
        (ONES * [1, np.nan], [1] * 6, {}, "stay 0 has nan at step 0 of channel 1"),
        ([*ONES[:5], np.ones((4, 3))], [1] * 6, {}, r"stay 5 must be \[steps, 2\]"),
        (ONES[..., 0], [1] * 6, {}, r"must be \[steps, channels\]"),
        (ONES, [1] * 5, {}, r"must be \[6 stays"),
        (ONES, [2] * 6, {}, "Received: 2 for label 0"),
        (ONES, [1] * 6, {"label_names": ["a", "b"]}, "must be 1 different names"),
        (ONES, [1] * 6, {"continuous": {"hr": (0, 2)}}, "no channel 2"),
        (ONES, [1] * 6, {"primary_label": "death"}, "'death' is not among"),
    ],
)
def test_bad_arrays_are_named(series, labels, options, message):
    with pytest.raises(InputError, match=message):
        Cohort.from_arrays(series, labels, **options)


def test_random_splits_use_every_stay_once_and_follow_the_seed():
    series = np.arange(1.0, 41).reshape(40, 1, 1)
    labels = np.where(np.arange(40) == 0, np.nan, 1)
    cohort, same, other = (
        Cohort.from_arrays(series, labels, seed=s) for s in (0, 0, 1)
    )
    splits = cohort.train, cohort.validation, cohort.test
    assert [len(split.series) for split in splits] == [28, 6, 6]
    assert sorted(x.item() for split in splits for x in split.series) == [*range(1, 41)]
    assert sum((split.labels == -1).sum() for split in splits) == 1
    assert cohort.fingerprint() == same.fingerprint() != other.fingerprint()
