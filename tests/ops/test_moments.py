"""The sums that scale a routing's children, at sizes where they have a kernel."""

import numpy as np
import pytest
from keras import ops

import keras_caps as kc
from keras_caps.backend.native import program
from keras_caps.ops.moments import moments
from keras_caps.ops.select import Options
from tests import backends


def by_numpy(v, a):
    weighted = v * a[:, None, :, None]
    energy = np.mean(weighted**2, axis=(1, 3)).sum(axis=1)
    together = np.mean(weighted.sum(axis=2) ** 2, axis=(1, 2))
    return np.stack(
        [
            np.sin(v).sum(axis=(1, 2, 3)),
            a.sum(axis=1),
            (a**2).sum(axis=1),
            energy,
            together,
        ]
    )


@pytest.mark.parametrize("with_sum", [True, False])
@pytest.mark.parametrize("shape", [(1, 1, 431, 7), (3, 5, 37, 19), (2, 1, 21, 150)])
def test_the_kernel_matches_numpy_and_its_differences(shape, with_sum):
    random, count = np.random.default_rng(0), 4 + with_sum
    inputs = random.normal(size=shape), random.uniform(size=shape[::2])
    upstream = random.normal(size=(count, shape[0]))

    def run(v, a):
        v, a = (ops.cast(x, "float32") for x in (v, a))
        same, *sums = moments(v, a, with_sum, Options("auto"))
        return ops.stack([ops.sum(ops.sin(same), (1, 2, 3)), *sums])

    tensors = [ops.array(np.float32(x)) for x in inputs]
    run(*tensors)
    before = program.calls()
    backends.assert_all_close(run(*tensors), by_numpy(*inputs)[:count])
    assert program.calls() == before + 1

    for i, x in enumerate(inputs):
        direction = random.normal(size=x.shape)

        def changed(own, others=inputs, i=i):
            return [*others[:i], own, *others[i + 1 :]]

        ends = [by_numpy(*changed(x + h * direction))[:count] for h in (1e-5, -1e-5)]
        expected = np.sum((ends[0] - ends[1]) * upstream) / 2e-5
        found = backends.gradient(
            lambda own: run(*changed(own, tensors)) * ops.array(np.float32(upstream)),
            tensors[i],
        )
        slope = np.sum(backends.arrays(found)[0] * direction)
        np.testing.assert_allclose(slope, expected, rtol=1e-3)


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
