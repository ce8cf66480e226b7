"""What a model keeps of its training data describes no fewer than 10 patients."""

import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_caps.experiments import Cohort, InputError, predict_labels, train_phenotyping
from keras_caps.models.pooled_quantiles import pooled_quantiles
from tests.planted_stays import planted_tables

LEVELS = np.linspace(0, 1, 21)


@given(st.integers(0, 2**16), st.integers(1, 9), st.integers(1, 40), st.floats(-4, 4))
def test_a_value_of_nine_patients_is_no_quantile(seed, planted, repeats, value):
    random = np.random.default_rng(seed)
    patients = np.append(
        random.integers(0, 40, 300), np.arange(planted).repeat(repeats)
    )
    values = np.append(random.normal(size=300), np.full(planted * repeats, value))
    found = pooled_quantiles(values, patients, LEVELS)
    assert len(found) > 2 and not np.isin(found, values).any()


def test_they_lie_near_the_plain_quantiles_and_keep_a_common_value():
    values = np.random.default_rng(0).uniform(size=5000)
    np.testing.assert_allclose(
        pooled_quantiles(values, None, LEVELS), LEVELS, atol=0.02
    )
    plain = np.quantile(values, LEVELS, method="nearest")
    np.testing.assert_equal(pooled_quantiles(values, None, LEVELS, 1), plain)
    assert {3, 15} <= {*pooled_quantiles(np.repeat([3.0, 15.0], 50), None, LEVELS)}
    assert not len(pooled_quantiles(values, np.arange(5000) % 9, LEVELS))


@pytest.mark.filterwarnings("ignore:Left out", "ignore:.*far outside")
def test_a_model_holds_nothing_that_was_planted_in_nine_patients(tmp_path):
    events, labels = planted_tables(160)
    nine, secret = labels["id"][:18], 98765.4296875
    events.loc[events["id"].isin(nine) & (events["variable"] == "pulse"), "value"] = (
        secret
    )
    planted = [
        {"variable": "Huntington", "value": 1},
        {"variable": "ward", "value": "Prison"},
    ]
    parts = [pd.DataFrame({"id": nine, "time": np.nan} | row) for row in planted]
    notes = {
        "id": labels["id"],
        "time": 1,
        "variable": "note",
        "value": "Mrs " + labels["id"],
    }
    events = pd.concat([events, *parts, pd.DataFrame(notes)])
    costs = np.random.default_rng(0).uniform(1e3, 9e3, 160).astype("float32")
    labels.loc[:17, "next"] = "Hospice"
    with pytest.warns(UserWarning, match="'next' counts as unknown in 18 stay"):
        cohort = Cohort.from_table(events, labels.assign(days=costs))
    model = train_phenotyping(cohort, tmp_path, model="logistic", verbose=False).model

    with zipfile.ZipFile(tmp_path / "model.keras") as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    secrets = [b"Hospice", b"Huntington", b"Prison", b"Mrs", b"stay-0"]
    for value in (secret, *costs):
        secrets += [np.float32(value).tobytes(), repr(float(value)).encode()]
    assert [one for one in secrets if one in content] == []
    # The training table still scores, though the model cannot name its rare variables.
    assert predict_labels(model, events)["death"][18:].notna().all()


def test_too_few_patients_give_no_model(tmp_path):
    events, labels = planted_tables(18)
    with pytest.raises(InputError, match="7 training patients"):
        train_phenotyping(Cohort.from_table(events, labels), tmp_path)
