"""Trains each routing on one virtual device and on two. Run in a fresh process."""

import contextlib

from tests import virtual_devices  # noqa: F401  (before Keras starts)

# isort: split
import keras
import numpy as np

import keras_caps as kc
from keras_caps_cli.startup import on_all_devices

random = np.random.default_rng(0)
poses, labels = np.float32(random.normal(size=(24, 6, 4))), np.arange(24) % 3
falling = keras.optimizers.schedules.PolynomialDecay(1.0, 4, 0.2)


def train(scope):
    with scope as devices:
        keras.utils.set_random_seed(0)
        inputs, margin = keras.Input((6, 4)), kc.SpreadMargin(falling)
        routings = [
            kc.SpectralCapsule(3, 4, eta=falling),
            kc.EMRouting(3, 4, iterations=2),
            kc.DynamicRouting(3, 4, iterations=2),
            kc.AgglomerativeRouting(3, 4, iterations=2, temperature=falling),
        ]
        scores = [kc.CapsuleActivation()(routing(inputs)) for routing in routings]
        model = keras.Model(inputs, margin(keras.layers.Average()(scores)))
        model.compile(keras.optimizers.SGD(0.5), kc.losses.SpreadLoss(margin))
        start = [w.numpy() for w in model.trainable_weights]
        model.fit(poses, labels, batch_size=8, shuffle=False, verbose=0)
        steps = [int(w.numpy()) for w in model.weights if w.name == "step"]
        assert steps == [3, 3, 3], steps
        ends = zip(model.trainable_weights, start, strict=True)
        return devices, [weight.numpy() - before for weight, before in ends]


_, alone = train(contextlib.nullcontext(1))
count, together = train(on_all_devices())
assert count == 2
for expected, change in zip(alone, together, strict=True):
    assert np.abs(expected).max() > 1e-5
    np.testing.assert_allclose(change, expected, atol=1e-6, rtol=1e-3)
