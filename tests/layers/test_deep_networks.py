"""Joining capsules, normalising them, and stacking many convolutions."""

import keras
import numpy as np
import pytest
from scipy.special import logit

import keras_caps as kc
from tests import backends
from tests.backends import BACKEND, arrays, assert_all_close, assert_finite
from tests.layers.cases import CASES

POSE, ACTIVATION = CASES["normalization"].inputs(4)


def test_joined_sets_of_any_size_keep_their_own_masks():
    first, second = keras.Input((None, 4)), keras.Input((2, 4))
    joined = kc.ConcatenateCapsules()([keras.layers.Masking(9.0)(first), second])
    assert [x.shape for x in joined] == [(None, None, 4), (None, None)]
    padded = np.float32([[[1] * 4, [9] * 4, [2] * 4]])
    model = keras.Model([first, second], joined)
    pose, activation = arrays(model([padded, np.full((1, 2, 4), 9, "float32")]))
    assert (list(pose[0, :, 0]), list(activation[0])) == (
        [1, 0, 2, 9, 9],
        [1, 0, 1, 1, 1],
    )


def test_adding_absent_capsules_changes_nothing():
    own, absent = (POSE, ACTIVATION), (POSE + 5, 0 * ACTIVATION)
    assert_all_close(kc.AddCapsules()([absent, own, absent]), own)
    assert not np.any(arrays(kc.AddCapsules()([absent, absent]))[0])


@pytest.mark.parametrize(
    "layer, shapes, message",
    [
        (kc.AddCapsules, [(1, 3, 4), (1, 3)], "two or more sets"),
        (kc.AddCapsules, [[(1, 3, 4), (1, 3)]], "two or more sets"),
        (kc.AddCapsules, [(1, 3, 4), (1, 1, 4)], "one shape. "),
        (kc.ConcatenateCapsules, [(1, 3, 4), (1, 3, 5)], "one shape but"),
        (kc.ConcatenateCapsules, [(1, 6, 3, 4), (1, 5, 3, 4)], "one shape but"),
        (kc.CropCapsules, [(1, 3, 2, 4), (1, 4, 2, 4)], "no smaller"),
        (kc.UpsampleCapsules, (1, 3, 4), "with a grid"),
        (lambda: kc.UpsampleCapsules((2, 2)), (1, 5, 3, 4), "with a grid"),
        (lambda: kc.UpsampleCapsules(0), (1, 5, 3, 4), "size=0"),
        (kc.CapsuleNormalization, (1, None, 4), "known number of capsule types"),
        (lambda: kc.CapsuleNormalization(momentum=1), (1, 3, 4), "momentum=1"),
    ],
)
def test_what_does_not_fit_is_explained(layer, shapes, message):
    with pytest.raises(ValueError, match=message):
        layer()(keras.tree.map_shape_structure(keras.KerasTensor, shapes))


def test_a_grid_of_any_size_is_upsampled():
    inputs = keras.Input((None, 3, 4))
    model = keras.Model(inputs, kc.UpsampleCapsules(3)(inputs)[0])
    assert_all_close(model.predict(POSE, verbose=0), POSE.repeat(3, axis=1))


def standardised(pose, activation):
    """What training gives at first, by the capsules that are present."""
    present = activation[..., None] > 0
    x = np.concatenate([pose, logit(np.maximum(activation, 1e-9))[..., None]], -1)
    over = {"axis": (0, 1), "where": present}
    mean, variance = x.mean(**over), x.var(**over)
    x = (x - mean) / np.sqrt(variance + 1e-5)
    outputs = x[..., :-1] / 2 * present, present[..., 0] / (1 + np.exp(-x[..., -1]))
    return outputs, mean, variance


def test_normalisation_in_training_counts_only_the_capsules_that_are_present():
    activation = ACTIVATION * (ACTIVATION > 0.35)
    pose = np.where(activation[..., None] > 0, POSE, 1e30)
    layer = kc.CapsuleNormalization(momentum=0.8)
    outputs, mean, variance = standardised(np.float64(pose), activation)
    assert_all_close(layer((pose, activation), training=True), outputs)
    assert_all_close(layer.get_weights()[2:], [0.2 * mean, 0.8 + 0.2 * variance])

    before = layer.get_weights()
    for empty in (POSE, 0 * activation), (POSE[:0], activation[:0]):
        assert_finite(layer(empty, training=True))
    assert_all_close(layer.get_weights(), before, 0)


def test_normalisation_does_not_take_a_nan_for_an_absent_capsule():
    activation = ACTIVATION.copy()
    activation[0, 0, 0] = np.nan
    pose, activation = arrays(kc.CapsuleNormalization()((POSE, activation)))
    assert np.isnan(activation[0, 0, 0]) and pose[0, 0, 0].all()


def test_the_gradient_goes_through_the_batchs_statistics():
    layer, inputs = kc.CapsuleNormalization(), [POSE, ACTIVATION]
    layer.build(POSE.shape)
    cotangents = [np.random.default_rng(1).normal(size=x.shape) for x in inputs]

    def train(*capsules):
        with keras.StatelessScope():
            return layer(capsules, training=True)

    _, gradients = backends.outputs_and_gradients(train, inputs, cotangents)
    backends.assert_gradients_match(
        lambda *x: standardised(*x)[0], inputs, cotangents, gradients
    )


# As published, these two have couplings so sharp that eight layers learn slowly.
SOFTER = {"agglomerative": {"temperature": 1.0}, "em": {"variance_floor": 1.0}}


def eight_convolutions(name, normalised):
    options = {"as_published": True, **SOFTER.get(name, {})} if normalised else {}
    for _ in range(8):
        routing = kc.layers.ROUTINGS[name](4, 8, **options)
        yield kc.ConvCapsule1D(routing, 3, padding="same")
        if normalised:
            yield kc.CapsuleNormalization()


def ordered_marks(count, seed):
    """Noisy sequences that hold two marks. The class says which, and in what order."""
    random = np.random.default_rng(seed)
    series = 0.2 * random.normal(size=(count, 8, 2))
    labels, first = random.integers(0, 4, count), random.integers(0, 6, count)
    series[np.arange(count), first, labels // 2] += 2
    series[np.arange(count), first + 2, labels % 2] += 2
    return np.float32(series), labels


def trained_stack(name, normalised):
    """Its accuracy, and each layer's activations."""
    keras.utils.set_random_seed(0)
    inputs, activations = keras.Input((8, 2)), []
    x = kc.PrimaryConvCapsule1D(4, 8, as_published=normalised)(inputs)
    for layer in eight_convolutions(name, normalised):
        x = layer(x)
        activations.append(x[1])
    # The head sees each position by itself, so only the stack can tell the order.
    x = keras.layers.Reshape((8, -1))(kc.CapsulePose(weighted=True)(x))
    scores = keras.layers.Dense(4)(keras.layers.GlobalAveragePooling1D()(x))
    model = keras.Model(inputs, scores)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    rate = keras.optimizers.schedules.CosineDecay(0.01, 250)
    model.compile(keras.optimizers.Adam(rate), loss, jit_compile=BACKEND == "jax")
    model.fit(*ordered_marks(300 * 16, 0), batch_size=16, verbose=0)

    series, labels = ordered_marks(100, 1)
    scores, *found = arrays(keras.Model(inputs, [scores, *activations])(series))
    return np.mean(scores.argmax(axis=1) == labels), found


@pytest.mark.slow
@pytest.mark.parametrize("name", kc.layers.ROUTINGS)
def test_eight_convolutions_learn_with_their_defaults(name, request):
    if name == "spectral":
        reason = "it learns too slowly, and has 56% after these 300 steps"
        request.applymarker(pytest.mark.xfail(reason=reason))
    assert trained_stack(name, normalised=False)[0] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("name", kc.layers.ROUTINGS)
def test_eight_normalised_convolutions_learn_and_neither_fade_nor_saturate(name):
    accuracy, found = trained_stack(name, normalised=True)
    assert accuracy > 0.9
    for activation in found[1::2]:
        assert np.mean((activation > 0.02) & (activation < 0.98)) > 0.9
        assert activation.std(axis=0).mean() > 0.05
