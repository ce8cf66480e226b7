"""Empty, huge, non-finite and masked input, in the layers that make no votes."""

import keras
import numpy as np
import pytest

import keras_caps as kc
from tests.backends import BACKEND, arrays, assert_all_close, assert_finite
from tests.layers import checks
from tests.layers.cases import CASES, of, packed, small

# JAX compiles each eager op for each shape.
pytestmark = [pytest.mark.slow] * (BACKEND == "jax")

MAKERS = ["primary", "primary1d", "primary2d", "from-vectors", "from-long-vectors"]
HEADS = ["activation", "pose", "dropout", "flatten", "select", "upsample"]
OTHERS = ["spread-margin", "primary3d", "add", "concatenate", "label-aware"]


@pytest.mark.parametrize("name", [*MAKERS, *HEADS, *OTHERS])
@pytest.mark.parametrize("training", [False, True])
def test_an_empty_batch_gives_an_empty_result(name, training):
    model, layer = CASES[name].model()
    inputs = CASES[name].inputs(0)
    options = [{}]
    if name in [*MAKERS[1:], *HEADS]:
        options.append({"mask": np.ones(inputs[0].shape[:-1], bool)})
    for option in options:
        outputs = arrays(layer(packed(inputs), training=training, **option))
        assert [y.shape for y in outputs] == [(0, *y.shape[1:]) for y in model.outputs]


@pytest.mark.parametrize("name", [*MAKERS, *HEADS])
def test_the_range_of_float32_gives_finite_outputs_and_gradients(name):
    scales = [1e-38, 1e-20, 1e-11, 1e10, 1e20, 1e35]
    pose, *rest = CASES[name].inputs(len(scales))
    pose = np.float32([x * scale for x, scale in zip(pose, scales, strict=True)])
    _, layer = CASES[name].model()
    assert_finite(checks.differentiate(layer, [pose, *rest]))
    huge = [x[3:] for x in (pose, *rest)]
    assert_all_close(layer(packed(huge)), CASES[name].expected(layer, huge), 1e-3)


def test_logits_are_finite_beyond_0_and_1():
    inputs = [np.ones((1, 4, 2), "float32"), np.float32([[-0.5, 0, 1, 1.5]])]
    results = checks.differentiate(kc.CapsuleActivation(logits=True), inputs)
    assert_finite(results)
    assert list(np.sign(results[0][0][0])) == [-1, -1, 1, 1]


@pytest.mark.parametrize("name", MAKERS)
def test_what_a_non_finite_feature_reaches_is_not_finite(name):
    model, _ = CASES[name].model()
    x = np.repeat(CASES[name].inputs(1)[0], 5, axis=0)
    x.reshape(5, -1)[1:, 0] = 9, np.nan, np.inf, -np.inf
    for outputs in model(x), model.predict(x, verbose=0):
        activation = arrays(outputs)[1]
        reached = ~np.isclose(activation[1], activation[0])
        assert reached.any()
        assert not np.isfinite(activation[2:, reached]).any()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_heads_do_not_hide_what_is_not_finite(value):
    pose, activation = np.ones((1, 3, 2), "float32"), np.float32([[0.5, value, 0.2]])
    assert np.isnan(arrays(kc.SelectCapsule()((pose, activation)))[0]).all()
    logits = arrays(kc.CapsuleActivation(logits=True)((pose, activation)))[0]
    assert not np.isfinite(logits[0, 1])


def split_then(head):
    return lambda: lambda x: head()(kc.CapsulesFromVectors()(x))


MASKED = {
    "pose": (of(kc.CapsulePose, weighted=True), (None, 4)),
    "upsample": (kc.UpsampleCapsules, (None, 2, 4)),
    "normalization": (kc.CapsuleNormalization, (None, 2, 4)),
    "mind": (
        of(small("interest"), share_transform=True, tie_parents=True, adaptive=True),
        (None, 4),
    ),
    "flatten": (kc.FlattenCapsules, (None, None, 2, 4)),
    "activation": (split_then(of(kc.CapsuleActivation, logits=True)), (None, 4)),
    "select": (split_then(kc.SelectCapsule), (7, 4)),
    "primary1d": (of(kc.PrimaryConvCapsule1D, 2, 4, 3, strides=2), (None, 4)),
    "primary2d": (
        of(kc.PrimaryConvCapsule2D, 2, 4, 3, padding="same", activation="squash"),
        (None, None, 4),
    ),
}


@pytest.mark.skipif(BACKEND != "tensorflow", reason="models export from TensorFlow")
@pytest.mark.parametrize("name", MASKED)
def test_masks_of_any_length_run_on_the_built_in_ops_of_litert(name, tmp_path):
    runtime = pytest.importorskip("ai_edge_litert.interpreter")
    (make, shape), path = MASKED[name], tmp_path / "model.tflite"
    inputs = keras.Input(shape)
    model = keras.Model(inputs, make()(keras.layers.Masking(9.0)(inputs)))
    signature = [keras.InputSpec(shape=(None, *shape), dtype="float32")]
    model.export(str(path), format="litert", input_signature=signature, verbose=False)
    assert b"Flex" not in path.read_bytes()
    run = runtime.Interpreter(str(path)).get_signature_runner()
    for length in 5, 8:
        sizes = [size or length for size in shape]
        x = np.float32(np.random.default_rng(0).uniform(-0.4, 0.4, (2, *sizes)))
        x[0, -2:] = 9
        results = run(**dict.fromkeys(run.get_input_details(), x))
        assert_all_close([results[key] for key in sorted(results)], model(x), 1e-3)
