"""How far the output capsules' poses track hand-made clinical features."""

from collections.abc import Sequence

import keras
import numpy as np
from scipy import stats

from keras_caps.models.summaries import NEEDED, summarize

LEVEL = 0.05


def observed_features(
    windows: np.ndarray, measured: Sequence[Sequence[int]]
) -> np.ndarray:
    """`[stays, variables * 7]` in the data's units; NaN where too little was seen."""
    values, masks = np.transpose(measured)
    observed = (windows[..., masks] > 0).astype("float32")
    tensors = map(keras.ops.convert_to_tensor, (windows[..., values], observed))
    found = keras.ops.convert_to_numpy(summarize(*tensors))
    enough = observed.sum(axis=1)[..., None] >= np.array(NEEDED)
    return np.where(enough, found, np.nan).reshape(len(windows), -1)


def spearman(poses: np.ndarray, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Correlations and two-sided p-values, each `[pose columns, features]`.

    Each feature uses the stays where it is not NaN. A pair with a constant side,
    or with fewer than three stays, gives NaN.
    """
    correlation = np.full((poses.shape[1], features.shape[1]), np.nan)
    present = np.isfinite(features)
    # The features of one variable share their stays, and so the poses' ranks.
    groups: dict[bytes, list[int]] = {}
    for column, rows in enumerate(present.T):
        if rows.sum() >= 3:
            groups.setdefault(rows.tobytes(), []).append(column)
    for columns in groups.values():
        rows = present[:, columns[0]]
        ranks = _unit_ranks(poses[rows]), _unit_ranks(features[rows][:, columns])
        correlation[:, columns] = np.clip(ranks[0].T @ ranks[1], -1, 1)
    freedom = np.maximum(present.sum(axis=0) - 2, 1)
    with np.errstate(divide="ignore"):
        t = correlation * np.sqrt(freedom / (1 - correlation**2))
    return correlation, 2 * stats.t.sf(np.abs(t), freedom)


def correlate_poses(
    poses: np.ndarray, features: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Correlations of `[stays, capsules, dim]` poses, and which are significant.

    Both are `[capsules, dim, features]`. Bonferroni's family is the defined tests
    of one capsule.
    """
    shape = (*poses.shape[1:], -1)
    correlation, p = spearman(poses.reshape(len(poses), -1), features)
    correlation, p = correlation.reshape(shape), p.reshape(shape)
    family = np.isfinite(p).sum(axis=(1, 2), keepdims=True)
    return correlation, p * family < LEVEL


def _unit_ranks(columns: np.ndarray) -> np.ndarray:
    ranks = stats.rankdata(columns, axis=0).astype(float) - (len(columns) + 1) / 2
    length = np.linalg.norm(ranks, axis=0)
    return ranks / np.where(length > 0, length, np.nan)
