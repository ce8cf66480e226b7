"""With default arguments, every routing starts in range and has gradients."""

import keras
import numpy as np
import pytest
from scipy.special import logit

import keras_caps as kc
from keras_caps.layers import ROUTINGS
from tests import layer_oracles as np_layers
from tests.backends import BACKEND, arrays, assert_all_close
from tests.layers import cases, checks
from tests.layers.cases import Case, of, wrapped

# JAX compiles each eager op for each shape, and the contract covers its maths.
pytestmark = [pytest.mark.slow] * (BACKEND == "jax")
every_routing = pytest.mark.parametrize("name", ROUTINGS)


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(7)


def normal(*shape):
    return np.float32(np.random.default_rng(7).normal(size=shape))


def assert_in_range(activation):
    (activation,) = arrays(activation)
    assert 0.15 < activation.mean() < 0.9
    assert np.mean((activation > 0.02) & (activation < 0.98)) > 0.9


def eight_routings(name, kind):
    """The shape of the input, and the layers."""
    routing = ROUTINGS[name]
    if kind == "dense":
        return (12,), [kc.PrimaryCapsule(8, 8), *(routing(8, 8) for _ in range(8))]
    hidden = [kc.ConvCapsule1D(routing(4, 8), 3, padding="same") for _ in range(7)]
    last = kc.ClassCapsule(routing(8, 8))
    return (6, 5), [kc.PrimaryConvCapsule1D(4, 8), *hidden, last]


@every_routing
@pytest.mark.parametrize("kind", ["dense", "convolutional"])
@pytest.mark.sampled(*(f"dense-{name}" for name in ROUTINGS), "convolutional-em")
def test_a_deep_stack_starts_in_range_and_every_layer_has_a_gradient(name, kind):
    shape, layers = eight_routings(name, kind)
    # Four examples at each of three scales. No example affects another.
    inputs = np.concatenate([scale * normal(4, *shape) for scale in (0.01, 1, 100)])
    capsules = inputs
    for layer in layers:
        capsules = layer(capsules)
        for activation in np.split(arrays(capsules[1])[0], 3):
            assert_in_range(activation)

    model = keras.Sequential([keras.Input(shape), *layers, kc.CapsuleActivation()])
    gradients = iter(checks.differentiate(model, [inputs[4:8]])[2][1:])
    for layer in layers:
        sizes = [np.abs(next(gradients)).max() for _ in layer.trainable_weights]
        assert 1e-4 < max(sizes) < 1e4


@every_routing
@pytest.mark.parametrize("children", [2, 5000])
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.sampled("False-5000-self-attention", "True-5000-dynamic", "True-2-em")
def test_any_number_of_children_starts_in_range(name, children, shared):
    layer = ROUTINGS[name](10, 8, share_transform=shared)
    assert_in_range(layer(normal(4, children, 8))[1])


@every_routing
@pytest.mark.sampled("spectral", "dynamic", "inverted-attention")
def test_coordinates_saturate_nothing(name):
    layer = kc.ClassCapsule(ROUTINGS[name](10, 8), coordinate_addition=True)
    assert_in_range(layer(normal(3, 12, 12, 4, 8))[1])


def test_the_head_that_parents_share_starts_them_at_no_extreme():
    # With coordinates, all the parents' poses start alike.
    for _ in range(20):
        routing = kc.InvertedAttentionRouting(10, 8)
        layer = kc.ClassCapsule(routing, coordinate_addition=True)
        (activation,) = arrays(layer(normal(3, 6, 6, 4, 8))[1])
        assert 0.25 < activation.mean() < 0.75


def test_agglomerative_routing_matches_numpy_for_thousands_of_alike_children():
    layer = kc.AgglomerativeRouting(3, 8, share_transform=True)
    poses = normal(1, 1, 8) + 0.1 * normal(1, 4000, 8)
    activation = layer(poses)[1][0]
    read = lambda weight: np.float64(weight.numpy())  # noqa: E731
    expected = np_layers.dense(layer, read, np.float64(poses[0]), np.ones(4000))[1]
    assert_all_close(activation, expected)


@every_routing
@pytest.mark.sampled("spectral", "self-attention", "agglomerative")
def test_repeating_the_children_saturates_nothing(name):
    layer = ROUTINGS[name](5, 16, share_transform=True)
    tokens = normal(6, 1, 32) + normal(6, 14, 32)
    once, repeated = (arrays(layer(np.tile(tokens, (1, n, 1))))[1] for n in (1, 8))
    assert_in_range(repeated)
    assert np.abs(repeated - once).mean() < 0.1


@every_routing
@pytest.mark.parametrize("kind", ["dense", "convolution", "causal", "class"])
@pytest.mark.sampled("dense-variational", "convolution-dynamic", "causal-em")
def test_the_published_and_the_default_layer_match_numpy(name, kind):
    for as_published in True, False:
        make = of(cases.ROUTINGS[name], as_published=as_published)
        case = {
            "dense": Case(make, cases.DENSE, np_layers.dense),
            "convolution": Case(
                wrapped(kc.ConvCapsule1D, make, 2, padding="same"),
                cases.SEQUENCE,
                np_layers.convolution,
            ),
            "causal": Case(
                wrapped(kc.ConvCapsule1D, make, 3, strides=2, padding="causal"),
                cases.SEQUENCE,
                np_layers.convolution,
            ),
            "class": Case(
                wrapped(kc.ClassCapsule, make), cases.GRID, np_layers.class_capsule
            ),
        }[kind]
        checks.assert_matches_oracle(case)


@every_routing
@pytest.mark.sampled("em", "dynamic")
def test_a_causal_convolution_knows_nothing_of_later_steps(name):
    layer = kc.ConvCapsule1D(ROUTINGS[name](3, 4), 3, padding="causal")
    series = normal(2, 9, 2, 4)
    whole = arrays(layer(series))
    assert_all_close(layer(series[:, :5]), [x[:, :5] for x in whole])


@every_routing
@pytest.mark.sampled("self", "variational")
def test_one_capsule_learns_a_rare_label_from_batches_of_one(name):
    random = np.random.default_rng(7)
    features = np.float32(random.normal(size=(800, 4)))
    labels = np.float32(features[:, 0] > 1.28)  # one in ten
    layers = kc.PrimaryCapsule(4, 8), ROUTINGS[name](1, 8), kc.CapsuleActivation()
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy")
    model.fit(features[:400], labels[:400], batch_size=1, verbose=0)
    scores = arrays(model(features[400:]))[0][:, 0]
    assert scores[labels[400:] == 0].mean() < 0.12
    assert scores[labels[400:] == 1].mean() > 0.3


def test_half_precision_keeps_a_confident_logit():
    inputs = normal(2, 6, 4)
    logits = []
    for dtype in "float32", "mixed_bfloat16":
        keras.utils.set_random_seed(7)
        routing = kc.DynamicRouting(3, 4, dtype=dtype)
        routing.build(inputs.shape)
        routing.calibration.assign(np.float32([[0] * 3, [2.5] * 3, [0] * 3]))
        head = kc.CapsuleActivation(logits=True, dtype="float32")
        model = keras.Sequential([keras.Input((6, 4)), routing, head])
        logits += arrays(model(inputs))
    assert logits[0].min() > logit(1 - 2**-8)  # which bfloat16 would round to 1
    assert_all_close(*logits, 1e-3)


@pytest.mark.parametrize("shape", [(5,), (7, 5), (3, 2, 5)])
def test_a_head_takes_a_vector_tokens_or_a_feature_map(shape, tmp_path):
    head = kc.CapsuleHead(3, capsule_dim=4, activation="softmax")
    model, inputs = keras.Sequential([keras.Input(shape), head]), normal(2, *shape)
    model.save(tmp_path / "head.keras")
    (scores,) = arrays(keras.saving.load_model(tmp_path / "head.keras")(inputs))
    (presence,) = Case(None, [shape], np_layers.head).expected(head, [inputs])
    odds = presence / (1 - presence)
    assert_all_close(scores, odds / odds.sum(axis=1, keepdims=True))
