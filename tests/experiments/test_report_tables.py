"""The report's figures, against scikit-learn, SciPy and sums by hand."""

import dataclasses
import itertools
import re

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from keras_caps.experiments.clinical import attribution
from keras_caps.experiments.clinical.data.label_kinds import LabelKinds, as_targets
from keras_caps.experiments.clinical.report import bootstrap, description, markup
from keras_caps.experiments.clinical.report.assessment import EVERYONE, Assessment
from keras_caps.experiments.clinical.report.sample import Sample
from keras_caps.experiments.clinical.report.slope import calibration_slope
from keras_caps.models.score_names import decoded

GENERATOR = np.random.default_rng(0)
LOGITS = GENERATOR.normal(-1, 1.5, 600)
DIED = GENERATOR.logistic(size=600) < 0.6 * LOGITS
RISKS = special.expit(LOGITS)
DAYS = GENERATOR.gamma(2, 3, 600).round()
GUESSES = DAYS + GENERATOR.normal(0, 3, 600)


def assess(rows=slice(None), threshold=None, **facts):
    labels = np.stack([DIED, DAYS], axis=1)[rows]
    sample = Sample(
        *("made up", True, list(np.ones((len(labels), 1, 1))), labels),
        LabelKinds(["died", "days"], {"days": "number"}),
        pd.DataFrame(facts, range(len(labels))),
        *({}, {}, {}, {}, None),
    )
    found = np.stack([RISKS, GUESSES], axis=1)[rows]
    predictions = {"model": found, "worse": found[::-1]}
    return Assessment(sample, np.arange(len(labels)), predictions, {"died": threshold})


def of_model(table, model="model"):
    return table[table["model"] == model].set_index("metric")


def slope(rows):
    return LogisticRegression(C=1e9).fit(LOGITS[rows, None], DIED[rows]).coef_.item()


def test_scores_and_calibration():
    table = assess().performance()
    auroc = metrics.roc_auc_score(DIED, RISKS)
    expected = {
        "auroc": auroc,
        "auprc": metrics.average_precision_score(DIED, RISKS),
        "brier": metrics.brier_score_loss(DIED, RISKS),
        "predicted_over_observed": RISKS.sum() / DIED.sum(),
        "calibration_slope": slope(slice(None)),
        "mae": metrics.mean_absolute_error(DAYS, GUESSES),
        "rmse": metrics.root_mean_squared_error(DAYS, GUESSES),
        "spearman": stats.spearmanr(DAYS, GUESSES).statistic,
    }
    assert of_model(table)["value"].to_dict() == pytest.approx(expected, rel=1e-3)
    lead = auroc - metrics.roc_auc_score(DIED, RISKS[::-1])
    assert of_model(table, "worse").loc["auroc", "lead"] == pytest.approx(lead)


@pytest.mark.parametrize("stays", [60, 600])
def test_the_slopes_interval_is_of_a_new_fit_to_each_resample(stays):
    counts = bootstrap.draw_counts(stays, 1000)
    refitted = [
        LogisticRegression(C=1e9, tol=1e-8)
        .fit(LOGITS[:stays, None], DIED[:stays], weights)
        .coef_.item()
        for weights in counts.T[:200]
    ]
    found = calibration_slope(DIED[:stays] * 1.0, RISKS[:stays], counts)
    np.testing.assert_allclose(found[:200], refitted, atol=1e-3)
    row = of_model(assess(slice(stays)).performance()).loc["calibration_slope"]
    expected = np.percentile(found[1:], [2.5, 97.5])
    np.testing.assert_allclose(row[["low", "high"]].to_numpy(float), expected)


def test_an_existing_score_is_compared_on_the_stays_that_have_it():
    saps = np.where(np.arange(600) % 3, LOGITS + GUESSES / 10, np.nan)
    scores = {"score:SAPS": saps, "score:GCS": -saps, "score:none": np.nan}
    table = assess(**scores).existing_scores().set_index(["score", "model"])
    has = ~np.isnan(saps)
    own, model = (metrics.roc_auc_score(DIED[has], x[has]) for x in (saps, RISKS))
    assert table.loc[("SAPS", "SAPS"), "value"] == pytest.approx(own)
    assert table.loc[("GCS", "GCS, reversed"), "value"] == pytest.approx(own)
    assert np.isnan(table.loc[("none", "none"), "value"])
    row = table.loc[("SAPS", "model")]
    assert (row["stays"], row["lead"]) == (400, pytest.approx(model - own))
    # The two rise together, so a paired interval is narrower than either one's.
    assert row["lead_high"] - row["lead_low"] < 0.8 * (row["high"] - row["low"])


def test_the_flow_adds_up_and_gives_no_small_count_away():
    def flow(account):
        sample = dataclasses.replace(assess().sample, account=account)
        return description.flow(sample).to_numpy().tolist()

    assert flow({"Stays with no labels": 30, "Events without a value": 2}) == [
        ["Stays in the data", "630"],
        ["Left out: stays with no labels", "30"],
        ["Stays in the cohort", "600"],
        ["Left out: events without a value", "under 10"],
    ]
    assert flow({"Stays with no labels": 3}) == flow({"Stays with no labels": 9})


def test_a_hidden_count_does_not_follow_from_those_of_the_other_splits():
    ward = np.where(np.arange(600) < 405, "east", "west")
    split = np.repeat(["train", "validation", "test"], [400, 100, 100])
    sample = assess(split=split, **{"subgroup:ward": ward}).sample
    table = description.characteristics(sample).set_index("Characteristic")
    assert list(table.loc["ward=east"]) == ["405 (67.5%)", *["not shown"] * 3]
    assert list(table.loc["Stays"]) == ["600", "400", "100", "100"]


def test_many_stays_of_few_patients_are_no_subgroup_and_no_bin():
    patient = np.where(np.quantile(RISKS, 0.8) < RISKS, np.arange(600) % 9, 99 + LOGITS)
    group = np.where(np.isin(patient, range(9)), "regulars", "rest")
    assessment = assess(patient=patient, **{"subgroup:g": group})
    assert list(assessment.sample.groups()) == ["g=rest"]
    bins = assessment.calibration_bins().query("model == 'model' and label == 'died'")
    assert bins["stays"].min() > 120


def test_copies_of_a_patients_stay_do_not_narrow_the_intervals():
    rows = np.arange(150).repeat(4)
    once, grouped, apart = (
        of_model(found.performance()).eval("high - low")["auroc"]
        for found in (assess(slice(150)), assess(rows, patient=rows), assess(rows))
    )
    assert grouped == pytest.approx(once, rel=1e-4)
    assert apart < 0.6 * once


def test_threshold_and_net_benefit():
    assessment = assess(threshold=0.2)
    tn, fp, fn, tp = metrics.confusion_matrix(DIED, RISKS >= 0.2).ravel()
    expected = {
        "flagged": (tp + fp) / 600,
        "sensitivity": tp / (tp + fn),
        "specificity": tn / (tn + fp),
        "ppv": tp / (tp + fp),
        "npv": tn / (tn + fn),
    }
    found = of_model(assessment.at_threshold())["value"].to_dict()
    assert found == pytest.approx(expected)
    curve = assessment.decision_curve().set_index(["model", "threshold"])["net_benefit"]
    assert curve["model", 0.2] == pytest.approx((tp - fp / 4) / 600)
    assert curve[EVERYONE, 0.2] == pytest.approx((tp + fn - (fp + tn) / 4) / 600)


def test_a_subgroup_with_too_few_cases_gets_no_score():
    cases, others = np.flatnonzero(DIED), np.flatnonzero(~DIED)
    group, patient = np.full(600, "rest", object), np.arange(600)
    group[[*cases[:9], *others[:50]]] = "nine deaths"
    group[[*cases[9:19], *others[50:100]]] = "ten deaths"
    group[[*cases[19:31], *others[100:150]]] = "one patient"
    patient[cases[19:31]] = cases[19]
    table = assess(patient=patient, **{"subgroup:g": group}).subgroup_scores()
    found = table.query("metric == 'auroc'").set_index("group")
    for name in "g=nine deaths", "g=one patient":
        assert found.loc[name, ["cases", "value", "low", "high"]].isna().all()
    ten = group == "ten deaths"
    expected = metrics.roc_auc_score(DIED[ten], RISKS[ten])
    assert found.loc["g=ten deaths", "value"] == pytest.approx(expected)


def test_each_stay_is_in_one_band_of_age_and_under_its_own_sex():
    ages = np.repeat([44.9, 45, 65, 80], 10)
    series = np.stack([ages, ages > 60], axis=1)[:, None].astype("float32")
    sample = dataclasses.replace(
        assess(slice(40)).sample, series=list(series), demographics={"age": 0, "sex": 1}
    )
    assert {name: {*ages[rows]} for name, rows in sample.groups().items()} == {
        "Age under 45": {44.9},
        "Age 45 to 64": {45},
        "Age 65 to 79": {65},
        "Age 80 and over": {80},
        "Female": {44.9, 45},
        "Male": {65, 80},
    }


def test_a_number_comes_back_from_its_rank_and_classes_sum_to_one():
    kinds = LabelKinds(["a=x", "a=y", "days"], {"a": "class", "days": "number"})
    labels = np.stack([DIED, ~DIED, DAYS - 4], axis=1).astype("float32")
    labels[0, 2] = np.nan
    outputs = kinds.outputs(labels, smallest_group=1)
    targets = as_targets(labels, outputs)
    assert targets[0, 2] == -1
    ranks = (stats.rankdata(DAYS[1:]) - 0.5) / 599
    np.testing.assert_allclose(targets[1:, 2], ranks, atol=0.01)
    targets[:, :2] = 0.1, 0.3
    found = np.asarray(decoded(targets, outputs))
    np.testing.assert_allclose(found[1:, 2], labels[1:, 2], atol=1e-3)
    np.testing.assert_allclose(found[0, :2], [0.25, 0.75], rtol=1e-6)


def test_effects_are_shapley_values():
    # Three variables, measured once each. The last has no usual value.
    series = np.array([[2, 0, 0, 1, 0, 0], [2, 3, 1, 0, 1, 1]], "float32")
    usual = np.array([1, 1, np.nan], "float32")

    def worth(a, b, c):
        return a * b * (1 + c) + np.maximum(a, 2 * c)

    exact = np.zeros(3)
    for order in itertools.permutations(range(3)):
        state = np.array([1.0, 1, 0])
        for i in order:
            before, state[i] = worth(*state), series[1, i]
            exact[i] += (worth(*state) - before) / 6
    found, reference = attribution.effects(
        lambda x: worth(*x[:, -1, [0, 1, 5]].T), series, usual, 300, GENERATOR
    )
    np.testing.assert_allclose(found[[0, 1, 1], [0, 1, 2]], exact, atol=0.06)
    assert (reference, found.sum()) == pytest.approx((2, worth(2, 3, 1) - 2))


def test_a_wide_table_is_divided_and_its_text_stays_text():
    frame = pd.DataFrame([["<b>", *range(14)]], columns=["<i>", *range(14)])
    page = markup.table(frame)
    widths = [table.count("<th>") for table in page.split("<table>")[1:]]
    assert (max(widths), page.count("&lt;b&gt;"), page.count("&lt;i&gt;")) == (6, 3, 3)
    assert re.findall(r"<td>(\d+)", page) == [str(n) for n in range(14)]
