import time

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from keras_caps.experiments.clinical.report import bootstrap


def cases(stays, labels, decimals=8):
    generator = np.random.default_rng(0)
    truth = (generator.random((stays, labels)) < 0.17).astype(int)
    scores = (generator.normal(size=truth.shape) + truth).round(decimals)
    truth[generator.random(truth.shape) < 0.05] = -1
    return truth, scores


@pytest.mark.parametrize("decimals", [0, 8], ids=["ties", "no ties"])
@pytest.mark.parametrize("labels", [1, 4])
def test_every_resample_matches_scikit_learn(labels, decimals, monkeypatch):
    monkeypatch.setattr(bootstrap, "_BLOCK", 100)
    truth, scores = cases(150, labels, decimals)
    chance = 1 / (1 + np.exp(-scores))
    counts = bootstrap.draw_counts(150, 12)
    auroc, auprc = bootstrap.ranking_scores(truth, chance, counts)
    brier = bootstrap.mean_score(truth, (chance - truth) ** 2, counts)
    for column, drawn in enumerate(counts.T.astype(int)):
        y, p = truth.repeat(drawn, axis=0), chance.repeat(drawn, axis=0)
        y, p = y[y >= 0], p[y >= 0]
        assert auroc[column] == pytest.approx(metrics.roc_auc_score(y, p))
        assert auprc[column] == pytest.approx(metrics.average_precision_score(y, p))
        assert brier[column] == pytest.approx(metrics.brier_score_loss(y, p))


def test_interval_matches_scipy():
    truth, scores = (column[:, 0] for column in cases(300, 1))
    truth = truth.clip(0)
    counts = bootstrap.draw_counts(300, 4000)
    found = bootstrap.interval(bootstrap.ranking_scores(truth, scores, counts)[0])

    def auroc(y, p, axis):
        cases = y.sum(axis)
        wins = (stats.rankdata(p, axis=axis) * y).sum(axis) - cases * (cases + 1) / 2
        return wins / (cases * (300 - cases))

    expected = stats.bootstrap(
        (truth, scores), auroc, paired=True, method="percentile", random_state=0
    ).confidence_interval
    assert found["value"] == pytest.approx(metrics.roc_auc_score(truth, scores))
    assert (found["low"], found["high"]) == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize("truth", [[0, 0, 0], [1, 1, -1], [-1, -1, -1]])
def test_one_class_is_undefined(truth):
    counts = bootstrap.draw_counts(3, 5)
    found = bootstrap.ranking_scores(np.array(truth), np.arange(3.0), counts)
    assert np.isnan(found).all()
    assert np.isnan(list(bootstrap.interval(found[0]).values())).all()


def test_resample_that_misses_every_positive_is_left_out():
    counts = np.array([[1, 0, 2], [1, 2, 1], [1, 1, 0]], "float32")
    truth, scores = np.array([1, 0, 0]), np.array([0.5, 0.1, 0.9])
    auroc = bootstrap.ranking_scores(truth, scores, counts)[0]
    np.testing.assert_equal(auroc, [0.5, np.nan, 1])
    assert bootstrap.interval(auroc) == {"value": 0.5, "low": 1, "high": 1}


def test_interval_covers_the_spread_between_seeds():
    values = np.repeat([[0.7], [0.8], [0.9]], 2001, axis=1)
    mean = bootstrap.mean_over_seeds(values, seed=1)
    assert mean[0] == pytest.approx(0.8)
    assert mean[1:].std() == pytest.approx(values[:, 0].std() / 3**0.5, rel=0.05)


def test_benchmark_size_takes_seconds():
    truth, scores = cases(6281, 25)
    started = time.process_time()
    counts = bootstrap.draw_counts(6281, 1000)
    found = [bootstrap.ranking_scores(truth, scores, counts)]
    for y, p in zip(truth.T, scores.T, strict=True):
        found.append(bootstrap.ranking_scores(y, p, counts))
    assert time.process_time() - started < 15
    assert np.isfinite(found).all()
    known = truth >= 0
    micro = metrics.roc_auc_score(truth[known], scores[known])
    assert found[0][0, 0] == pytest.approx(micro)
