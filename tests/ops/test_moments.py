"""The scaling of a routing's children by factors that come from their sums."""

import numpy as np
import pytest

import keras_caps as kc
from keras_caps.backend.native import program
from keras_caps.ops import terms
from keras_caps.ops.moments import Rescaling, rescale
from keras_caps.ops.select import Options
from tests import backends


def factors(total, squared, energy, *together):
    return total / squared, terms.inverse_root(energy), squared, *together


def by_numpy(kind, scales_vectors, v, a):
    def one(v, a):
        weighted = v * a[..., None]
        # The children are the activation's axes, and any parents come before them.
        by_child = weighted.reshape(-1, a.size, v.shape[-1])
        energy = np.mean(by_child**2, axis=(0, 2)).sum()
        by_type = weighted.reshape(-1, *v.shape[-2:]).sum(axis=0)
        together = {
            "three": [],
            "together": [np.mean(by_child.sum(axis=1) ** 2)],
            "by_type": [np.mean(by_type**2, axis=1).sum()],
        }[kind]
        sizes = [[size] for size in (np.sum(a**2), *together)]
        a = a * a.sum() / np.sum(a**2)
        scaled = (v / energy**0.5, a) if scales_vectors else (v, a / energy**0.5)
        return *scaled, *sizes

    return [np.array(x) for x in zip(*map(one, v, a), strict=True)]


@pytest.mark.parametrize("path", ["kernel", "portable"])
@pytest.mark.parametrize(
    "kind, scales_vectors, vectors_shape, activation_shape",
    [
        ("three", True, (1, 431, 7), (1, 431)),
        ("together", False, (3, 5, 37, 19), (3, 37)),
        ("together", True, (2, 3, 7, 150), (2, 3, 7)),
        ("by_type", False, (2, 3, 4, 5, 16), (2, 3, 4, 5)),
    ],
)
def test_both_paths_match_numpy_and_its_differences(
    kind, scales_vectors, vectors_shape, activation_shape, path
):
    random = np.random.default_rng(0)
    inputs = random.normal(size=vectors_shape), random.uniform(size=activation_shape)

    def oracle(v, a):
        return by_numpy(kind, scales_vectors, v, a)

    def run(v, a):
        return rescale(Rescaling(kind, factors, scales_vectors), v, a, Options(path))

    cotangents = [random.normal(size=x.shape) for x in oracle(*inputs)]
    before = program.calls()
    outputs, gradients = backends.outputs_and_gradients(run, inputs, cotangents)
    assert (program.calls() >= before + 2) == (path == "kernel")
    backends.assert_all_close(outputs, oracle(*inputs))
    backends.assert_gradients_match(oracle, inputs, cotangents, gradients, 1e-3)


@pytest.mark.parametrize("shared", [True, False])
def test_a_large_layer_agrees_with_its_reference(shared):
    random = np.random.default_rng(0)
    inputs = [np.float32(random.normal(size=(3, 50, 70)))]
    inputs.append(np.float32(random.uniform(size=(3, 50)) * [[1], [0], [9]]))
    layer, found = kc.DynamicRouting(3, 4, share_transform=shared), []
    layer.build([x.shape for x in inputs])
    cotangents = [random.normal(size=(3, 3, 4)), random.normal(size=(3, 3))]
    for layer.compute_path in "kernel", "reference":
        outputs, gradients = backends.outputs_and_gradients(
            lambda *x: layer(x, training=True), inputs, cotangents
        )
        found.append([*outputs, *gradients])
    backends.assert_all_close(*found)
