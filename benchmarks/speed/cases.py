"""What is measured: each case's layer and tensors, and its contenders."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

import keras_caps
from benchmarks.speed import baselines, further_baselines
from benchmarks.speed.names import OURS

_ETA = 10.0
# Per entry of a vote: a mean, a deviation and its square in each of three M-steps,
# and two E-steps.
_EM_OPERATIONS = 3 * 6 + 2 * 2


@dataclasses.dataclass
class Case:
    """Contenders are functions of `tensors`, and are differentiated by all of them."""

    layer: keras.Layer
    tensors: list[np.ndarray]
    contenders: dict[str, Callable[..., Any]]
    # The least arithmetic of a forward pass that makes each vote once.
    operations: float

    @property
    def routing(self) -> keras_caps.Routing:
        return getattr(self.layer, "routing", self.layer)


def _case(
    layer: keras.Layer,
    shapes: list[tuple[int, ...]],
    operations: float,
    **others: Callable[..., Any],
) -> Case:
    random = np.random.default_rng(0)
    pose = random.normal(size=shapes[0]).astype("float32") / math.sqrt(shapes[0][-1])
    if len(shapes[0]) > len(shapes[1]) + 1:
        # Some agreement, so that no tie makes the baselines' gradients meaningless.
        pose += pose[:, :, :1].copy()
    activation = random.uniform(size=shapes[1]).astype("float32")
    layer.build(shapes)
    routing = getattr(layer, "routing", layer)
    # A baseline takes the transform's weights first.
    own = routing.transform_layer.weights if routing.transform_layer else []
    variables = [
        *own,
        *(v for v in layer.trainable_weights if v.path not in {w.path for w in own}),
    ]

    def ours(pose: Any, activation: Any, *weights: Any, training: bool = True) -> Any:
        with keras.StatelessScope(list(zip(variables, weights, strict=True))):
            return layer((pose, activation), training=training)

    tensors = [pose, activation, *(keras.ops.convert_to_numpy(v) for v in variables)]
    return Case(layer, tensors, {OURS: ours} | others, operations)


def _spectral(
    transform: str | None, shape: tuple, parents: int, dim: int, **more: Any
) -> Case:
    batch, children, child_dim = shape
    layer = keras_caps.SpectralCapsule(
        parents, dim, eta=_ETA, transform=transform or "linear", **more
    )

    def baseline(solve: Callable, pose: Any, activation: Any, *weights: Any) -> Any:
        *own, threshold = weights
        if transform == "linear":
            votes = baselines.linear(pose * activation[..., None], *own)
        else:
            votes = baselines.residual(pose, *own) if transform else pose
            votes = votes * activation[:, None, :, None]
        return baselines.spectral(solve, votes, threshold, _ETA)

    cost = {None: 0, "linear": child_dim, "residual": child_dim + dim}[transform]
    case = _case(
        layer,
        [shape if transform else (batch, parents, children, dim), shape[:2]],
        batch * parents * children * dim * (2 * cost + dim),
        svd=functools.partial(baseline, baselines.by_svd),
        einsum=functools.partial(baseline, baselines.by_eigh),
    )
    if transform:
        case.tensors[1][:, 0] = math.sqrt(children)  # one child leads, so nothing ties
    return case


def _pooling(
    name: str, shape: tuple, parents: int, dim: int, iterations: int, **more: Any
) -> Case:
    # Warm enough that rounding cannot flip a coupling between contenders.
    options: dict[str, Any] = {"temperature": 0.3} if name == "agglomerative" else {}
    make = keras_caps.layers.ROUTINGS[name]
    return _case(
        make(parents, dim, iterations=iterations, **options, **more),
        [shape, shape[:-1]],
        2 * math.prod(shape[:2]) * parents * dim * (shape[2] + 2 * iterations - 1),
        einsum=lambda *x: getattr(baselines, name)(*x, iterations, **options),
    )


def _em(shape: tuple, parents: int, dim: int, **more: Any) -> Case:
    return _case(
        keras_caps.EMRouting(parents, dim, transform="linear", **more),
        [shape, shape[:-1]],
        math.prod(shape[:2]) * parents * dim * (2 * shape[2] + _EM_OPERATIONS),
        einsum=lambda pose, activation, kernel, *betas: baselines.em(
            baselines.linear(pose, kernel), activation, *betas
        ),
    )


def _conv_em(batch: int, scale: int, **more: Any) -> Case:
    routing = keras_caps.EMRouting(16, 16, transform="matrix", **more)
    shape = batch, 14, 14, 8 * scale, 16
    return _case(
        keras_caps.ConvCapsule2D(routing, 3, strides=2),
        [shape, shape[:-1]],
        batch * 6 * 6 * 72 * scale * 16 * 16 * (2 * 4 + _EM_OPERATIONS),
        einsum=baselines.conv_em,
    )


def _further(
    name: str, einsum: Callable, shape: tuple, parents: int, dim: int, **more: Any
) -> Case:
    case = _case(
        keras_caps.layers.ROUTINGS[name](parents, dim, transform="linear", **more),
        [shape, shape[:-1]],
        2 * math.prod(shape[:2]) * parents * dim * (shape[2] + 1),
        einsum=einsum,
    )
    # A batch norm over examples that are all alike would magnify their rounding.
    case.tensors[1] *= np.geomspace(1, 0.02, shape[0], dtype="float32")[:, None]
    return case


def make_case(name: str, batch: int, scale: int = 1, **options: Any) -> Case:
    """`name` is a key of `names.CASES`, and `scale` multiplies the children."""
    keras.utils.set_random_seed(0)
    if name.endswith("-odd") and batch > 3:
        batch -= 3

    def of(children: int, child_dim: int) -> tuple[int, int, int]:
        return batch, children * scale, child_dim

    shared = {"share_transform": True} if name.startswith("shared") else {}
    table: dict[str, Any] = {
        "votes-small": (_spectral, None, of(32, 15), 25, 15),
        "votes-large": (_spectral, None, of(1152, 16), 10, 16),
        "spectral-linear": (_spectral, "linear", of(1152, 8), 10, 16),
        "spectral-residual": (_spectral, "residual", of(32, 15), 25, 15),
        "spectral-odd": (_spectral, "linear", of(211, 7), 11, 13),
        "dynamic": (_pooling, "dynamic", of(1152, 8), 10, 16, 3),
        "agglomerative": (_pooling, "agglomerative", of(1152, 8), 10, 16, 5),
        "dynamic-odd": (_pooling, "dynamic", of(211, 7), 11, 13, 3),
        "em-small": (_em, of(32, 15), 25, 15),
        "em-large": (_em, of(1152, 16), 10, 16),
        "em-odd": (_em, of(211, 7), 11, 13),
        "conv-em": (_conv_em, batch, scale),
        "shared-wide": (_pooling, "dynamic", of(100, 256), 10, 16, 3),
        "shared-square": (_pooling, "dynamic", of(50, 64), 4, 64, 3),
    }
    for routing, einsum in {
        "self-attention": further_baselines.self_attention,
        "self": further_baselines.self_routing,
        "variational": functools.partial(
            further_baselines.variational, training=batch > 1
        ),
        "inverted-attention": further_baselines.inverted_attention,
        "interest": further_baselines.interest,
    }.items():
        table[routing] = _further, routing, einsum, of(1152, 8), 10, 16
    make, *arguments = table[name]
    return make(*arguments, **shared, **options)
