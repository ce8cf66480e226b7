"""What every layer promises, on every backend."""

import contextlib
import functools
import inspect
import json

import keras
import numpy as np
import pytest

import keras_caps
from tests import backends
from tests.backends import BACKEND, arrays, assert_all_close, assert_finite
from tests.layers import checks
from tests.layers.cases import CASES, packed


def over(compiles=False, quick=CASES, **wanted):
    """The cases that are not `quick` repeat a path of those that are."""
    names = [
        name
        for name, case in CASES.items()
        if all(getattr(case, key) == value for key, value in wanted.items())
    ]
    # torch.compile takes up to a minute to trace a routing through Keras's ops.
    if compiles and BACKEND == "torch":
        quick = {"em-given-votes"}
    cases = [
        pytest.param(
            CASES[name], id=name, marks=[pytest.mark.slow] * (name not in quick)
        )
        for name in names
    ]
    return pytest.mark.parametrize("case", cases)


# Tracing dominates these tests' time, so only those that are about it pay for it.
UNTRACED = {"run_eagerly": BACKEND != "jax"}


def test_every_public_layer_is_covered():
    layers = [x for case in CASES.values() for x in case.make()._flatten_layers()]
    covered = {cls for layer in layers for cls in type(layer).__mro__}
    public = {cls for _, cls in inspect.getmembers(keras_caps, inspect.isclass)}
    assert public <= covered


@over()
def test_outputs_and_gradients_match_numpy(case):
    checks.assert_matches_oracle(case)


@over()
def test_extreme_inputs_give_finite_outputs_and_gradients(case):
    pose, *rest = (x[0] for x in case.inputs())
    pixels = np.random.default_rng(0).integers(0, 256, pose.shape)
    examples = [
        (0 * pose, *(0 * a for a in rest)),
        (0 * pose, *rest),
        (0 * pose + 1, *(0 * a + 1 for a in rest)),
        (pose, *(0 * a for a in rest)),
        (pixels, *rest),
        (1e-6 * pose, *rest),
        (1e4 * pose, *rest),
        (1e4 * pose, *(0 * a for a in rest)),
    ]
    inputs = [np.float32(part) for part in zip(*examples, strict=True)]
    _, layer = case.model()
    assert_finite(checks.differentiate(layer, inputs))
    # Equal weights make every vote of equal poses identical.
    equal = [np.full(w.shape, 0.5) for w in layer.trainable_weights]
    assert_finite(checks.differentiate(layer, inputs, equal))


@over()
@pytest.mark.sampled(
    "spectral",
    "em",
    "agglomerative",
    "self",
    "variational",
    "interest",
    "conv1d-dynamic",
    "class-em",
    "normalization",
    "kaggle",
    "select",
)
def test_an_example_depends_on_nothing_else(case):
    model, layer = case.model()
    inputs = case.inputs(5)
    expected = case.expected(layer, inputs)
    # Batches of 2, 2 and 1.
    assert_all_close(model.predict(packed(inputs), 2, verbose=0), expected, 3e-4)
    inputs[0][1].flat[0] = np.nan
    spoiled = arrays(model.predict(packed(inputs), 2, verbose=0))
    others = [0, 2, 3, 4]
    assert_all_close([y[others] for y in spoiled], [y[others] for y in expected], 3e-4)
    for spec, y in zip(model.outputs, expected, strict=True):
        assert spec.shape == (None, *y.shape[1:])


@over(routes=True)
def test_a_nan_is_not_hidden(case):
    _, layer = case.model()
    inputs = case.inputs()
    inputs[0][1] = np.nan
    assert all(np.isnan(y[1]).all() for y in arrays(layer(packed(inputs)))[:2])


@over()
def test_saving_cloning_and_config_round_trip(case, tmp_path):
    model, layer = case.model()
    inputs = packed(case.inputs())
    expected = model(inputs)
    model.save(tmp_path / "model.keras")
    assert_all_close(
        keras.saving.load_model(tmp_path / "model.keras")(inputs), expected
    )

    clone = keras.models.clone_model(model)
    assert not {*map(id, clone.weights)} & {*map(id, model.weights)}
    clone.set_weights(model.get_weights())
    assert_all_close(clone(inputs), expected)

    def stored(layer):
        config = json.loads(json.dumps(layer.get_config()))
        return json.dumps(config, sort_keys=True)

    unbuilt = case.make()
    assert stored(type(layer).from_config(unbuilt.get_config())) == stored(unbuilt)


@pytest.fixture
def quick_torch_compile():
    """Captures the forward and backward graphs, but skips building them in C++."""
    if BACKEND != "torch":
        yield
        return
    import torch

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="aot_eager"):
        yield


# On JAX every other test that trains is compiled too, and so is every layer.
COMPILED = {"spectral", "agglomerative", "conv2d-em", "normalization", "spread-margin"}


@over(compiles=True, quick=() if BACKEND == "jax" else COMPILED)
def test_trains_in_a_compiled_model(case, quick_torch_compile):
    checks.assert_trains(case, compile_options={"jit_compile": True})


@over(compiles=True, quick={"em-given-votes", "self-attention"}, routes=True)
def test_trains_when_compiled_by_itself(case, quick_torch_compile):
    checks.assert_trains(case, jit_compile=True)


POLICIES = ["mixed_float16", "mixed_bfloat16", "float64"]


def allowing(policy):
    if BACKEND == "jax" and policy == "float64":
        import jax

        return jax.enable_x64()
    return contextlib.nullcontext()


@over()
@pytest.mark.parametrize("policy", POLICIES)
def test_outputs_and_weights_have_the_policys_dtypes(case, policy):
    with allowing(policy):
        layer = case.make(dtype=policy)
        specs = layer(packed([keras.Input(shape) for shape in case.shapes]))
        call = functools.partial(layer, training=True)
        inputs = packed(case.inputs())
        if BACKEND == "jax":  # which would compile each op
            import jax

            with keras.StatelessScope():
                outputs = jax.eval_shape(call, inputs)
        else:
            assert_finite(outputs := call(inputs))
    # Activations stay in float32 or wider, where a confident one is not rounded to 1.
    expected = [layer.compute_dtype] * len(keras.tree.flatten(outputs))
    expected[1:2] = ["float64" if policy == "float64" else "float32"][
        : len(expected) - 1
    ]
    for found in outputs, specs:
        dtypes = [y.dtype for y in keras.tree.flatten(found)]
        assert list(map(keras.backend.standardize_dtype, dtypes)) == expected
    assert {w.dtype for w in layer.trainable_weights} <= {layer.variable_dtype}


def cases_and_policies():
    """Each case trains in one of the policies, and on each backend in another."""
    turn = ["tensorflow", "jax", "torch"].index(BACKEND)
    for row, name in enumerate(CASES):
        for column, policy in enumerate(POLICIES):
            marks = [pytest.mark.slow] * ((row + turn) % 3 != column)
            yield pytest.param(name, policy, marks=marks)


@pytest.mark.parametrize("name, policy", list(cases_and_policies()))
def test_trains_in_other_precisions(name, policy):
    with allowing(policy):
        checks.assert_trains(CASES[name], dtype=policy, compile_options=UNTRACED)


@over(has_kernel=True)
def test_weight_options_apply_and_are_saved(case):
    layer = case.make(
        kernel_initializer=keras.initializers.Constant(-0.5),
        kernel_regularizer=keras.regularizers.L1(2.0),
        kernel_constraint="non_neg",
    )
    layer = type(layer).from_config(layer.get_config())
    layer(packed([keras.Input(shape) for shape in case.shapes]))
    kernels = [w for w in layer.trainable_weights if "kernel" in w.name]
    assert kernels
    assert all(np.all(w == -0.5) for w in arrays([k.value for k in kernels]))
    size = sum(np.prod(k.shape) for k in kernels)
    assert sum(arrays(layer.losses)) == pytest.approx(size)
    zeros = [keras.ops.zeros(k.shape) for k in kernels]
    keras.optimizers.SGD().apply(zeros, kernels)
    assert all(np.all(w == 0) for w in arrays([k.value for k in kernels]))


@over()
@pytest.mark.parametrize("when", ["made", "built"])
def test_a_frozen_layer_does_not_change(case, when):
    model, layer = case.model(trainable=when == "built")
    if when == "built":
        layer.trainable = False
    before = layer.get_weights()
    model(packed(case.inputs()), training=True)
    assert not model.trainable_weights
    backends.assert_all_close(layer.get_weights(), before, 0)


@over()
def test_wrong_shapes_are_explained(case):
    if isinstance(case.make(), keras_caps.SpreadMargin):
        pytest.skip("passes on a tensor of any shape")
    good = case.inputs()
    if isinstance(case.make(), keras_caps.CapsulesFromVectors):
        bad = [[np.ones((3, 4), "float32")], [good[0], good[0][..., 0]]]
    elif isinstance(case.make(), keras_caps.CapsuleHead):
        bad = [[np.ones(3, "float32")], [good[0], good[0]]]
    elif len(good) == 1:
        bad = [[good[0][..., None]], [good[0], good[0]]]
    else:
        bad = [
            [good[0], good[1][..., 1:]],
            [np.ones((3, 4), "float32")],
            [*good, good[1]],
        ]
    for inputs in bad:
        for layer in (case.make(), case.model()[1]):
            with pytest.raises(ValueError, match=r"(?s)expects.*Received"):
                layer(packed(inputs))
