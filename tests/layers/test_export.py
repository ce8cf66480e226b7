"""Exported files run in their own runtimes, with the outputs of the model."""

import itertools
from contextlib import nullcontext
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_caps as kc
from tests.backends import BACKEND, arrays, assert_all_close
from tests.layers.cases import CASES, REPEATS, Case, capsules, of, packed


def run_saved_model(path, inputs):
    import tensorflow as tf

    loaded = tf.saved_model.load(path)
    return [y.numpy() for y in tf.nest.flatten(loaded.serve(packed(inputs)))]


def run_litert(path, inputs):
    from ai_edge_litert.interpreter import Interpreter

    runner = Interpreter(path).get_signature_runner()
    names = sorted(runner.get_input_details(), key=lambda name: (len(name), name))
    results = runner(**dict(zip(names, inputs, strict=True)))
    return [results[name] for name in sorted(results)]


def run_onnx(path, inputs):
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [given.name for given in session.get_inputs()]
    return session.run(None, dict(zip(names, inputs, strict=True)))


RUNTIMES = {
    "tf_saved_model": ("model", run_saved_model, ["tensorflow"]),
    "litert": ("model.tflite", run_litert, ["ai_edge_litert"]),
    "onnx": ("model.onnx", run_onnx, ["onnxruntime", "tf2onnx"]),
}
# Large enough to be compiled and streamed in training.
LARGE = {
    "large-em": Case(of(kc.EMRouting, 10, 16), capsules(400, 8), None),
    "large-dynamic": Case(of(kc.DynamicRouting, 10, 16), capsules(600, 8), None),
    "large-spectral": Case(of(kc.SpectralCapsule, 25, 15), capsules(32, 15), None),
    "large-conv": Case(
        lambda: kc.ConvCapsule2D(kc.EMRouting(8, 16, transform="matrix"), 3),
        capsules(8, 8, 4, 16),
        None,
    ),
}
# Their activations are a constant, which a converter must not give a fixed size.
CONSTANT = {
    name: Case(
        of(kc.InvertedAttentionRouting, 3, 4, use_head=False, as_published=published),
        capsules(6, 4),
        None,
    )
    for name, published in {"headless": False, "headless-published": True}.items()
}


def cases_and_forms():
    for name, form in itertools.product(CASES | LARGE | CONSTANT, RUNTIMES):
        # A SavedModel holds any op that converts, so only its ways of routing differ.
        quick = name not in REPEATS
        if form == "tf_saved_model":
            quick = name in ("spectral-svd", "interest", "own-routing", *LARGE)
        yield pytest.param(name, form, marks=[pytest.mark.slow] * (not quick))


@pytest.mark.skipif(BACKEND != "tensorflow", reason="models export from TensorFlow")
@pytest.mark.parametrize("name, form", list(cases_and_forms()))
@pytest.mark.integration
def test_export(name, form, tmp_path):
    file_name, run, packages = RUNTIMES[form]
    for package in packages:
        pytest.importorskip(package)
    case = (CASES | LARGE | CONSTANT)[name]
    model, _ = case.model()
    inputs = case.inputs()
    expected = arrays(model(packed(inputs)))
    path = str(tmp_path / file_name)

    # Only TensorFlow's own runtime has an SVD.
    unsupported = name == "spectral-svd" and form != "tf_saved_model"
    with pytest.raises(Exception, match="Svd") if unsupported else nullcontext():
        model.export(path, format=form, verbose=False)
        assert_all_close([np.asarray(y) for y in run(path, inputs)], expected, 1e-3)


def masked_model(name):
    pytest.importorskip("ai_edge_litert")
    keras.utils.set_random_seed(0)
    embedding = keras.layers.Embedding(100, 16, "random_normal", mask_zero=True)
    routing = kc.layers.ROUTINGS[name](5, 16, share_transform=True)
    layers = [embedding, routing, kc.CapsulePose()]
    return keras.Sequential([keras.Input((None,), dtype="int32"), *layers])


TOKENS = np.int32([[7, 3, 9, 0, 0], [1, 2, 3, 4, 5]])


@pytest.mark.skipif(BACKEND != "tensorflow", reason="models export from TensorFlow")
@pytest.mark.parametrize("name", kc.layers.ROUTINGS)
@pytest.mark.sampled("spectral", "em", "dynamic", "interest", "self")
@pytest.mark.integration
def test_a_masked_model_of_any_length_runs_on_built_in_ops(name, tmp_path):
    model, path = masked_model(name), str(tmp_path / "model.tflite")
    expected = model(TOKENS)
    model.export(path, format="litert", verbose=False)
    assert b"Flex" not in Path(path).read_bytes()
    assert_all_close(run_litert(path, [TOKENS]), expected, 1e-3)
    assert_all_close(run_litert(path, [TOKENS[:1, :3]]), expected[:1], 1e-3)


@pytest.mark.skipif(BACKEND != "tensorflow", reason="models export from TensorFlow")
@pytest.mark.parametrize("form", ["onnx", "litert"])
@pytest.mark.parametrize("name", kc.layers.ROUTINGS)
@pytest.mark.sampled("spectral-onnx")
def test_an_example_with_every_child_masked_gives_the_models_outputs(
    name, form, tmp_path
):
    file_name, run, packages = RUNTIMES[form]
    for package in packages:
        pytest.importorskip(package)
    layers = [keras.layers.Masking(), kc.layers.ROUTINGS[name](3, 8)]
    model = keras.Sequential([keras.Input((12, 8)), *layers])
    poses = np.float32(np.random.default_rng(0).normal(size=(2, 12, 8)))
    poses[0] = 0
    expected, path = model(poses), str(tmp_path / file_name)
    model.export(path, format=form, verbose=False)
    assert_all_close(run(path, [poses]), expected, 1e-3)


@pytest.mark.skipif(BACKEND != "tensorflow", reason="models export from TensorFlow")
@pytest.mark.parametrize("name", kc.layers.ROUTINGS)
@pytest.mark.sampled("spectral", "dynamic", "self-attention")
@pytest.mark.integration
def test_quantised_weights_are_close_and_quantised_activations_refused(name, tmp_path):
    import tensorflow as tf

    pytest.importorskip("ai_edge_litert")
    options = {"temperature": 1.0} if name == "agglomerative" else {}
    case = Case(of(kc.layers.ROUTINGS[name], 4, 8, **options), [(32, 8)], None)
    (model, _), (poses,) = case.model(), case.inputs()
    poses += 1  # Some agreement, since a near tie turns a spectral pose at a touch.
    expected, path = model(poses), str(tmp_path / "model.tflite")
    options = {"optimizations": [tf.lite.Optimize.DEFAULT], "verbose": False}
    model.export(path, format="litert", **options)
    assert_all_close(run_litert(path, [poses])[1], expected[1], 0.05)
    with pytest.raises(ValueError, match="without `representative_dataset`"):
        options["representative_dataset"] = lambda: ([x[None]] for x in poses)
        model.export(path, format="litert", **options)
