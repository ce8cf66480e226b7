"""What the routing layers promise beyond the contract."""

import keras
import numpy as np
import pytest

import keras_caps as kc
from keras_caps import backend
from keras_caps.ops import plan, select
from tests import layer_oracles as np_layers
from tests.backends import BACKEND, arrays, assert_all_close, assert_finite
from tests.layers import cases, checks
from tests.layers.cases import DENSE, ROUTINGS, Case, of, wrapped


def over(argument, values):
    """JAX compiles each eager op for each shape, so there the first four stand in."""
    dear = {*values} - {*cases.FIRST_FOUR} if BACKEND == "jax" else ()
    each = [
        pytest.param(value, id=name, marks=[pytest.mark.slow] * (name in dear))
        for name, value in values.items()
    ]
    return pytest.mark.parametrize(argument, each)


every_routing, every_class = over("make", ROUTINGS), over("cls", kc.layers.ROUTINGS)


@every_routing
@pytest.mark.parametrize("transform", ["residual", "linear", "matrix", "own"])
@pytest.mark.sampled(
    "residual-spectral",
    "matrix-em",
    "linear-dynamic",
    "own-agglomerative",
    "own-self-attention",
    "own-self",
    "matrix-variational",
    "residual-inverted-attention",
    "own-interest",
)
def test_any_transform_with_any_routing(make, transform):
    make = (
        cases.own_transform(make)
        if transform == "own"
        else of(make, transform=transform)
    )
    case = Case(make, DENSE, np_layers.dense)
    _, layer = case.model()
    inputs = case.inputs()
    assert_all_close(layer(inputs), case.expected(layer, inputs), 3e-4)


@pytest.fixture
def small_blocks(monkeypatch):
    """Makes tiny layers take the routes of large ones. Gives the block counts."""
    counts = []

    def spy(function, blocked, shared, original=backend.map_blocks):
        counts.append(blocked[0].shape[0])
        return original(function, blocked, shared)

    monkeypatch.setattr(plan, "FEWEST_CHILDREN_IN_BLOCK", 1)
    monkeypatch.setattr(plan, "CPU_BLOCK", 200)
    monkeypatch.setattr(plan, "ACCELERATOR_BLOCK", 200)
    monkeypatch.setattr(plan, "MOST_BLOCKS_HELD", 1)
    monkeypatch.setattr(plan, "SMALLEST_FOLDED_BATCH", 1)
    monkeypatch.setattr(backend, "map_blocks", spy)
    monkeypatch.setenv(select.PATH_VARIABLE, "portable")
    return counts


def large_route_cases():
    uneven = cases.capsules(13, 4)  # the last block is padded
    for name in cases.ROUTINGS:
        make = ROUTINGS[name]
        # The first four cover JAX's loop over blocks, which is dear to compile.
        is_dear = BACKEND == "jax" and name not in cases.FIRST_FOUR
        marks = [pytest.mark.slow] * is_dear
        # Residual votes do not fold, so those that weigh them hold them whole.
        for transform in ["linear"] + ["residual"] * (name not in cases.WEIGHING):
            couplings = {} if name == "spectral" else {"return_couplings": True}
            case = Case(
                of(make, transform=transform, **couplings), uneven, np_layers.dense
            )
            yield pytest.param(case, id=f"{name}-{transform}", marks=marks)
        conv = wrapped(
            kc.ConvCapsule1D, of(make, transform="linear"), 2, padding="same"
        )
        case = Case(conv, cases.capsules(2, 2, 4), np_layers.convolution)
        yield pytest.param(case, id=f"{name}-convolution", marks=marks)


@pytest.mark.parametrize("case", list(large_route_cases()))
@pytest.mark.sampled(
    "spectral-residual",
    "em-linear",
    "em-convolution",
    "dynamic-linear",
    "agglomerative-residual",
    "self-linear",
    "self-attention-convolution",
    "interest-linear",
)
def test_routing_in_blocks_matches_numpy(case, small_blocks):
    checks.assert_matches_oracle(case)
    assert min(small_blocks) > 1


def test_a_larger_batch_does_not_multiply_the_blocks(small_blocks, monkeypatch):
    monkeypatch.setattr(plan, "FEWEST_CHILDREN_IN_BLOCK", 16)
    layer = kc.EMRouting(2, 2, iterations=1, transform="linear")
    for batch in (10, 100):
        layer(np.ones((batch, 64, 2), "float32"))
    assert set(small_blocks) == {4}


@pytest.mark.parametrize(
    "name, jit_compile",
    [
        pytest.param("dynamic", False, id="uncompiled"),
        ("conv2d-em", BACKEND == "tensorflow"),
        pytest.param("em", BACKEND == "tensorflow", marks=pytest.mark.slow),
        pytest.param("dynamic", BACKEND == "tensorflow", marks=pytest.mark.slow),
    ],
)
@pytest.mark.sampled("uncompiled")
def test_routing_in_blocks_fits_with_a_free_batch_size(name, jit_compile, small_blocks):
    case = cases.CASES[name]
    model, layer = case.model(jit_compile=jit_compile)
    inputs = case.inputs(5)
    expected = case.expected(layer, inputs)
    assert_all_close(model.predict(inputs, 3, verbose=0), expected, 3e-4)
    before = layer.get_weights()
    model.compile("sgd", ["mse"] * len(expected))
    model.fit(inputs, [y + 1 for y in expected], batch_size=3, verbose=0)
    assert_finite(layer.get_weights())
    assert np.any(layer.get_weights()[-1] != before[-1])


@pytest.mark.skipif(BACKEND != "tensorflow", reason="tests TensorFlow's nested XLA")
@pytest.mark.parametrize("step_is_compiled, own_calls", [(False, 1), (True, 0)])
def test_layer_compiles_itself_only_outside_xla(step_is_compiled, own_calls):
    """A nested call would make XLA compile the whole step again for every batch."""
    import tensorflow as tf

    case = cases.CASES["em"]
    _, layer = case.model(jit_compile=True)
    step = tf.function(lambda x: layer(x, training=True), jit_compile=step_is_compiled)
    graph = step.get_concrete_function(tuple(map(tf.constant, case.inputs()))).graph
    attributes = [node.attr for node in graph.as_graph_def().node]
    assert sum(attr["_XlaMustCompile"].b for attr in attributes) == own_calls


@pytest.mark.parametrize("name", ["spectral", "em", "agglomerative", "conv2d-em"])
@pytest.mark.parametrize("path", ["kernel", "portable"])
def test_recomputation_changes_no_gradient(name, path):
    checks.assert_matches_oracle(cases.CASES[name], recompute=True, compute_path=path)


@pytest.mark.parametrize("path", ["kernel", "portable"])
def test_untied_interests_match_numpy_with_no_gradient_through_the_couplings(path):
    case = Case(of(cases.small("interest"), iterations=3), cases.DENSE, np_layers.dense)
    checks.assert_matches_oracle(case, plan.SMALLEST_FOLDED_BATCH, compute_path=path)


def test_self_attention_has_no_kernel_for_given_votes():
    layer = cases.small("self-attention")(compute_path="kernel")
    with pytest.raises(ValueError, match="needs a built-in transform"):
        layer([np.ones((2, *shape), "float32") for shape in cases.VOTES])


@pytest.mark.parametrize(
    "name",
    [
        "dynamic",
        "agglomerative",
        "inverted-attention",
        "conv1d-dynamic",
        "self-attention",
        "self",
    ],
)
def test_folded_votes_match_numpy(name):
    batch = plan.SMALLEST_FOLDED_BATCH
    checks.assert_matches_oracle(cases.CASES[name], batch, compute_path="portable")


@every_class
@pytest.mark.parametrize("children, parents", [(1, 3), (5, 1), (1, 1)])
@pytest.mark.sampled(
    "1-3-spectral",
    "5-1-em",
    "1-1-dynamic",
    "5-1-agglomerative",
    "1-1-variational",
    "1-1-self",
)
def test_one_child_or_one_parent(cls, children, parents):
    case = Case(of(cls, parents, 4), cases.capsules(children, 4), np_layers.dense)
    _, layer = case.model()
    inputs = case.inputs()
    outputs, _, gradients = checks.differentiate(layer, inputs)
    assert_all_close(outputs, case.expected(layer, inputs), 1e-3)
    assert_finite(gradients)


@over("names", {name: [name] * 4 for name in ROUTINGS} | {"all": list(ROUTINGS)})
@pytest.mark.sampled("all")
def test_a_stack_of_four_stays_finite(names):
    layers = [kc.layers.ROUTINGS[name](4, 4) for name in names]
    stack = keras.Sequential([keras.Input((6, 4)), *layers])
    scales = np.array([0, 1e-6, 1e-3, 1, 255, 1e4])[:, None, None]
    poses = np.float32(np.random.default_rng(0).normal(size=(6, 4)) * scales)
    assert_finite(checks.differentiate(stack, [poses]))


@every_routing
@pytest.mark.sampled("spectral", "dynamic", "interest")
def test_shared_transforms_take_any_number_of_children_in_any_order(make):
    inputs = keras.Input((None, 4))
    model = keras.Model(inputs, make(share_transform=True)(inputs))
    random = np.random.default_rng(0)
    for children in (3, 9, 20):
        poses = np.float32(random.normal(size=(2, children, 4)))
        shuffled = model.predict(random.permutation(poses, axis=1), verbose=0)
        assert_all_close(shuffled, model(poses), 1e-3)


@every_routing
@pytest.mark.parametrize(
    "between", [None, kc.FlattenCapsules, of(kc.ResidualTransform, 3, 4, shared=True)]
)
def test_a_masked_child_has_no_effect(make, between):
    layers = [keras.layers.Masking(9.0), *([between()] if between else [])]
    routing = make(share_transform=True)
    if isinstance(routing, kc.SelfRouting) and isinstance(
        layers[-1], kc.ResidualTransform
    ):
        pytest.skip("takes no votes")
    model = keras.Sequential([keras.Input((None, 4)), *layers, routing])
    poses = np.float32(np.random.default_rng(0).normal(size=(2, 6, 4)))
    padded = np.pad(poses, [(0, 0), (1, 2), (0, 0)], constant_values=9.0)
    assert_all_close(model(padded), model(poses))
    assert routing.compute_mask(padded, np.ones((2, 9), bool)) is None


@every_routing
def test_a_masked_child_may_hold_nan(make):
    layer = make()
    pose, activation = cases.CASES["em"].inputs()
    mask = np.broadcast_to(np.arange(12) < 9, (3, 12)).copy()
    expected = layer((pose, activation * mask))
    pose[:, 9:] = np.nan
    assert_all_close(layer((pose, activation), mask=[mask, None]), expected)


@pytest.mark.parametrize("transform", ["linear", "matrix"])
def test_rescaling_the_transforms_leaves_agglomerative_routing_unchanged(transform):
    layer = cases.agglomerative(transform=transform)
    inputs = cases.CASES["em"].inputs()
    expected = layer(inputs)
    kernel = layer.transform_layer.kernel
    scales = 10 ** np.random.default_rng(0).uniform(-3, 3, (12, 1, 3, 1))
    kernel.assign(kernel.numpy() * scales)
    assert_all_close(layer(inputs), expected)


@over("name", {name: name for name in ROUTINGS if name != "self"})
def test_given_votes_are_routed_with_no_transform(name):
    transform, inputs = kc.ResidualTransform(3, 4), cases.CASES["em"].inputs()
    given, fused = (
        ROUTINGS[name](as_published=True, **own)
        for own in ({}, {"transform": transform})
    )
    votes = transform(inputs)
    given(votes), fused(inputs)
    own = [w for w in fused.weights if not any(w is x for x in transform.weights)]
    given.set_weights([w.numpy() for w in own])
    assert_all_close(given(votes), fused(inputs))
    assert given.transform_layer is None

    case = Case(ROUTINGS[name], cases.VOTES, np_layers.dense)
    _, scaled = case.model()
    assert_all_close(scaled(case.inputs()), case.expected(scaled, case.inputs()), 3e-4)


@pytest.mark.parametrize("path", ["kernel", "portable"])
def test_spectral_routing_measures_given_votes_of_any_scale(path):
    case = cases.CASES["spectral-given-votes"]
    _, layer = case.model(compute_path=path)
    votes, activation = case.inputs()
    for vote_scale, activation_scale in (1e-9, 1), (1e9, 1), (1e-4, 1e-6), (1e5, 1e4):
        inputs = [votes * vote_scale, activation * activation_scale]
        assert_all_close(layer(inputs), case.expected(layer, inputs), 3e-4)
        assert_finite(checks.differentiate(layer, inputs)[2])


def test_keras_initialisers_see_one_matrix_of_a_transform():
    layer = kc.LinearTransform(20, 16, kernel_initializer="he_normal")
    layer.build((None, 50, 8))
    assert layer.kernel.numpy().var() == pytest.approx(2 / 8, rel=0.05)
    layer = kc.MatrixTransform(2, 4, kernel_initializer="identity")
    poses = np.float32(np.random.default_rng(0).normal(size=(1, 3, 4)))
    assert_all_close(layer(poses)[0], np.stack([poses, poses], axis=1))


def toy_problem():
    random = np.random.default_rng(0)
    centres, labels = random.normal(size=(15, 20)), random.integers(0, 15, 1500)
    features = np.float32(centres[labels] + 0.5 * random.normal(size=(1500, 20)))
    return features, np.eye(15, dtype="float32")[labels]


def toy_accuracy(layers, epochs):
    features, labels = toy_problem()
    model = keras.Sequential([keras.Input((20,)), *layers, kc.CapsuleActivation()])
    model.compile(keras.optimizers.Adam(3e-3), "binary_crossentropy")
    model.fit(features[:1200], labels[:1200], 30, epochs, verbose=0)
    predicted = arrays(model(features[1200:]))[0].argmax(axis=1)
    return np.mean(predicted == labels[1200:].argmax(axis=1))


def classes_and_depths():
    """Two layers hold the one. All backends start alike, and PyTorch does not trace."""
    for row, cls in enumerate(kc.layers.ROUTINGS.values()):
        yield pytest.param(cls, 1, marks=pytest.mark.slow)
        is_here = ("torch" if row else "tensorflow") == BACKEND
        yield pytest.param(cls, 2, marks=[pytest.mark.slow] * (not is_here))


@pytest.mark.parametrize("cls, depth", list(classes_and_depths()))
def test_learns_15_classes_with_default_arguments(cls, depth):
    def accuracy(seed):
        keras.utils.set_random_seed(seed)
        hidden = [cls(8, 8) for _ in range(depth - 1)]
        return toy_accuracy([kc.PrimaryCapsule(8, 8), *hidden, cls(15, 8)], 10)

    assert accuracy(0) > 0.9


@pytest.mark.slow
def test_em_learns_with_1152_children():
    keras.utils.set_random_seed(0)
    assert toy_accuracy([kc.PrimaryCapsule(1152, 8), kc.EMRouting(15, 8)], 2) > 0.9


@pytest.mark.parametrize(
    "make",
    [
        lambda: kc.SpectralCapsule(0, 4),
        lambda: kc.SpectralCapsule(3, 2.5),
        lambda: kc.SpectralCapsule(True, 4),
        lambda: kc.SpectralCapsule(3, 4, solver="power"),
        lambda: kc.SpectralCapsule(3, 4, eta=float("nan")),
        lambda: kc.EMRouting(3, 4, iterations=0),
        lambda: kc.EMRouting(3, 4, variance_floor=0),
        lambda: kc.EMRouting(3, 4, transform="conv"),
        lambda: kc.EMRouting(3, 4, jit_compile="yes"),
        lambda: kc.EMRouting(3, 4, transform=kc.LinearTransform(2, 4)).build((1, 5, 4)),
        lambda: kc.EMRouting(
            3, 4, transform=cases.ScaledCopies(3), share_transform=True
        ),
        lambda: kc.EMRouting(3, 5, transform="matrix").build((1, 5, 5)),
        lambda: kc.EMRouting(3, 4, transform="matrix").build((1, 5, 9)),
        lambda: kc.EMRouting(3, 4).build((1, None, 4)),
        lambda: kc.EMRouting(3, 4).build([(1, 2, 5, 4), (1, 5)]),
        lambda: kc.DynamicRouting(3, 4, kl_weight=-1),
        lambda: kc.AgglomerativeRouting(3, 4, temperature=0),
        lambda: kc.AgglomerativeRouting(3, 4, cooling="fast"),
        lambda: kc.DynamicRouting(3, 4, as_published="yes"),
        lambda: cases.MeanRouting(3, 4, as_published=False),
        lambda: kc.CapsuleHead(3, routing="mean"),
        lambda: kc.CapsuleDropout(1.0),
        lambda: kc.ConvCapsule2D("em", 3),
        lambda: kc.ConvCapsule2D(cases.em(), (3, 3, 3)),
        lambda: kc.ConvCapsule2D(cases.em(), 3, padding="causal"),
        lambda: kc.ConvCapsule1D(cases.em(), 5).build((1, 4, 2, 4)),
        lambda: kc.PrimaryConvCapsule1D(2, 4, 3, strides=2, dilation_rate=2),
    ],
)
def test_a_senseless_argument_is_explained(make):
    with pytest.raises(ValueError, match=r"(?s)[Ee]xpect.*Received"):
        make()


@pytest.mark.parametrize(
    "shape, advice", [((120,), "PrimaryCapsule"), ((6, 6, 4, 8), "FlattenCapsules")]
)
def test_the_error_names_the_layer_to_put_between(shape, advice):
    with pytest.raises(ValueError, match=advice):
        kc.SpectralCapsule(3, 4)(keras.Input(shape))


def test_a_built_layer_refuses_another_number_of_children():
    layer = cases.dynamic()
    layer(np.ones((1, 5, 4)))
    with pytest.raises(ValueError, match=r"built for \[children, dim\] = \[5, 4\]"):
        layer(np.ones((1, 1, 4)))


def squashed_grid(side):
    keras.utils.set_random_seed(0)
    features = np.float32(np.random.default_rng(0).normal(size=(3, side, side, 8)))
    return kc.PrimaryConvCapsule2D(4, 8, activation="squash")(features)


@pytest.mark.parametrize("size, iterations", [(3, 3), (3, 1), (1, 3)])
def test_published_dynamic_convolutions_neither_fade_nor_saturate(size, iterations):
    capsules = squashed_grid(12)
    for _ in range(8):
        routing = kc.DynamicRouting(4, 8, iterations=iterations, as_published=True)
        capsules = kc.ConvCapsule2D(routing, size, padding="same")(capsules)
        assert 0.2 < arrays(capsules[1])[0].mean() < 0.9


def test_a_built_in_routing_refuses_a_route_that_it_would_ignore():
    with pytest.raises(TypeError, match="Subclass `keras_caps.Routing`"):
        type("Mine", (kc.DynamicRouting,), {"route": cases.MeanRouting.route})
