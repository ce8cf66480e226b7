import numpy as np
import pytest
from scipy import stats

from keras_caps.experiments.clinical.study import pose_analysis


def test_spearman_matches_scipy_with_ties_and_gaps():
    generator = np.random.default_rng(0)
    poses = generator.normal(size=(60, 3))
    features = (poses[:, :1] + generator.normal(size=(60, 4))).round()
    features[:20, 1:3] = np.nan
    correlation, p = pose_analysis.spearman(poses, features)
    for i, j in np.ndindex(3, 4):
        expected = stats.spearmanr(poses[:, i], features[:, j], nan_policy="omit")
        assert correlation[i, j] == pytest.approx(expected.statistic)
        assert p[i, j] == pytest.approx(expected.pvalue)


def test_bonferroni_counts_the_defined_tests_of_one_capsule():
    generator = np.random.default_rng(1)
    features = generator.normal(size=(80, 7))
    poses = generator.normal(size=(80, 20, 4)) + 0.35 * features[:, :1, None]
    features[:, 5], features[2:, 6] = 1, np.nan
    correlation, significant = pose_analysis.correlate_poses(poses, features)
    p = stats.spearmanr(poses.reshape(80, 80), features[:, :5]).pvalue[:80, 80:]
    np.testing.assert_equal(significant[..., :5].reshape(80, 5), p < 0.05 / 20)
    assert 0 < significant.sum() < (p < 0.05).sum()
    assert np.isnan(correlation[..., 5:]).all()
    assert not significant[..., 5:].any()


def test_features_come_from_observed_values_only():
    windows = np.zeros((3, 5, 2), "float32")
    windows[..., 0] = [99, 4, 4, 1, 7]
    windows[0, [1, 3, 4], 1] = windows[1, 3, 1] = 1
    found = pose_analysis.observed_features(windows, [(0, 1)])
    slope = np.polyfit([1, 3, 4], [4, 1, 7], 1)[0]
    expected = [
        [4, 7, 1, 7, 4, np.std([4, 1, 7]), slope],
        [1, 1, 1, 1, 1, np.nan, np.nan],
        [np.nan] * 7,
    ]
    np.testing.assert_allclose(found, expected, rtol=1e-5)
