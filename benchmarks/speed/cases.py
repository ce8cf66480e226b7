"""What is measured: each case's tensors, and its three contenders."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

import keras_caps
from benchmarks.speed.baselines import Einsum, Textbook


@dataclasses.dataclass
class Case:
    """Contenders are functions of `tensors`, and are differentiated by all of them."""

    tensors: list[np.ndarray]
    contenders: dict[str, Callable[..., Any]]
    # The least arithmetic of a forward pass that makes each vote once.
    operations: float
    is_layer: bool = True


def _baselines(call: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return {
        "textbook": functools.partial(call, Textbook()),
        "einsum": functools.partial(call, Einsum()),
    }


def _singular(batch: int, parents: int, children: int, dim: int) -> Case:
    random = np.random.default_rng(0)
    votes = random.normal(size=(batch, parents, children, dim))
    # Some agreement, so that no tie makes the baselines' gradients meaningless.
    votes += random.normal(size=(batch, parents, 1, dim))
    contenders = {"keras-caps": keras_caps.ops.spectral_routing}
    contenders |= _baselines(lambda style, votes: style.spectral(votes))
    return Case(
        [votes.astype("float32")], contenders, 2 * votes.size * dim, is_layer=False
    )


def _layer(
    layer: keras.Layer,
    shape: tuple[int, ...],
    baseline: Callable[..., Any],
    operations: float,
) -> Case:
    random = np.random.default_rng(0)
    pose = random.normal(size=shape).astype("float32") / math.sqrt(shape[-1])
    activation = random.uniform(size=shape[:-1]).astype("float32")
    layer.build([shape, shape[:-1]])
    # A baseline takes the kernel first, and then EM's two betas.
    variables = sorted(layer.trainable_variables, key=lambda v: v.name != "kernel")

    def ours(pose: Any, activation: Any, *weights: Any) -> Any:
        with keras.StatelessScope(list(zip(variables, weights, strict=True))):
            return layer((pose, activation))

    tensors = [pose, activation, *(v.numpy() for v in variables)]
    return Case(tensors, {"keras-caps": ours} | _baselines(baseline), operations)


def _pooling(name: str, batch: int, children: int, iterations: int) -> Case:
    # Warm enough that rounding cannot flip a coupling between contenders.
    options: dict[str, Any] = {"temperature": 0.3} if name == "agglomerative" else {}
    return _layer(
        keras_caps.layers.ROUTINGS[name](10, 16, iterations=iterations, **options),
        (batch, children, 8),
        lambda style, *x: getattr(style, name)(*x, iterations, **options),
        2 * batch * children * 10 * 16 * (8 + 2 * iterations - 1),
    )


# Per vote: a mean, a deviation and its square in each of three M-steps, and two
# E-steps.
_EM_OPERATIONS = 3 * 6 + 2 * 2


def _em(batch: int, children: int, parents: int, dim: int, iterations: int) -> Case:
    return _layer(
        keras_caps.EMRouting(parents, dim, iterations=iterations, transform="linear"),
        (batch, children, dim),
        lambda style, pose, activation, kernel, *betas: style.em(
            style.linear(pose, kernel), activation, *betas
        ),
        batch * children * parents * dim * (2 * dim + _EM_OPERATIONS),
    )


def _conv_em(batch: int) -> Case:
    routing = keras_caps.EMRouting(16, 16, transform="matrix")
    return _layer(
        keras_caps.ConvCapsule2D(routing, 3, strides=2),
        (batch, 14, 14, 8, 16),
        lambda style, *tensors: style.conv_em(*tensors),
        batch * 6 * 6 * 72 * 16 * 16 * (2 * 4 + _EM_OPERATIONS),
    )


def make_case(name: str, batch: int, scale: int = 1, iterations: int = 0) -> Case:
    """`scale` multiplies the children, and `iterations` replaces the usual count."""
    keras.utils.set_random_seed(0)
    many = 1152 * scale
    makers: dict[str, Callable[[], Case]] = {
        "svd-small": lambda: _singular(batch, 25, 32 * scale, 15),
        "svd-large": lambda: _singular(batch, 10, many, 16),
        "dynamic": lambda: _pooling(name, batch, many, iterations or 3),
        "agglomerative": lambda: _pooling(name, batch, many, iterations or 5),
        "em-small": lambda: _em(batch, 32 * scale, 25, 15, iterations or 3),
        "em-large": lambda: _em(batch, many, 10, 16, iterations or 3),
        "conv-em": lambda: _conv_em(batch),
    }
    return makers[name]()
