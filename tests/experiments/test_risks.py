import numpy as np
import pytest

from keras_caps.experiments import Cohort, predict_labels, train_phenotyping
from keras_caps.experiments.clinical.phenotyping_settings import complete
from keras_caps.experiments.clinical.report.risks import (
    predicted_over_observed,
    rare_frequencies,
)


def column(positives, negatives, unknown=7):
    return np.repeat([1, 0, -1], [positives, negatives, unknown])[:, None]


@pytest.mark.parametrize(
    ("train", "held", "expected"),
    [
        ((120, 7880), (20, 1980), 0.014),
        ((7880, 120), (1980, 20), 0.986),
        ((1200, 6800), (290, 1710), np.nan),  # enough cases of its own
        ((4000, 4000), (20, 1980), np.nan),  # oversampled
        ((200, 7800), (20, 1980), np.nan),  # the cases twice over
        ((3, 7997), (0, 2000), np.nan),
    ],
)
def test_only_a_rare_label_borrows_the_frequency_of_training(train, held, expected):
    found = rare_frequencies(column(*train), column(*held))
    np.testing.assert_allclose(found, [expected])


def test_the_ratio_counts_known_labels_as_often_as_they_are_drawn():
    labels = np.array([[1, 0], [0, 0], [-1, 0]])
    risks = np.array([[0.5, 0.1], [0.25, 0.1], [0.9, 0.1]])
    found = predicted_over_observed(labels, risks, np.array([[1, 2], [1, 0], [1, 1]]))
    np.testing.assert_allclose(found, [[0.75, 0.5], [np.nan, np.nan]])


def test_a_model_of_oversampled_stays_is_saved_with_the_true_level_of_risk(tmp_path):
    generator = np.random.default_rng(0)

    def split(frequency):
        labels = generator.random((1000, 1)) < frequency
        return generator.normal(size=(1000, 2, 1)) + labels[..., None], labels

    cohort = Cohort(split(0.5), split(0.15), split(0.15))
    result = train_phenotyping(cohort, tmp_path, model="logistic", steps=2)
    predicted = predict_labels(tmp_path, cohort.test.series).sum().item()
    row = result.metrics["test"]["labels"]["label 0"]
    assert row["predicted_over_observed"] == pytest.approx(1, abs=0.2)
    assert row["predicted_over_observed"] == pytest.approx(
        predicted / row["positives"], 1e-4
    )
    assert f"{row['positives']:11}{predicted:11.0f}\n" in str(result)


def test_without_the_skip_connection_eta_stays_high_enough_for_low_risks():
    def etas(**given):
        found = complete({"preset": "physionet2012"} | given)
        return found["eta_start"], found["eta_end"]

    assert [etas(), etas(skip=False)] == [(4, 4), (10, 20)]
    assert etas(skip=False, eta_end=7) == (10, 7)
