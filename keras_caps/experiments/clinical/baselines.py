"""Logistic regression and gradient-boosted trees, on the summaries that networks read.

Both learn targets from 0 to 1, or -1 for unknown, and are tuned on validation stays.
Each becomes a Keras layer from the summaries to a score for each label.
"""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from scipy import special
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
)
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from keras_caps.experiments.clinical.data.splitting import SMALLEST_GROUP
from keras_caps.experiments.clinical.report.sample import are_many
from keras_caps.experiments.clinical.report.scores import cross_entropy
from keras_caps.models.boosted_trees import BoostedTrees, Tree, without_ramps

METHOD = (
    "Logistic regression and gradient-boosted trees read the network's hand-made "
    "summaries of each variable. The regression's penalty, and the trees' size and "
    "number, are chosen on validation stays. Their risks are recalibrated there too."
)
_INVERSE_PENALTIES = (0.001, 0.003, 0.01, 0.03, 0.1, 1.0)
_LEAVES = (4, 16)
_MOST_TREES, _TREES_AT_ONCE = 600, 100
# The trees see summaries rounded to this step, and split halfway between two steps. So
# no threshold is a patient's own value, and rounding errors cannot carry the many stays
# that share a value across one.
_GRID = 1 / 32


class Stays(NamedTuple):
    """The rows of one split. `patients` numbers each stay's patient."""

    summaries: np.ndarray
    targets: np.ndarray
    patients: np.ndarray


def fit_logistic(train: Stays, held: Stays) -> keras.Layer:
    layer = keras.layers.Dense(train.targets.shape[1], "sigmoid", dtype="float32")
    layer.build(train.summaries.shape)
    layer.set_weights(logistic_weights(train, held))
    return layer


def logistic_weights(train: Stays, held: Stays) -> list[np.ndarray]:
    """The kernel and bias of a regression for each label."""
    solved = [
        _regress(train.summaries, y, held.summaries, held_y)
        for y, held_y in zip(train.targets.T, held.targets.T, strict=True)
    ]
    kernel, bias = zip(*solved, strict=True)
    return [np.transpose(kernel), np.array(bias)]


def fit_trees(train: Stays, held: Stays) -> keras.Layer:
    x, held_x = (np.round(without_ramps(p.summaries) / _GRID) for p in (train, held))
    by_label = [
        _boost(x[y >= 0], y[y >= 0], train.patients[y >= 0], held_x, held_y)
        for y, held_y in zip(train.targets.T, held.targets.T, strict=True)
    ]
    return BoostedTrees.of_trees(by_label)


FITS: dict[str, Callable[[Stays, Stays], keras.Layer]] = {
    "logistic": fit_logistic,
    "trees": fit_trees,
}


def _usual_logit(y: np.ndarray) -> float:
    return special.logit((y.sum() + 0.5) / (len(y) + 1))


def _regress(
    x: np.ndarray, y: np.ndarray, held_x: np.ndarray, held_y: np.ndarray
) -> tuple[np.ndarray, float]:
    x, y = x[y >= 0], y[y >= 0]
    if len(np.unique(y)) < 2:
        return np.zeros(x.shape[1]), _usual_logit(y)
    weights = None
    if not np.isin(y, (0, 1)).all():
        # A rank of 0.7 counts as 0.7 of a yes and 0.3 of a no.
        weights = np.concatenate([y, 1 - y])
        x, y = np.concatenate([x, x]), np.repeat([1, 0], len(y))
    regression, tried = LogisticRegression(max_iter=300, warm_start=True), []
    for inverse_penalty in _INVERSE_PENALTIES:
        with warnings.catch_warnings():
            # The validation stays judge the weights, whether or not they converged.
            warnings.simplefilter("ignore", ConvergenceWarning)
            regression.set_params(C=inverse_penalty).fit(x, y, weights)
        loss = cross_entropy(held_y, regression.predict_proba(held_x)[:, 1]).sum()
        tried.append((loss, regression.coef_[0].copy(), regression.intercept_[0]))
    return min(tried, key=lambda found: found[0])[1:]


def _boost(
    x: np.ndarray,
    y: np.ndarray,
    patients: np.ndarray,
    held_x: np.ndarray,
    held_y: np.ndarray,
) -> list[Tree]:
    """One label's trees. The first is a single leaf, from which the others start."""
    if len(np.unique(y)) < 2:
        return [_leaf(_usual_logit(y))]
    kind, is_rank, tried = (
        HistGradientBoostingClassifier,
        not np.isin(y, (0, 1)).all(),
        [],
    )
    if is_rank:
        # Trees that regress a rank's logit add up as those of a classifier do.
        kind, y = HistGradientBoostingRegressor, special.logit(y.clip(0.01, 0.99))

    def stages(model: Any) -> Iterator[np.ndarray]:
        if is_rank:
            return map(special.expit, model.staged_predict(held_x))
        return (found[:, 1] for found in model.staged_predict_proba(held_x))

    for leaves in _LEAVES:
        model = kind(
            learning_rate=0.05,
            max_leaf_nodes=leaves,
            min_samples_leaf=int(np.clip(len(y) // 25, SMALLEST_GROUP, 20)),
            l2_regularization=1.0,
            max_features=0.3,
            max_bins=32,
            early_stopping=False,
            warm_start=True,
            random_state=0,
        )
        for count in range(_TREES_AT_ONCE, _MOST_TREES + 1, _TREES_AT_ONCE):
            model.set_params(max_iter=count).fit(x, y)
            losses = [cross_entropy(held_y, found).sum() for found in stages(model)]
            if (best := int(np.argmin(losses))) < count - _TREES_AT_ONCE // 4:
                break
        tried.append((losses[best], best, model))
    _, best, model = min(tried, key=lambda found: found[0])
    # scikit-learn has no public name for these trees. A test compares the predictions.
    fitted = [tree.nodes for (tree,) in model._predictors[: best + 1]]
    start = _leaf(model._baseline_prediction.item())
    return [start, *(_exported(nodes, x, patients) for nodes in fitted)]


def _leaf(value: float) -> Tree:
    return Tree(np.zeros(1), np.zeros(1), np.zeros((1, 2)), np.array([value]), depth=0)


def _exported(nodes: np.ndarray, x: np.ndarray, patients: np.ndarray) -> Tree:
    """One of scikit-learn's trees, without the splits that set few patients apart.

    Its own limit counts stays, and one patient may have many.
    """
    features, thresholds, children = [], [], []
    values: list[float] = []

    def add(node: Any, rows: np.ndarray) -> int:
        """Adds a node that `rows` reach and those below it, and returns their depth."""
        number = len(values)
        threshold = np.floor(node["num_threshold"]) + 0.5
        is_above = x[rows, node["feature_idx"]] > threshold
        sides = {"left": rows[~is_above], "right": rows[is_above]}
        is_split = not node["is_leaf"] and all(
            are_many(patients[side]) for side in sides.values()
        )
        features.append(node["feature_idx"] * is_split)
        thresholds.append(threshold * _GRID * is_split)
        children.append([number, number])
        values.append(0.0 if is_split else _mean_leaf(nodes, node))
        depth = 0
        for place, (name, side) in enumerate(sides.items() if is_split else ()):
            children[number][place] = len(values)
            depth = max(depth, 1 + add(nodes[node[name]], side))
        return depth

    depth = add(nodes[0], np.arange(len(x)))
    return Tree(
        np.array(features),
        np.array(thresholds),
        np.array(children),
        np.array(values),
        depth,
    )


def _mean_leaf(nodes: np.ndarray, node: Any) -> float:
    """The mean value of the leaves below a node, over its training stays."""
    if node["is_leaf"]:
        return node["value"]
    below = nodes[[node["left"], node["right"]]]
    means = [_mean_leaf(nodes, child) for child in below]
    return np.average(means, weights=below["count"])
