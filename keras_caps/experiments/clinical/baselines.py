"""Logistic regression and gradient-boosted trees, on the summaries that networks read.

Both learn a label from 0 to 1, or -1 for unknown, and are tuned on validation stays.
"""

from collections.abc import Collection, Sequence
from typing import Any

import keras
import numpy as np
from scipy import special
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
)

from keras_caps.experiments.clinical.data.label_kinds import LabelKinds, as_targets
from keras_caps.experiments.clinical.phenotyping_fit import cross_entropy, regress
from keras_caps.experiments.clinical.report import risks
from keras_caps.models.recalibration import fit_lines
from keras_caps.models.score_names import decoded

LOGISTIC, TREES = "logistic regression", "gradient-boosted trees"
METHOD = (
    "Logistic regression and gradient-boosted trees read the network's hand-made "
    "summaries of each variable. The regression's penalty, and the trees' size and "
    "number, are chosen on validation stays. Their risks are recalibrated there too."
)
_LEAVES = (4, 16)
_MOST_TREES, _TREES_AT_ONCE = 600, 100


def model_title(name: str) -> str:
    """What a report calls a network of `phenotyping_network`."""
    others = {
        "logistic": LOGISTIC,
        "gru": "GRU network",
        "conv": "convolutional network",
    }
    return others.get(name, f"{'EM' if name == 'em' else name} capsules")


def predictions(
    summaries: Sequence[np.ndarray],
    labels: Sequence[np.ndarray],
    kinds: LabelKinds,
    without: Collection[str] = (),
) -> dict[str, np.ndarray]:
    """Each baseline's predictions of the test stays, recalibrated as a network's are.

    Args:
        summaries: Those of the training, the validation and the test stays.
        labels: Those of the first two.
        kinds: The labels' kinds.
        without: Baselines to leave out.
    """
    outputs = kinds.outputs(labels[0])
    targets, held_targets = (as_targets(part, outputs).T for part in labels)
    train, held = map(kinds.without_numbers, labels)
    found = {}
    for name, fit in {LOGISTIC: _logistic, TREES: _trees}.items():
        if name not in without:
            pairs = zip(targets, held_targets, strict=True)
            each = zip(*(fit(summaries, *pair) for pair in pairs), strict=True)
            of_held, of_test = (np.stack(part, axis=1) for part in each)
            lines = fit_lines(of_held, held, risks.rare_frequencies(train, held))
            scores = decoded(risks.along(lines, of_test), outputs)
            found[name] = keras.ops.convert_to_numpy(scores)
    return found


def _logistic(
    x: Sequence[np.ndarray], y: np.ndarray, held_y: np.ndarray
) -> list[np.ndarray]:
    kernel, bias = regress(x[0], y, x[1], held_y)
    return [special.expit(part @ kernel + bias) for part in x[1:]]


def _trees(
    x: Sequence[np.ndarray], y: np.ndarray, held_y: np.ndarray
) -> list[np.ndarray]:
    # A summary comes as four ramps. Trees need only the number that they were made of.
    train, held, test = (
        np.subtract(*np.split(part, 4, axis=1)[::2]) for part in (x[0][y >= 0], *x[1:])
    )
    y = y[y >= 0]
    if len(np.unique(y)) < 2:
        return [np.full(len(part), (y.sum() + 0.5) / (len(y) + 1)) for part in x[1:]]
    is_rank = not np.isin(y, (0, 1)).all()
    kind = HistGradientBoostingRegressor if is_rank else HistGradientBoostingClassifier

    def stages(trees: Any, part: np.ndarray) -> list[np.ndarray]:
        if is_rank:
            return [found.clip(0, 1) for found in trees.staged_predict(part)]
        return [found[:, 1] for found in trees.staged_predict_proba(part)]

    tried = []
    for leaves in _LEAVES:
        trees = kind(
            learning_rate=0.05,
            max_leaf_nodes=leaves,
            min_samples_leaf=int(np.clip(len(y) // 25, 1, 20)),
            l2_regularization=1.0,
            max_features=0.3,
            max_bins=32,
            early_stopping=False,
            warm_start=True,
            random_state=0,
        )
        for count in range(_TREES_AT_ONCE, _MOST_TREES + 1, _TREES_AT_ONCE):
            trees.set_params(max_iter=count).fit(train, y)
            losses = [cross_entropy(held_y, p).sum() for p in stages(trees, held)]
            if (best := int(np.argmin(losses))) < count - _TREES_AT_ONCE // 4:
                break
        tried.append((losses[best], best, trees))
    _, best, trees = min(tried, key=lambda found: found[0])
    return [stages(trees, part)[best] for part in (held, test)]
