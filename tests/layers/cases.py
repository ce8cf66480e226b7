"""The layers that the contract covers. A new layer needs one entry in `CASES`."""

import dataclasses
import itertools
from collections.abc import Callable

import keras
import numpy as np

import keras_caps as kc
from keras_caps.settings import ALGORITHMS
from tests import layer_oracles as np_layers
from tests import oracles

falling = keras.optimizers.schedules.PolynomialDecay


@keras.saving.register_keras_serializable("tests")
class ScaledCopies(keras.layers.Layer):
    """A user's own transform."""

    def __init__(self, parents, **kwargs):
        super().__init__(**kwargs)
        self.parents = parents

    def build(self, input_shape):
        shape = self.parents, input_shape[0][-1]
        self.scale = self.add_weight(shape=shape, initializer="he_normal", name="scale")

    def call(self, capsules):
        return capsules[0][:, None] * self.scale[:, None]

    def get_config(self):
        return {**super().get_config(), "parents": self.parents}


@keras.saving.register_keras_serializable("tests")
class MeanRouting(kc.Routing):
    """A user's own routing."""

    def route(self, votes, activation):
        pose = keras.ops.sum(votes * activation[:, None, :, None], axis=2)
        return pose, keras.ops.sigmoid(keras.ops.sum(pose, axis=-1))


@keras.saving.register_keras_serializable("tests")
class SecondInput(keras.layers.Layer):
    """Gives a layer that takes two inputs a second one, made from the first."""

    def __init__(self, inner, **kwargs):
        super().__init__(**{"dtype": inner.dtype_policy, "autocast": False, **kwargs})
        self.inner = inner

    def build(self, input_shape):
        pass

    def call(self, inputs):
        if isinstance(self.inner, kc.LabelAwareAttention):
            return self.inner(inputs, keras.tree.flatten(inputs)[0][:, 0])

        if isinstance(self.inner, kc.CropCapsules):
            shorter = keras.tree.map_structure(lambda x: x[:, 1:], inputs)
            return self.inner([inputs, shorter])

        activation = keras.tree.flatten(inputs)[:2][-1]  # or a lone pose

        def changed(x):
            return x * x + (0.1 if x is activation else 0)

        return self.inner([inputs, keras.tree.map_structure(changed, inputs)])

    def get_config(self):
        inner = keras.saving.serialize_keras_object(self.inner)
        return {**super().get_config(), "inner": inner}

    @classmethod
    def from_config(cls, config):
        inner = keras.saving.deserialize_keras_object(config["inner"])
        return cls(**{**config, "inner": inner})


@dataclasses.dataclass
class Case:
    """`make` takes keyword arguments for the layer, or for the routing it wraps."""

    make: Callable
    shapes: tuple
    oracle: Callable
    # Whether weight options and `jit_compile` can be passed to `make`.
    has_kernel: bool = True
    routes: bool = True

    def inputs(self, batch=3, seed=0):
        random = np.random.default_rng(seed)
        pose, *rest = ((batch, *shape) for shape in self.shapes)
        values = [
            random.normal(size=pose),
            *(random.uniform(0.2, 0.9, s) for s in rest),
        ]
        return [np.float32(x) for x in values]

    def model(self, **options):
        """A functional model of the layer alone, with no weight at a special value."""
        keras.utils.set_random_seed(0)
        layer = self.make(**options)
        inputs = [keras.Input(shape) for shape in self.shapes]
        model = keras.Model(packed(inputs), layer(packed(inputs)))
        random = np.random.default_rng(0)
        statistics = [w for w in layer.non_trainable_weights if "moving" in w.name]
        for weight in layer.trainable_weights + statistics:
            noise = random.normal(scale=0.05, size=weight.shape)
            weight.assign(keras.ops.convert_to_numpy(weight) + noise)
        return model, layer

    def expected(self, layer, inputs, weights=None, constants=None):
        """The first call fills the dict `constants`, and later ones keep to it."""
        variables = layer.trainable_weights
        weights = weights or [keras.ops.convert_to_numpy(v) for v in variables]
        values = {
            id(v): np.asarray(w, float) for v, w in zip(variables, weights, strict=True)
        }
        values |= {
            id(v): np.asarray(v.numpy(), float) for v in layer.non_trainable_weights
        }
        constants, count = {} if constants is None else constants, itertools.count()

        def read(variable):
            return values[id(variable)]

        read.constant = lambda x: constants.setdefault(next(count), x)
        return oracles.per_example(lambda *x: self.oracle(layer, read, *x), *inputs)


def packed(inputs):
    return list(inputs) if len(inputs) > 1 else inputs[0]


def capsules(*shape):
    return shape, shape[:-1]


def of(cls, *args, **fixed):
    return lambda **options: cls(*args, **{**fixed, **options})


def wrapped(cls, make_routing, *args, **fixed):
    return lambda **options: cls(make_routing(**options), *args, **fixed)


def own_transform(make):
    return lambda: make(transform=ScaledCopies(3))


DENSE, SEQUENCE, GRID = capsules(12, 4), capsules(7, 3, 4), capsules(5, 4, 2, 4)
VOTES = (3, 12, 4), (12,)
PLAIN = {"has_kernel": False, "routes": False}


def small(name):
    """A registered routing at one small size, and with two iterations at most."""
    options = {"iterations": 2, "temperature": 0.5}
    options = {k: v for k, v in options.items() if k in ALGORITHMS[name].settings}
    return of(kc.layers.ROUTINGS[name], 3, 4, **options)


ROUTINGS = {name: small(name) for name in kc.layers.ROUTINGS}
spectral, em, dynamic, agglomerative = map(
    small, ["spectral", "em", "dynamic", "agglomerative"]
)
self_routing = small("self")
FIRST_FOUR = list(ROUTINGS)[:4]
# Those whose fast paths are not for given votes.
WEIGHING = ["self-attention", "self", "interest"]

CASES = {
    # Every registered routing has a case. Those below it replace some with richer ones.
    **{
        name: Case(of(make, return_couplings=True), DENSE, np_layers.dense)
        for name, make in ROUTINGS.items()
    },
    "spectral": Case(spectral, DENSE, np_layers.dense),
    "spectral-few-children": Case(
        of(kc.SpectralCapsule, 3, 7), capsules(4, 4), np_layers.dense
    ),
    "spectral-svd": Case(
        of(kc.SpectralCapsule, 3, 5, solver="svd", eta=4.0, transform="linear"),
        DENSE,
        np_layers.dense,
    ),
    "spectral-given-votes": Case(spectral, VOTES, np_layers.dense, has_kernel=False),
    "em": Case(of(kc.EMRouting, 3, 5, return_couplings=True), DENSE, np_layers.dense),
    "em-given-votes": Case(em, VOTES, np_layers.dense, has_kernel=False),
    "dynamic": Case(
        of(kc.DynamicRouting, 3, 5, kl_weight=0.8, return_couplings=True),
        DENSE,
        np_layers.dense,
    ),
    "agglomerative": Case(
        of(agglomerative, iterations=3, temperature=falling(0.6, 10, 0.3), cooling=2),
        DENSE,
        np_layers.dense,
    ),
    # MIND, whose twelve children make three of its four interests.
    "interest": Case(
        of(kc.InterestRouting, 4, 5, iterations=2, tie_parents=True, adaptive=True),
        DENSE,
        np_layers.dense,
    ),
    "own-routing": Case(of(MeanRouting, 3, 5), DENSE, np_layers.dense),
    "conv1d-dynamic": Case(
        wrapped(kc.ConvCapsule1D, dynamic, 3, dilation_rate=2, padding="same"),
        SEQUENCE,
        np_layers.convolution,
    ),
    "conv2d-em": Case(
        wrapped(kc.ConvCapsule2D, of(em, transform="matrix"), (3, 2), strides=(2, 1)),
        GRID,
        np_layers.convolution,
    ),
    "conv3d-self": Case(
        wrapped(kc.ConvCapsule3D, self_routing, (2, 1, 2), strides=(1, 1, 2)),
        capsules(3, 2, 4, 2, 4),
        np_layers.convolution,
    ),
    "class-em": Case(
        wrapped(kc.ClassCapsule, of(em, transform="matrix")),
        GRID,
        np_layers.class_capsule,
    ),
    "linear": Case(
        of(kc.LinearTransform, 3, 5, shared=True),
        DENSE,
        np_layers.transform,
        routes=False,
    ),
    "matrix": Case(
        of(kc.MatrixTransform, 3, 4), DENSE, np_layers.transform, routes=False
    ),
    "residual": Case(
        of(kc.ResidualTransform, 3, 5, hidden_dim=6),
        DENSE,
        np_layers.transform,
        routes=False,
    ),
    "primary": Case(
        of(kc.PrimaryCapsule, 3, 4), [(6,)], np_layers.primary, routes=False
    ),
    "primary1d": Case(
        of(kc.PrimaryConvCapsule1D, 2, 4, 2, dilation_rate=2, padding="causal"),
        [(7, 3)],
        np_layers.primary_convolution,
        routes=False,
    ),
    "primary2d": Case(
        of(kc.PrimaryConvCapsule2D, 2, 4, 3, strides=2, activation="squash"),
        [(6, 5, 3)],
        np_layers.primary_convolution,
        routes=False,
    ),
    "primary3d": Case(
        of(kc.PrimaryConvCapsule3D, 2, 4, (2, 3, 1), padding="same"),
        [(3, 4, 2, 3)],
        np_layers.primary_convolution,
        routes=False,
    ),
    "activation": Case(
        of(kc.CapsuleActivation, logits=True), DENSE, np_layers.activation, **PLAIN
    ),
    "pose": Case(of(kc.CapsulePose, weighted=True), GRID, np_layers.pose, **PLAIN),
    "from-vectors": Case(
        kc.CapsulesFromVectors, GRID[:1], np_layers.from_vectors, **PLAIN
    ),
    "from-long-vectors": Case(
        of(kc.CapsulesFromVectors, squash="exponential"),
        DENSE[:1],
        np_layers.from_vectors,
        **PLAIN,
    ),
    "normalization": Case(
        kc.CapsuleNormalization, SEQUENCE, np_layers.normalization, **PLAIN
    ),
    "upsample": Case(
        of(kc.UpsampleCapsules, (2, 3)), GRID, np_layers.upsample, **PLAIN
    ),
    **{
        name: Case(
            wrapped(SecondInput, make), shapes, np_layers.with_second_input, **PLAIN
        )
        for name, make, shapes in [
            ("add", kc.AddCapsules, SEQUENCE),
            ("concatenate", kc.ConcatenateCapsules, SEQUENCE),
            ("crop", kc.CropCapsules, SEQUENCE),
            ("label-aware", of(kc.LabelAwareAttention, sharpness=0.7), DENSE),
        ]
    },
    **{
        name: Case(make, DENSE[:1], np_layers.stand_in, **PLAIN)
        for name, make in [
            ("kaggle", of(kc.compat.kaggle.Capsule, 3, 5, 2)),
            ("bojone", of(kc.compat.bojone.Capsule, 3, 5, 2, share_weights=False)),
            ("guo", of(kc.compat.guo.CapsuleLayer, 3, 5, 2)),
        ]
    },
    "head": Case(
        of(kc.CapsuleHead, 3, capsule_dim=4), [(3, 2, 5)], np_layers.head, **PLAIN
    ),
    "dropout": Case(of(kc.CapsuleDropout, 0.1), DENSE, np_layers.unchanged, **PLAIN),
    "flatten": Case(kc.FlattenCapsules, GRID, np_layers.flatten, **PLAIN),
    "select": Case(kc.SelectCapsule, DENSE, np_layers.select, **PLAIN),
    "spread-margin": Case(kc.SpreadMargin, [(5,)], np_layers.unchanged, **PLAIN),
}
# These have no op that another case lacks, so converting them is `slow`.
REPEATS = {
    "em-given-votes", "own-routing", "linear", "matrix", "residual", "primary1d",
    "from-vectors", "pose", "kaggle",
}  # fmt: skip
