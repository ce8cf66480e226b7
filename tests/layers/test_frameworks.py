"""What each framework can do with a model beyond `fit`, whatever path it takes."""

import subprocess
import sys

import keras
import numpy as np
import pytest

import keras_caps as kc
from keras_caps.backend.native import memory
from tests import backends, oracles
from tests import layer_oracles as np_layers
from tests.backends import BACKEND, arrays, assert_all_close
from tests.layers import cases, checks

POSES = np.float32(np.random.default_rng(0).normal(size=(3, 6, 4)))
DIRECTION = np.float32(np.random.default_rng(1).normal(size=POSES.shape))
ROUTINGS = ["spectral", "em", "dynamic", "agglomerative"]
every_routing = pytest.mark.parametrize("name", ROUTINGS)
twice_differentiable = pytest.mark.parametrize("name", ROUTINGS[2:])


def on(backend):
    return pytest.mark.skipif(backend != BACKEND, reason=f"tests {backend}")


def scorer(name, **options):
    """Poses to activations in training mode, and the same in float64 NumPy."""
    case = cases.Case(getattr(cases, name), [(6, 4)], None)
    _, layer = case.model(trainable=False, **options)

    def expected(poses):
        def one(pose):
            read = lambda weight: np.float64(weight.numpy())  # noqa: E731
            return np_layers.dense(layer, read, pose, np.ones(6))

        return oracles.per_example(one, poses)[1]

    return lambda poses: layer(poses, training=True)[1], expected


def slope(expected, step=1e-5):
    """The derivative along `DIRECTION`."""
    ahead, behind = (np.float64(POSES) + s * DIRECTION for s in (step, -step))
    return (expected(ahead) - expected(behind)) / (2 * step)


def curvature(expected, step=1e-4):
    """The second derivative of the sum along `DIRECTION`."""
    ahead, here, behind = (
        expected(np.float64(POSES) + s * np.float64(DIRECTION)).sum()
        for s in (step, 0, -step)
    )
    return (ahead - 2 * here + behind) / step**2


def assert_jacobian(jacobian, expected):
    along = np.tensordot(arrays(jacobian)[0], DIRECTION, 3)
    np.testing.assert_allclose(along, slope(expected), atol=1e-3, rtol=1e-3)


def assert_hessian(hessian, expected):
    along = np.sum(np.tensordot(arrays(hessian)[0], DIRECTION, 3) * DIRECTION)
    assert along == pytest.approx(curvature(expected), rel=1e-2)


def assert_penalty(gradient, expected):
    """`gradient` is that of the product of the first gradient with `DIRECTION`."""
    along = np.sum(arrays(gradient)[0] * DIRECTION)
    assert along == pytest.approx(curvature(expected), rel=1e-2)


@on("tensorflow")
@every_routing
@pytest.mark.sampled("dynamic")
@pytest.mark.integration
def test_functions_traced_before_a_save_run_without_the_library(name, tmp_path):
    import tensorflow as tf

    inputs = keras.Input((6, 4))
    model = keras.Model(inputs, getattr(cases, name)()(inputs)[1])
    model.compile("sgd", "mse")
    model.fit(POSES, np.zeros((3, 3)), verbose=0)
    model.trainable = False

    def saliency(poses):
        with tf.GradientTape() as tape:
            tape.watch(poses)
            scores = model(poses, training=True)
        return tape.gradient(scores, poses)

    module = tf.Module()
    module.weights = [weight.value for weight in model.weights]
    spec = [tf.TensorSpec((None, 6, 4))]
    module.serve = tf.function(lambda poses: model(poses), input_signature=spec)
    module.saliency = tf.function(saliency, input_signature=spec)
    module.compiled = tf.function(saliency, jit_compile=True).get_concrete_function(
        *spec
    )
    signature = module.serve.get_concrete_function()
    np.savez(
        tmp_path / "expected.npz",
        poses=POSES,
        serve=module.serve(POSES),
        saliency=module.saliency(POSES),
        compiled=module.compiled(tf.constant(POSES)),
    )
    tf.saved_model.save(module, str(tmp_path / "model"), signatures=signature)
    saved = (tmp_path / "model" / "saved_model.pb").read_bytes()
    assert b"KerasCaps" not in saved and b"XlaCallModule" not in saved
    script = """
import sys
sys.modules["keras_caps"] = None
import numpy as np, tensorflow as tf
saved, loaded = np.load("expected.npz"), tf.saved_model.load("model")
for name in ("serve", "saliency", "compiled"):
    result = getattr(loaded, name)(tf.constant(saved["poses"]))
    np.testing.assert_allclose(result, saved[name], atol=1e-4, rtol=1e-3)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@on("tensorflow")
@every_routing
@pytest.mark.parametrize("traced_before", [False, True])
@pytest.mark.sampled("False-em", "True-dynamic")
def test_xla_compiles_a_function_around_a_layer(name, traced_before):
    import tensorflow as tf

    score, expected = scorer(name)
    if traced_before:
        score = tf.function(score, input_signature=[tf.TensorSpec(POSES.shape)])
        score(POSES)

    @tf.function(jit_compile=True)
    def step(poses):
        with tf.GradientTape() as tape:
            tape.watch(poses)
            scores = score(poses)
        return scores, tape.gradient(scores, poses)

    scores, gradient = step(tf.constant(POSES))
    assert_all_close(scores, expected(POSES))
    assert np.sum(gradient * DIRECTION) == pytest.approx(
        slope(expected).sum(), abs=1e-3
    )


@on("tensorflow")
@pytest.mark.parametrize("cut", ["mask", "slice"])
def test_xla_compiles_a_layer_on_a_batch_whose_size_depends_on_values(cut):
    import tensorflow as tf

    layer = cases.dynamic(as_published=True)
    expected = layer(POSES[:2])[1]

    @tf.function(jit_compile=True)
    def score(poses, kept):
        count = tf.reduce_sum(tf.cast(kept, "int32"))
        return layer(poses[kept] if cut == "mask" else poses[:count])[1]

    assert_all_close(score(POSES, np.array([True, True, False])), expected)


in_both_modes = pytest.mark.parametrize("graph", [False, True], ids=["eager", "graph"])


def run_in(graph, function):
    import tensorflow as tf

    return (tf.function(function) if graph else function)(tf.constant(POSES))


@on("tensorflow")
@twice_differentiable
@in_both_modes
@pytest.mark.sampled("eager-dynamic", "graph-dynamic")
def test_tensorflow_gradient_penalties_and_hessians(name, graph):
    import tensorflow as tf

    score, expected = scorer(name)

    def second_order(poses):
        with tf.GradientTape(persistent=True) as outer:
            outer.watch(poses)
            with tf.GradientTape() as inner:
                inner.watch(poses)
                scores = score(poses)
            gradient = inner.gradient(scores, poses)
            penalty = tf.reduce_sum(gradient * DIRECTION)
        return outer.gradient(penalty, poses), outer.jacobian(gradient, poses)

    of_penalty, hessian = run_in(graph, second_order)
    assert_penalty(of_penalty, expected)
    assert_hessian(hessian, expected)


@on("tensorflow")
@every_routing
@in_both_modes
@pytest.mark.sampled("eager-agglomerative", "graph-dynamic", "eager-spectral")
def test_tensorflow_jacobians_vectorized_maps_and_forward_mode(name, graph):
    import tensorflow as tf

    score, expected = scorer(name)

    def transformed(poses):
        with tf.GradientTape() as tape:
            tape.watch(poses)
            scores = score(poses)
        jacobian = tape.jacobian(scores, poses)
        with tf.autodiff.ForwardAccumulator(poses, tf.constant(DIRECTION)) as forward:
            scores = score(poses)
        return jacobian, forward.jvp(scores), tf.vectorized_map(score, poses[:, None])

    jacobian, tangent, mapped = run_in(graph, transformed)
    assert_jacobian(jacobian, expected)
    assert_all_close(tangent, slope(expected), 1e-3)
    assert_all_close(mapped[:, 0], expected(POSES))


@on("tensorflow")
@twice_differentiable
@pytest.mark.parametrize("iterations", [1, 2])
@pytest.mark.sampled("1-dynamic")
def test_tensorflow_forward_mode_around_a_traced_function_and_its_gradient(
    name, iterations
):
    import tensorflow as tf

    score, expected = scorer(name, iterations=iterations)
    score, poses = tf.function(score), tf.constant(POSES)
    score(poses)
    with tf.autodiff.ForwardAccumulator(poses, tf.constant(DIRECTION)) as forward:
        with tf.GradientTape() as tape:
            tape.watch(poses)
            scores = score(poses)
        gradient = tape.gradient(scores, poses)
    assert_all_close(forward.jvp(scores), slope(expected), 1e-3)
    assert_penalty(forward.jvp(gradient), expected)


@on("tensorflow")
@twice_differentiable
def test_tensorflow_differentiates_a_vectorized_map(name):
    import tensorflow as tf

    score, expected = scorer(name)
    poses = tf.constant(POSES)
    with tf.GradientTape() as tape:
        tape.watch(poses)
        scores = tf.vectorized_map(score, poses[:, None])
    along = np.sum(tape.gradient(scores, poses) * DIRECTION)
    assert along == pytest.approx(slope(expected).sum(), abs=1e-3)


@on("tensorflow")
def test_tensorflows_check_for_nan_raises_no_false_alarm():
    import tensorflow as tf

    # The kernel's memory is reused, so an array of NaN lies where it saves its state.
    memory.empty((2**16,)).fill(np.nan)
    layers = [keras.Input((100, 4)), kc.EMRouting(3, 5), kc.CapsuleActivation()]
    model = keras.Sequential(layers)
    model.compile("sgd", "mse")
    poses = np.float32(np.random.default_rng(0).normal(size=(32, 100, 4)))
    tf.debugging.enable_check_numerics()
    try:
        history = model.fit(poses, np.zeros((32, 3)), verbose=0).history
    finally:
        tf.debugging.disable_check_numerics()
    assert np.isfinite(history["loss"]) and model.layers[0].path_taken == "kernel"


@on("jax")
@pytest.mark.parametrize("transform", ["shard_map", "pmap", "vmap"])
@pytest.mark.parametrize("name", ROUTINGS[:2])
def test_jax_differentiates_a_mapped_layer_and_names_its_path(name, transform):
    import jax

    layer, axis = cases.ROUTINGS[name](), jax.sharding.PartitionSpec("batch")

    def score(poses):
        return layer(poses)[1]

    score(POSES)
    expected = jax.grad(lambda x: score(x).sum())(POSES)
    if transform == "shard_map":
        mesh = jax.sharding.Mesh(jax.devices()[:1], ["batch"])
        mapped = jax.shard_map(score, mesh=mesh, in_specs=axis, out_specs=axis)
        found = jax.jit(jax.grad(lambda x: mapped(x).sum()))(POSES)
    else:
        found = getattr(jax, transform)(jax.grad(lambda x: score(x).sum()))(
            POSES[None]
        )[0]
    assert_all_close(found, expected, 1e-3)
    assert layer.path_taken == "portable"


@on("jax")
def test_jax_stores_and_loads_a_compiled_kernel_call(tmp_path):
    import jax
    from jax.experimental import serialize_executable
    from jax.experimental.compilation_cache import compilation_cache

    score, expected = scorer("dynamic", compute_path="kernel")
    options = {
        "jax_compilation_cache_dir": str(tmp_path),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    lowered = jax.jit(score).lower(POSES)
    before = {name: getattr(jax.config, name) for name in options}
    try:
        for pair in options.items():
            jax.config.update(*pair)
        compilation_cache.reset_cache()
        stored = serialize_executable.serialize(lowered.compile())
    finally:
        for pair in before.items():
            jax.config.update(*pair)
        compilation_cache.reset_cache()
    assert "keras_caps" in lowered.as_text() and list(tmp_path.iterdir())
    loaded = serialize_executable.deserialize_and_load(*stored)
    assert_all_close(loaded(POSES), expected(POSES))


@on("jax")
@every_routing
def test_jax_jacobians_vmap_and_export(name):
    import jax

    score, expected = scorer(name)
    assert_jacobian(jax.jit(jax.jacrev(score))(POSES), expected)
    assert_all_close(jax.jit(jax.vmap(score))(POSES[:, None])[:, 0], expected(POSES))
    exported = jax.export.export(jax.jit(score))(POSES)
    assert_all_close(exported.call(POSES), expected(POSES))


@on("jax")
@twice_differentiable
def test_jax_forward_mode_gradient_penalties_and_hessians(name):
    import jax

    score, expected = scorer(name)
    tangent = jax.jvp(jax.jit(score), (POSES,), (DIRECTION,))[1]
    assert_all_close(tangent, slope(expected), 1e-3)
    gradient = jax.grad(lambda poses: score(poses).sum())
    penalty = jax.grad(lambda poses: (gradient(poses) * DIRECTION).sum())
    assert_penalty(jax.jit(penalty)(POSES), expected)
    assert_hessian(jax.jit(jax.jacfwd(gradient))(POSES), expected)


@on("torch")
@pytest.mark.parametrize(
    "name, vectorize",
    # `vectorize` uses PyTorch's older vmap, which lacks ops of the spectral gradient.
    [(name, False) for name in ROUTINGS] + [(name, True) for name in ROUTINGS[1:]],
)
def test_torch_jacobians(name, vectorize):
    import torch

    score, expected = scorer(name)
    jacobian = torch.autograd.functional.jacobian
    assert_jacobian(jacobian(score, torch.tensor(POSES), vectorize=vectorize), expected)


@on("torch")
@every_routing
@pytest.mark.parametrize("path", ["auto", "portable"])
def test_torch_forward_mode_vmap_and_hessians(name, path):
    import torch
    from torch.autograd import forward_ad

    score, expected = scorer(name, compute_path=path)
    poses, direction = torch.tensor(POSES), torch.tensor(DIRECTION)
    hessian = torch.autograd.functional.hessian(lambda x: score(x).sum(), poses)
    assert_hessian(hessian, expected)
    assert_all_close(torch.vmap(score)(poses[:, None])[:, 0], expected(POSES))
    assert_jacobian(torch.func.jacfwd(score)(poses), expected)
    with forward_ad.dual_level():
        dual = forward_ad.unpack_dual(score(forward_ad.make_dual(poses, direction)))
    assert_all_close(dual.tangent, slope(expected), 1e-3)


@on("torch")
@pytest.mark.parametrize("name", kc.layers.ROUTINGS)
def test_torch_gives_a_gradient_for_each_example(name):
    import torch

    layer, poses = cases.ROUTINGS[name](), torch.tensor(POSES, requires_grad=True)
    (expected,) = torch.autograd.grad(layer(poses)[0].sin().sum(), poses)
    gradient = torch.func.grad(lambda pose: layer(pose[None])[0].sin().sum())
    assert_all_close(torch.vmap(gradient)(poses), expected, 1e-3)


@pytest.mark.parametrize("path", ["kernel", "portable"])
@pytest.mark.parametrize("children", [3, 16])
@pytest.mark.parametrize("name", kc.layers.ROUTINGS)
@pytest.mark.sampled("spectral-3-portable", "em-16-portable")
def test_second_derivatives_match_differences_of_the_gradient(name, children, path):
    if name == "interest":
        pytest.skip("its gradient leaves the couplings out, so it is no derivative")
    case = cases.Case(cases.ROUTINGS[name], [(children, 4)], None)
    _, layer = case.model(trainable=False, compute_path=path)
    (poses,), (direction,) = case.inputs(8), case.inputs(8, seed=1)

    def slope_along(poses):
        gradient = backends.gradient(lambda x: keras.ops.sin(layer(x)[0]), poses)
        return keras.ops.sum(gradient * keras.ops.array(direction), axis=(1, 2))

    ahead, behind = (
        arrays(slope_along(keras.ops.array(poses + step * direction)))[0]
        for step in (3e-4, -3e-4)
    )
    (second,) = arrays(backends.gradient(slope_along, keras.ops.array(poses)))
    actual, expected = np.sum(second * direction, axis=(1, 2)), (ahead - behind) / 6e-4
    # The median leaves out an example in which the step crosses a ReLU's kink.
    assert np.median(np.abs(actual - expected)) < 0.01 * np.median(np.abs(expected))


class Doubled(kc.LinearTransform):
    def call(self, inputs, mask=None):
        votes, activation = super().call(inputs, mask)
        return 2 * votes, activation


@pytest.mark.parametrize("name", ROUTINGS[:3])
def test_a_subclass_of_a_transform_is_called(name):
    make, inputs = getattr(cases, name), cases.CASES["em"].inputs()
    own, stock = make(transform=Doubled(3, 4)), make(transform="linear")
    own(inputs), stock(inputs)
    stock.set_weights(own.get_weights())
    stock.transform_layer.kernel.assign(2 * own.transform_layer.kernel.numpy())
    results = [checks.differentiate(layer, inputs) for layer in (own, stock)]
    assert_all_close(*([*outputs, *gradients[:2]] for outputs, _, gradients in results))
