"""Which path a layer takes, and the one way to extend `Routing`."""

import dataclasses
import subprocess
import sys
from unittest import mock

import keras
import numpy as np
import pytest
from keras import ops

import keras_caps as kc
from keras_caps.backend.native import program
from tests import backends
from tests.backends import BACKEND, arrays, assert_all_close, assert_finite
from tests.layers import cases, checks
from tests.layers.cases import CASES, packed

INPUTS = CASES["em"].inputs(8)
KERNELS_IN_A_PASS = 3  # They scale the children, route, and make the activations.


@pytest.fixture
def kernel_calls():
    """Gives the number of passes that kernels have run since it was last asked."""
    last = [program.calls()]

    def since():
        last.append(program.calls())
        return last[-1] - last[-2]

    return since


def skip_where_xla_calls_no_kernel(jit_compile):
    if jit_compile and BACKEND == "tensorflow":
        reason = "before TensorFlow 2.22, XLA takes the portable path"
        pytest.importorskip("tensorflow", minversion="2.22", reason=reason)


@pytest.mark.parametrize("jit_compile", ["auto", True][: 1 + (BACKEND == "tensorflow")])
@pytest.mark.parametrize("name", ["spectral", "class-em", "conv1d-dynamic"])
@pytest.mark.sampled(
    "spectral-auto", *["conv1d-dynamic-True"] * (BACKEND == "tensorflow")
)
def test_fit_and_predict_run_the_kernels(name, jit_compile, kernel_calls):
    skip_where_xla_calls_no_kernel(jit_compile)
    model, layer = CASES[name].model()
    inputs = CASES[name].inputs(8)
    options = {
        "jit_compile": jit_compile,
        "steps_per_execution": 1 + (BACKEND != "torch"),
    }
    model.compile("sgd", ["mse", "mse"], **options)
    targets = model.predict(inputs, verbose=0)
    assert_all_close(targets, model(inputs))
    model.fit(inputs, list(targets), batch_size=4, verbose=0)
    kernel_calls()  # The first calls include the library's own trial of a kernel.
    model.predict(inputs, verbose=0)
    assert kernel_calls() == KERNELS_IN_A_PASS
    model.fit(inputs, list(targets), batch_size=4, verbose=0)
    # There are two steps, in which the data need no gradient from the scaling.
    assert kernel_calls() == 2 * (2 * KERNELS_IN_A_PASS - 1)
    assert getattr(layer, "routing", layer).path_taken == "kernel"


@pytest.mark.skipif(BACKEND == "torch", reason="PyTorch runs op by op from Python")
@pytest.mark.parametrize("jit_compile", [True, False][: 1 + (BACKEND == "tensorflow")])
def test_a_traced_step_runs_its_kernels_with_no_python(jit_compile, kernel_calls):
    skip_where_xla_calls_no_kernel(jit_compile)
    layer, poses = cases.em(), ops.array(INPUTS[0])
    layer.build(poses.shape)

    def step(poses):
        return backends.gradient(lambda x: layer(x, training=True)[1], poses)

    if BACKEND == "jax":
        import jax

        traced = jax.jit(step)
        assert "callback" not in traced.lower(poses).as_text()
    else:
        import tensorflow as tf

        traced = tf.function(step, jit_compile=jit_compile)
    expected = arrays(step(poses))
    arrays(traced(poses)), kernel_calls()
    entered = []
    # A callback would start a frame of ours, on this thread or on one of the framework.
    with mock.patch.object(program.Program, "__call__", entered.append):
        assert_all_close(traced(poses), expected)
    assert [kernel_calls(), entered] == [2 * KERNELS_IN_A_PASS, []]


@pytest.mark.parametrize("path", ["portable", "reference"])
def test_a_path_can_be_forced_by_argument_or_variable(path, kernel_calls, monkeypatch):
    layer = cases.dynamic(compute_path=path)
    assert layer.path_taken is None
    layer = type(layer).from_config(layer.get_config())
    layer(INPUTS)
    monkeypatch.setenv("KERAS_CAPS_PATH", path)
    other = cases.dynamic()
    other(INPUTS)
    assert [layer.path_taken, other.path_taken, kernel_calls()] == [path, path, 0]


@pytest.mark.parametrize(
    "make, reason",
    [
        (cases.of(kc.SpectralCapsule, 2, 65), "up to 64"),
        (cases.of(cases.spectral, solver="svd"), "has no kernel"),
        (cases.of(cases.MeanRouting, 3, 4), "has no kernel"),
        *[(cases.of(cases.em, dtype="float64"), "float32")] * (BACKEND != "jax"),
    ],
)
def test_where_no_kernel_fits_another_path_runs_or_forcing_says_why(make, reason):
    layer = make()
    assert_finite(layer(INPUTS))
    assert layer.path_taken != "kernel"
    with pytest.raises(ValueError, match=reason):
        make(compute_path="kernel")(INPUTS)


def test_a_few_children_of_large_capsules_take_the_faster_portable_path():
    layer = kc.SpectralCapsule(2, 48)
    layer(INPUTS)
    assert layer.path_taken == "portable"


def test_the_largest_capsules_run_on_the_kernel():
    votes = np.float32(np.random.default_rng(0).normal(size=(3, 2, 70, 64)) + 0.3)
    results = [
        kc.ops.spectral_routing(votes, compute_path=p) for p in ("kernel", "reference")
    ]
    assert_all_close(*results)


def test_a_wrong_path_is_named(monkeypatch):
    with pytest.raises(ValueError, match="compute_path='fast'"):
        cases.em(compute_path="fast")
    monkeypatch.setenv("KERAS_CAPS_PATH", "fast")
    with pytest.raises(ValueError, match="KERAS_CAPS_PATH='fast'"):
        cases.em()(INPUTS)


@pytest.mark.skipif(BACKEND != "tensorflow", reason="tests TensorFlow's graphs")
@pytest.mark.parametrize("path", ["kernel", "portable"])
def test_a_graph_holds_no_kernel_xla_call_or_loop(path):
    import tensorflow as tf

    layer = kc.DynamicRouting(10, 16, compute_path=path)
    layer.build((None, 600, 8))
    traced = tf.function(layer).get_concrete_function(tf.TensorSpec((None, 600, 8)))
    text = str(traced.graph.as_graph_def())
    assert "Softmax" in text
    assert not any(word in text for word in ("KerasCaps", "Xla", "While"))


@pytest.mark.skipif(BACKEND != "tensorflow", reason="tests TensorFlow's graphs")
def test_sizes_that_a_graph_learns_only_when_it_runs():
    import tensorflow as tf

    def traced(layer):
        layer.build((None, 12, 4))

        def step(pose, activation):
            outputs = layer((pose, activation))
            return outputs[1], tf.gradients(outputs, [pose, layer.weights[0].value])

        specs = tf.TensorSpec((None, None, 4)), tf.TensorSpec((None, None))
        return tf.function(step, input_signature=specs)

    own, shared = traced(cases.dynamic()), traced(cases.dynamic(share_transform=True))
    pose, activation = INPUTS
    published = traced(cases.dynamic(as_published=True))
    for step, children, activations in (own, 5, 5), (published, 12, 5), (own, 12, 1):
        with pytest.raises(tf.errors.InvalidArgumentError, match="Expected as many"):
            step(pose[:, :children], activation[:, :activations])
    for step, part in (own, np.s_[:0]), (shared, np.s_[:, :0]):
        scores, gradients = step(pose[part], activation[part])
        assert scores.shape == (len(pose[part]), 3)
        assert not any(np.any(x) for x in (scores, *gradients))


@pytest.mark.skipif(BACKEND != "tensorflow", reason="tests TensorFlow's graphs")
@pytest.mark.parametrize("length", [4, 2, 1])
def test_a_series_shorter_than_the_window_gives_what_the_portable_path_does(length):
    import tensorflow as tf

    layer, found = kc.ConvCapsule1D(cases.dynamic(), 3), []
    layer.build((None, None, 2, 4))
    for layer.routing.compute_path in "kernel", "portable":
        spec = [tf.TensorSpec((None, None, 2, 4))]
        try:
            traced = tf.function(lambda x: layer(x)[0], input_signature=spec)
            found.append(traced(np.ones((2, length, 2, 4), "float32")).shape)
        except tf.errors.InvalidArgumentError:
            found.append("refused")
    assert found[0] == found[1]


@pytest.mark.skipif(BACKEND != "tensorflow", reason="tests TensorFlow's graphs")
def test_in_an_input_pipeline_the_path_taken_is_the_one_that_runs(kernel_calls):
    import tensorflow as tf

    layer = cases.dynamic()
    expected = layer(INPUTS[0])
    kernel_calls()
    (mapped,) = tf.data.Dataset.from_tensors(INPUTS[0]).map(lambda x: layer(x))
    assert_all_close(mapped, expected)
    assert [layer.path_taken, kernel_calls()] == ["portable", 0]


@pytest.mark.parametrize("path", ["kernel", "portable"])
@pytest.mark.parametrize("name", cases.ROUTINGS)
def test_an_empty_batch_gives_an_empty_result(name, path):
    routing = cases.ROUTINGS[name](compute_path=path)
    shapes = [y.shape for y in arrays(routing(np.ones((0, 6, 4), "float32")))]
    assert shapes == [(0, 3, 4), (0, 3)]


def test_an_empty_batch_passes_the_wrappers_and_the_ops():
    for name in ("conv2d-em", "class-em"):
        model, layer = CASES[name].model()
        shapes = [y.shape for y in arrays(layer(CASES[name].inputs(0)))]
        assert shapes == [(0, *y.shape[1:]) for y in model.outputs]
    assert arrays(kc.ops.dynamic_routing(np.ones((0, 3, 5, 4))))[0].shape == (0, 3, 4)


def spoiled_cases():
    for name in [*cases.ROUTINGS, "spectral-svd"]:
        has_kernel = name in cases.ROUTINGS
        is_first = name in cases.FIRST_FOUR
        for path in ["auto", "portable"][: 1 + has_kernel]:
            for bad in np.inf, np.nan:
                # JAX compiles each twice, and the contract has a NaN for every routing.
                is_dear = BACKEND == "jax" and not (is_first and bad == np.inf)
                yield pytest.param(name, path, bad, marks=[pytest.mark.slow] * is_dear)


@pytest.mark.parametrize("name, path, bad", list(spoiled_cases()))
def test_a_non_finite_vote_gives_nan_in_its_own_example_alone(name, path, bad):
    _, layer = CASES[name].model(compute_path=path)
    pose, activation = CASES[name].inputs(19)
    outputs, _, gradients = checks.differentiate(layer, [pose, activation])
    pose[17, 0, 0] = bad
    spoiled, _, of_spoiled = checks.differentiate(layer, [pose, activation])
    assert all(np.isnan(y[17]).all() for y in spoiled[:2])
    others = np.arange(19) != 17
    for a, b in zip(spoiled + of_spoiled[:2], outputs + gradients[:2], strict=True):
        np.testing.assert_array_equal(a[others], b[others])


@pytest.mark.parametrize("name", cases.ROUTINGS)
@pytest.mark.parametrize("batch", [2, 8])
def test_the_portable_path_is_finite_at_extremes(name, batch):
    _, layer = CASES[name].model(compute_path="portable")
    pose, activation = CASES[name].inputs(batch)
    activation[0] = 0
    for scale in (0, 1e-6, 1e4):
        assert_finite(checks.differentiate(layer, [pose * scale, activation]))


@pytest.mark.parametrize("transform", [kc.LinearTransform, kc.MatrixTransform])
def test_an_activity_regularizer_adds_its_loss_and_changes_no_output(transform):
    plain, regularized = (
        cases.agglomerative(transform=transform(3, 4, **options))
        for options in ({}, {"activity_regularizer": keras.regularizers.L2(0.1)})
    )
    plain(INPUTS), regularized(INPUTS)
    regularized.set_weights(plain.get_weights())
    assert_all_close(regularized(INPUTS), plain(INPUTS))
    assert sum(arrays(regularized.losses)) > 0


@dataclasses.dataclass(frozen=True)
class Nearest(kc.ops.Algorithm):
    """Only a reference, which reads the children's poses."""

    def reference(self, children, sharpness):
        logits = ops.einsum("bpnd,bnd->bpn", children.votes, children.pose)
        couplings = children.softmax(sharpness * logits)
        pose = ops.einsum("bpn,bpnd->bpd", couplings, children.weighted_votes)
        return pose, ops.sigmoid(ops.sum(pose, axis=-1)), couplings


class NearestRouting(kc.Routing):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.return_couplings, self.flags = True, []

    def make_parents(self, children, training):
        self.flags.append(training)
        return self.run(Nearest(), children, 0.5, training=training)


@pytest.mark.parametrize("own_transform", [False, True])
def test_a_new_algorithm_needs_only_its_reference(own_transform):
    transform = cases.ScaledCopies(3) if own_transform else "linear"
    routing = NearestRouting(3, 4, transform=transform, recompute=True)
    layer, inputs = kc.ConvCapsule1D(routing, 2), CASES["conv1d-dynamic"].inputs()
    couplings = arrays(layer(packed(inputs), training=True))[2]
    assert [routing.flags, routing.path_taken] == [[True], "reference"]
    # A position is the second of one window and the first of the next.
    shared = couplings[:, :-1, :, 3:].sum(axis=2) + couplings[:, 1:, :, :3].sum(axis=2)
    np.testing.assert_allclose(shared, 1, atol=1e-5)
    assert all(np.any(g != 0) for g in checks.differentiate(layer, inputs)[2])


@pytest.mark.skipif(BACKEND != "tensorflow", reason="once is enough")
@pytest.mark.integration
def test_another_backend_is_told_which_there_are():
    script = (
        "import os; os.environ['KERAS_BACKEND'] = 'numpy'\n"
        "import numpy, keras_caps as kc; kc.DynamicRouting(3, 4)(numpy.ones((2, 6, 4)))"
    )
    pytest.importorskip("jax")  # which Keras's NumPy backend imports
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert b"('tensorflow', 'jax', 'torch')" in finished.stderr
