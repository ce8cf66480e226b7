"""What is measured: each case's layer and tensors, and its contenders."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any
from unittest import mock

import keras
import numpy as np

import keras_caps
from benchmarks.speed import baselines
from benchmarks.speed.names import OURS, SPECS, Spec
from keras_caps.layers.scaled_routing import ScaledRouting


@dataclasses.dataclass
class Case:
    """Contenders are functions of `tensors`, and are differentiated by all of them.

    `operations` is the arithmetic of a forward pass that only makes each vote once.
    """

    layer: keras.Layer
    variables: list
    tensors: list[np.ndarray]
    operations: float
    contenders: dict[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)

    @property
    def routing(self) -> keras_caps.Routing:
        return getattr(self.layer, "routing", self.layer)

    def ours(
        self, pose: Any, activation: Any, *weights: Any, training: bool = True
    ) -> Any:
        with keras.StatelessScope(list(zip(self.variables, weights, strict=True))):
            return self.layer((pose, activation), training=training)

    def routed_by(self, baseline: Callable | None) -> Any:
        """A context in which the layer routes by `baseline`, or by its reference."""

        def run(_: Any, algorithm: Any, children: Any, *tensors: Any, **__: Any) -> Any:
            tensors = tuple(map(keras.ops.convert_to_tensor, tensors))
            if baseline is None:
                return algorithm.reference(children, *tensors)[:2]
            return baseline(algorithm, baselines.inputs_of(children), *tensors)

        # A baseline cannot measure the votes as it routes, so that is done before it.
        scaled = ScaledRouting._route_scaled
        return mock.patch.multiple(type(self.routing), run=run, _route_scaled=scaled)

    def add(self, name: str, baseline: Callable | None) -> None:
        def contender(*tensors: Any, **options: Any) -> Any:
            with self.routed_by(baseline):
                return self.ours(*tensors, **options)

        self.contenders[name] = contender


def _inputs(spec: Spec, batch: int, children: int) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    shape = (batch, 14, 14, children) if spec.form == "conv" else (batch, children)
    activation = random.uniform(size=shape)
    # A spectral baseline's gradient means nothing at a tie, so something must agree.
    if spec.form == "votes":
        pose = random.normal(size=(batch, spec.parents, children, spec.dim))
        pose += pose[:, :, :1].copy()
    else:
        pose = random.normal(size=(*shape, spec.child_dim))
        if spec.routing == "spectral":
            activation[:, 0] = math.sqrt(children)
    return [x.astype("float32") for x in (pose / math.sqrt(spec.child_dim), activation)]


def make_case(name: str, batch: int, scale: int = 1, **options: Any) -> Case:
    """`name` is a key of `names.SPECS`, and `scale` multiplies the children."""
    keras.utils.set_random_seed(0)
    spec = SPECS[name]
    if name.endswith("-odd") and batch > 8:
        batch -= 3
    transform = {"conv": "matrix", "residual": "residual"}.get(spec.form, "linear")
    options |= {"transform": transform, "share_transform": spec.form == "shared"}
    layer = keras_caps.layers.ROUTINGS[spec.routing](spec.parents, spec.dim, **options)
    votes = batch * spec.children * scale * spec.parents * spec.dim
    cost = {"votes": 0, "residual": spec.child_dim + spec.dim}.get(
        spec.form, spec.child_dim
    )
    if spec.form == "conv":
        layer = keras_caps.ConvCapsule2D(layer, 3, strides=2)
        votes, cost = votes * 9 * 6 * 6, math.isqrt(spec.dim)
    inputs = _inputs(spec, batch, spec.children * scale)
    layer.build([x.shape for x in inputs])
    variables = layer.trainable_weights
    weights = [keras.ops.convert_to_numpy(x) for x in variables]

    case = Case(layer, variables, [*inputs, *weights], 2 * votes * cost)
    case.contenders[OURS] = case.ours
    if spec.routing == "spectral":
        case.add("svd", functools.partial(baselines.spectral, solve=baselines.by_svd))
    case.add("einsum", baselines.BASELINES.get(spec.routing))
    return case
