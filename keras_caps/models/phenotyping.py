"""The diagnosis network of Bahadori (2018), and the baselines it is compared with."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
from keras import layers

from keras_caps.layers import (
    ROUTINGS,
    CapsuleActivation,
    CapsuleDropout,
    PrimaryCapsule,
)
from keras_caps.models.channels_last import channels_last
from keras_caps.models.last_steps import LastSteps
from keras_caps.models.score_names import ScoreNames
from keras_caps.models.series_encoding import SeriesEncoding
from keras_caps.settings import BASELINES, PHENOTYPING

MODELS = (*ROUTINGS, *BASELINES)
# The names of layers that other code looks up.
CORE, WINDOW, NAMES, CAPSULES = "core", "window", "names", "label_capsules"


@channels_last()
def phenotyping_network(
    encoding: SeriesEncoding,
    label_names: Sequence[str],
    *,
    model: str = "spectral",
    steps: int = 50,
    filters: int = 32,
    features: int = 120,
    summaries: bool = True,
    input_dropout: float = 0.2,
    dropout: float = 0.1,
    primary_capsules: int = 8,
    primary_dim: int = 8,
    hidden_capsules: int = 0,
    capsule_dim: int = 15,
    capsule_dropout: float = 0.0,
    transform: str | None = None,
    eta_start: float = 1.0,
    eta_end: float = 10.0,
    eta_steps: int = 600,
    iterations: int | None = None,
    temperature: float | None = None,
    skip: bool = True,
    about: Mapping[str, Any] | None = None,
    head: Callable[..., Any] | None = None,
    **routing_options: Any,
) -> keras.Model:
    """Builds a model from unprocessed series to a probability for each label.

    The model crops, encodes, and then applies its layer `"core"`, a model that
    holds every trainable weight. Training the core alone on inputs encoded once
    is equivalent, and faster.

    Args:
        encoding: The `SeriesEncoding`, adapted to the training split.
        label_names: A name for each output.
        model: A routing, as `keras_caps.layers.ROUTINGS` names it, or
            a baseline: `"conv"` is the same network without capsules, `"gru"` has
            two GRU layers in place of its convolutions, and `"logistic"` is linear
            in the summaries.
        steps: How many of a stay's last steps are read.
        filters: The width of the convolutions, or of the GRU layers.
        features: The size of the vector that the primary capsules are made from.
        summaries: Whether the hand-made summaries feed that vector too.
        input_dropout: The share of the summaries dropped in training. Half as many
            of the channels are dropped.
        dropout: The dropout rate inside the network.
        primary_capsules: The number of primary capsules.
        primary_dim: Their dimension.
        hidden_capsules: The size of a further routing layer; 0 for none.
        capsule_dim: The dimension of the hidden and output capsules.
        capsule_dropout: The share of child capsules dropped in training.
        transform: How votes are made; by default as in the routing's paper.
        eta_start: Spectral routing's `eta` at the first batch.
        eta_end: Its value from batch `eta_steps` on.
        eta_steps: The batches over which `eta` moves linearly.
        iterations: For the other routings; by default the layer's own.
        temperature: For agglomerative routing; by default the layer's own.
        skip: Whether the features add to the output capsules' logits.
        about: JSON values to keep in the saved model.
        head: Your own capsules, from the features to a logit for each label. It is
            called as in `examples/phenotyping.py`, where `routing` is a
            `functools.partial` of the routing's class. A baseline refuses it.
        **routing_options: Further arguments of the routing layers. A routing's
            setting is refused by a model that does not have it.

    Returns:
        A model from `[batch, None, channels]` to `[batch, labels]`.

    Example:

    >>> import numpy as np
    >>> from keras_caps.models import SeriesEncoding, phenotyping_network
    >>> series = np.random.default_rng(0).normal(size=(8, 20, 3))
    >>> encoding = SeriesEncoding(3)
    >>> encoding.adapt(series)
    >>> phenotyping_network(encoding, ["sepsis", "shock"], model="em").output_shape
    (None, 2)

    Reference: Bahadori, Spectral Capsule Networks, 2018.
    """
    if model not in MODELS:
        raise ValueError(f"`model` must be one of {MODELS}. Received: model={model!r}")
    named: dict[str, Any] = {
        "transform": transform,
        "iterations": iterations,
        "temperature": temperature,
    }
    options = {k: v for k, v in (named | routing_options).items() if v is not None}
    eta = {"eta_start": eta_start, "eta_end": eta_end, "eta_steps": eta_steps}
    foreign = PHENOTYPING.unused({"model": model} | options | eta)
    of_capsules = [*options, *(["head"] if head else [])]
    if foreign := foreign or (of_capsules if model in BASELINES else []):
        raise ValueError(f"The {model} model has no setting {', '.join(foreign)}.")
    options.setdefault("as_published", True)  # This is the paper's own network.
    if model == "spectral":
        linear = keras.optimizers.schedules.PolynomialDecay
        options.setdefault("eta", linear(eta_start, eta_steps, eta_end))

    series = keras.Input((None, encoding.channels), name="series")
    encoded = encoding(LastSteps(steps, name=WINDOW)(series))
    window, summary = inputs = [keras.Input(part.shape[1:]) for part in encoded]
    labels = len(label_names)

    # Keras 3.13 refuses an input that is not connected, so an input that a model does
    # not read is joined to the others as an empty slice.
    if model == "logistic":
        logits = layers.Dense(labels)(layers.Concatenate()([summary, window[:, 0, :0]]))
    else:
        x = layers.SpatialDropout1D(input_dropout / 2)(window)
        x = layers.Dense(filters, activation="relu")(x)
        x = layers.AveragePooling1D(2, padding="same")(x)
        x = (_recurrent if model == "gru" else _convolutional)(x, filters, dropout)
        x = layers.Concatenate()(
            [layers.GlobalAveragePooling1D()(x), layers.Flatten()(_last_step(x))]
        )
        x = layers.Dropout(dropout)(x)
        read = layers.Dropout(input_dropout)(summary) if summaries else summary[:, :0]
        x = layers.Concatenate()([x, read])
        x = layers.Dense(features, activation="relu", name="features")(x)
        x = layers.Dropout(dropout)(x)

        if model in ROUTINGS:
            sizes = {"hidden_capsules": hidden_capsules} if hidden_capsules else {}
            logits = (head or _capsules)(
                x,
                functools.partial(
                    ROUTINGS[model],
                    capsule_dim=capsule_dim,
                    **options,
                ),
                primary=(primary_capsules, primary_dim),
                sizes=sizes | {CAPSULES: labels},
                dropout=capsule_dropout,
            )
            if skip:
                logits = layers.Add()([logits, layers.Dense(labels, name="skip")(x)])
        else:
            logits = layers.Dense(labels)(x)

    scores = layers.Activation("sigmoid", dtype="float32")(logits)
    core = keras.Model(inputs, scores, name=CORE)
    names = ScoreNames(label_names, about=about, name=NAMES)
    return keras.Model(series, names(core(list(encoded)), encoded[0]), name=model)


def with_core(
    model: keras.Model,
    score: Callable[[Any], Any],
    name: str,
    about: Mapping[str, Any] | None = None,
) -> keras.Model:
    """A model that reads and encodes stays as `model` does, and scores them otherwise.

    Args:
        model: A model of `phenotyping_network`, whose layers the new one shares.
        score: From the inputs of `model`'s core, the encoded window and its summaries,
            to scores from 0 to 1.
        name: The new model's name.
        about: Changes to the JSON values that `model` keeps.
    """
    names = model.get_layer(NAMES)
    names = ScoreNames(
        names.label_names, about=names.about | dict(about or {}), name=NAMES
    )
    inputs = list(model.get_layer(CORE).input)
    # The empty slice connects the window, as in `phenotyping_network`.
    scores = layers.Concatenate(dtype="float32")([score(inputs), inputs[0][:, 0, :0]])
    core = keras.Model(inputs, scores, name=CORE)
    encoding = next(x for x in model.layers if isinstance(x, SeriesEncoding))
    series = keras.Input(model.input_shape[1:], name="series")
    encoded = encoding(model.get_layer(WINDOW)(series))
    return keras.Model(series, names(core(list(encoded)), encoded[0]), name=name)


def _capsules(
    features: Any,
    routing: Callable[..., keras.Layer],
    *,
    primary: tuple[int, int],
    sizes: Mapping[str, int],
    dropout: float,
) -> Any:
    capsules = PrimaryCapsule(*primary, as_published=True)(features)
    for name, count in sizes.items():
        if dropout:
            capsules = CapsuleDropout(dropout)(capsules)
        capsules = routing(count, name=name)(capsules)
    return CapsuleActivation(logits=True)(capsules)


def _convolutional(x: Any, filters: int, dropout: float) -> Any:
    """Three residual blocks, each with twice the dilation of the last."""
    for dilation in (1, 2, 4):
        change = layers.Conv1D(
            filters, 3, dilation_rate=dilation, padding="same", activation="relu"
        )(x)
        change = layers.SpatialDropout1D(dropout)(change)
        x = layers.Add()([x, layers.Dense(filters, kernel_initializer="zeros")(change)])
    return x


def _recurrent(x: Any, units: int, dropout: float) -> Any:
    x = layers.GRU(units, return_sequences=True)(x)
    x = layers.SpatialDropout1D(dropout)(x)
    return layers.GRU(units, return_sequences=True)(x)


def _last_step(x: Any) -> Any:
    return layers.Cropping1D((x.shape[1] - 1, 0))(x)
