"""Corrects a clinical model's risks by what happened to stays that it has scored."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_caps.models.phenotyping import NAMES

RECALIBRATION = "recalibration"
# Scores are kept this far from 0 and 1, the least that float32 can tell from 1.
_EDGE = 2.0**-24
# The standard deviations of normal priors that lean towards changing nothing. They
# keep the fit finite where a few stays happen to be ranked perfectly.
_LOG_SLOPE_PRIOR, _SHIFT_PRIOR = 0.5, 3.0
# Likewise for the logarithms of the models' shares in an average, which stay nearly
# equal unless many stays show that one model is better.
_LOG_SHARE_PRIOR = 0.5


@keras.saving.register_keras_serializable("keras_caps")
class Recalibration(keras.layers.Layer):
    """`sigmoid(slope * logit(score) + intercept)`, with a line for each label.

    It starts as the identity, and training does not move it.

    Shapes: `[batch, labels]` to the same.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32"} | kwargs)

    def build(self, input_shape: Any) -> None:
        self.slope, self.intercept = (
            self.add_weight(
                name=name, shape=input_shape[-1:], initializer=start, trainable=False
            )
            for name, start in (("slope", "ones"), ("intercept", "zeros"))
        )

    def call(self, scores: Any) -> Any:
        return ops.sigmoid(self.slope * _logits(scores) + self.intercept)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape


@keras.saving.register_keras_serializable("keras_caps")
class LogitAverage(keras.layers.Layer):
    """`sigmoid(sum(kernel * logit(scores)) + bias)`, over the scores of several models.

    Training does not change it. `fit_average` gives its weights.

    Shapes: a list of `[batch, labels]`, one for each model, to `[batch, labels]`.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32"} | kwargs)

    def build(self, input_shapes: Any) -> None:
        shape = len(input_shapes), input_shapes[0][-1]
        self.kernel, self.bias = (
            self.add_weight(name=name, shape=size, initializer="zeros", trainable=False)
            for name, size in (("kernel", shape), ("bias", shape[1:]))
        )

    def call(self, scores: Any) -> Any:
        logits = _logits(ops.stack(list(scores), axis=1))
        return ops.sigmoid(ops.sum(self.kernel * logits, axis=1) + self.bias)

    def compute_output_shape(self, input_shapes: Any) -> Any:
        return input_shapes[0]


def _logits(scores: Any) -> Any:
    presence, absence = (
        ops.log(ops.where(x < _EDGE, _EDGE, x)) for x in (scores, 1 - scores)
    )
    return presence - absence


def logits_of(scores: np.ndarray) -> np.ndarray:
    """The logits that the layers take of scores, which are finite even at 0 and 1."""
    scores = np.asarray(scores, float)
    return np.log(np.maximum(scores, _EDGE) / np.maximum(1 - scores, _EDGE))


def recalibrated(
    model: keras.Model, scores: Any, labels: Any, *, frequencies: Any = None
) -> keras.Model:
    """A copy of a phenotyping model, whose risks fit the labels of some stays.

    Each label gets a rising line on the logit of its score, so the order of stays,
    and with it the label's AUROC, is kept. A label with no positive or no negative
    case stays as it is. A model that was recalibrated before keeps a single
    `Recalibration` layer, which then does both steps.

    Args:
        model: A model of `phenotyping_network`, of any version. It is not changed.
        scores: Its output, `[stays, labels]`, on stays that it was not trained on.
        labels: Theirs, in the same shape: 1, 0, and -1 or NaN for unknown.
        frequencies: For each label, the mean risk that these stays should get, where
            that is known better than their own labels tell it; elsewhere NaN.
    """
    if np.shape(scores)[1:] != model.output_shape[1:]:
        raise ValueError(
            f"`scores` must be [stays, {model.output_shape[-1]} labels]. "
            f"Received: shape {np.shape(scores)}"
        )
    return with_lines(model, fit_lines(scores, labels, frequencies))


def with_lines(model: keras.Model, lines: np.ndarray) -> keras.Model:
    """A copy of a phenotyping model, recalibrated by the `lines` of `fit_lines`."""
    slope, intercept = lines
    copy = keras.models.clone_model(model)
    copy.set_weights(model.get_weights())
    if _layer_of(copy) is None:
        names = copy.get_layer(NAMES)
        raw, *others = keras.tree.flatten(names.input)
        names = names.from_config(names.get_config())
        risks = names(Recalibration(name=RECALIBRATION)(raw), *others)
        copy = keras.Model(copy.input, risks, name=model.name)
    layer = copy.get_layer(RECALIBRATION)
    old_slope, old_intercept = layer.get_weights()
    layer.set_weights([slope * old_slope, slope * old_intercept + intercept])
    return copy


def as_risks(model: keras.Model, core_scores: np.ndarray) -> np.ndarray:
    """What `model` makes of its core's scores: the same, unless it is recalibrated."""
    layer = _layer_of(model)
    return core_scores if layer is None else ops.convert_to_numpy(layer(core_scores))


def fit_lines(scores: Any, labels: Any, frequencies: Any = None) -> np.ndarray:
    """Each label's slope and intercept, `[2, labels]`, as `recalibrated` fits them."""
    scores, labels = np.asarray(scores, float), np.asarray(labels, float)
    if scores.ndim != 2 or scores.shape != labels.shape:
        raise ValueError(
            "`scores` and `labels` must both be [stays, labels]. "
            f"Received: shapes {scores.shape} and {labels.shape}"
        )
    if not (np.isin(labels, (-1, 0, 1)) | np.isnan(labels)).all():
        raise ValueError("`labels` must be 1, 0, or -1 or NaN for unknown.")
    known = labels >= 0
    if not ((scores >= 0) & (scores <= 1))[known].all():
        raise ValueError("`scores` must be from 0 to 1 wherever a label is known.")
    if frequencies is None:
        frequencies = np.full(labels.shape[1], np.nan)
    frequencies = np.asarray(frequencies, float)
    if frequencies.shape != labels.shape[1:] or any(abs(frequencies - 0.5) >= 0.5):
        raise ValueError(
            f"`frequencies` must be {labels.shape[1]} numbers between 0 and 1, or NaN. "
            f"Received: frequencies={frequencies}"
        )
    columns = zip(logits_of(scores).T, labels.T, known.T, frequencies, strict=True)
    return np.transpose([_fit_line(x[k], y[k], mean) for x, y, k, mean in columns])


def _fit_line(x: np.ndarray, y: np.ndarray, frequency: float) -> tuple[float, float]:
    # SciPy is imported here, so that `import keras_caps` loads only Keras and NumPy.
    from scipy import optimize, special

    if y.all() or not y.any():
        return 1.0, 0.0
    # The line pivots on the mean logit, so its slope and shift are nearly independent.
    centre = x.mean()
    priors = np.array([_LOG_SLOPE_PRIOR, _SHIFT_PRIOR]) ** -2

    def cost(line: np.ndarray) -> tuple[float, np.ndarray]:
        turned = np.exp(line[0]) * (x - centre)
        z = centre + turned + line[1]
        errors = special.expit(z) - y
        value = (np.logaddexp(0, z) - y * z).sum() + priors @ line**2 / 2
        return value, np.array([errors @ turned, errors.sum()]) + priors * line

    found = optimize.minimize(cost, [0, 0], jac=True, bounds=[(-5, 5), (None, None)])
    slope = np.exp(found.x[0])
    intercept = centre * (1 - slope) + found.x[1]
    if not np.isnan(frequency):
        reach = np.abs(slope * x).max() + abs(special.logit(frequency)) + 1
        intercept = optimize.brentq(
            lambda b: special.expit(slope * x + b).mean() - frequency, -reach, reach
        )
    return slope, intercept


def fit_average(
    scores: np.ndarray, lines: np.ndarray, targets: np.ndarray
) -> list[np.ndarray]:
    """The weights of a `LogitAverage` of several models' recalibrated logits.

    Args:
        scores: `[models, stays, labels]`, on stays that none of them was trained on.
        lines: Each model's `fit_lines`, `[models, 2, labels]`.
        targets: `[stays, labels]`, from 0 to 1, or -1 for unknown.
    """
    slopes, intercepts = lines.swapaxes(0, 1)
    logits = slopes[:, None] * logits_of(scores) + intercepts[:, None]
    columns = zip(logits.T, targets.T, strict=True)
    shares = np.transpose([_fit_shares(x[y >= 0], y[y >= 0]) for x, y in columns])
    return [shares * slopes, (shares * intercepts).sum(axis=0)]


def _fit_shares(logits: np.ndarray, y: np.ndarray) -> np.ndarray:
    from scipy import optimize, special

    def cost(log_shares: np.ndarray) -> float:
        z = logits @ special.softmax(log_shares)
        prior = log_shares @ log_shares / (2 * _LOG_SHARE_PRIOR**2)
        return (np.logaddexp(0, z) - y * z).sum() + prior

    return special.softmax(optimize.minimize(cost, np.zeros(logits.shape[1])).x)


def _layer_of(model: keras.Model) -> Recalibration | None:
    return next((x for x in model.layers if isinstance(x, Recalibration)), None)
