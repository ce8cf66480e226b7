"""Checks that the contract and the tests of single features share."""

import keras
import numpy as np

from tests import backends
from tests.layers.cases import packed


def differentiate(layer, inputs, weights=None, cotangents=None):
    """The outputs, their cotangents, and the gradients of inputs and then weights."""
    weights = weights or backends.arrays([w.value for w in layer.trainable_weights])
    state = [w.value for w in layer.non_trainable_variables]
    specs = layer.compute_output_spec(
        packed([keras.KerasTensor(x.shape) for x in inputs])
    )
    random = np.random.default_rng(0)
    cotangents = cotangents or [
        random.normal(size=y.shape) for y in keras.tree.flatten(specs)
    ]

    def function(*tensors):
        own, given = tensors[len(inputs) :], tensors[: len(inputs)]
        mapping = zip(layer.trainable_variables, own, strict=True)
        mapping = [*mapping, *zip(layer.non_trainable_variables, state, strict=True)]
        with keras.StatelessScope(mapping):
            return layer(packed(given))

    outputs, gradients = backends.outputs_and_gradients(
        function, [*inputs, *weights], cotangents
    )
    return outputs, cotangents, gradients


def assert_matches_oracle(case, batch=3, **options):
    _, layer = case.model(**options)
    inputs = case.inputs(batch)
    weights = backends.arrays([w.value for w in layer.trainable_weights])
    outputs, cotangents, gradients = differentiate(layer, inputs, weights)
    held = {}
    backends.assert_all_close(outputs, case.expected(layer, inputs, None, held), 3e-4)
    backends.assert_gradients_match(
        lambda *x: case.expected(layer, x[: len(inputs)], x[len(inputs) :], held),
        [*inputs, *weights],
        cotangents,
        gradients,
    )


def assert_trains(case, *, dtype=None, compile_options=None, **options):
    """Fits a model with trainable weights before the layer, and after it."""
    keras.utils.set_random_seed(0)
    layer = case.make(dtype=dtype, **options)
    inputs = [keras.Input(shape) for shape in case.shapes]
    before = keras.layers.Dense(case.shapes[0][-1], dtype=dtype)
    outputs = keras.tree.flatten(layer(packed([before(inputs[0]), *inputs[1:]])))
    flat = [keras.layers.Flatten(dtype=dtype)(y) for y in outputs[:2]]
    joined = keras.ops.concatenate(flat, axis=1)
    model = keras.Model(packed(inputs), keras.layers.Dense(1, dtype=dtype)(joined))
    model.compile(
        keras.optimizers.SGD(1e-3, clipnorm=1), "mse", **compile_options or {}
    )

    start = {id(w): w.numpy().copy() for w in model.trainable_weights}
    data, targets = packed(case.inputs(8)), np.full((8, 1), 3, "float32")
    six_times = keras.tree.map_structure(
        lambda x: np.concatenate([x] * 6), (data, targets)
    )
    model.fit(*six_times, batch_size=8, shuffle=False, verbose=0)
    backends.assert_finite(layer.get_weights())
    assert all(np.any(w.numpy() != start[id(w)]) for w in layer.trainable_weights)

    def loss():
        # Of the two, this is the one that needs no further compiling.
        found = (
            model.predict_on_batch(data) if backends.BACKEND == "jax" else model(data)
        )
        return np.mean(np.square(backends.arrays(found)[0] - targets))

    # Both losses at one annealing step and with no dropout, so only weights differ.
    trained = loss()
    for weight in model.trainable_weights:
        weight.assign(start[id(weight)])
    assert trained < loss()
    return layer
