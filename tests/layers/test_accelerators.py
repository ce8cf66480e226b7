"""What a routing would run on a GPU, found by telling the framework that it has one."""

import functools
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from keras import ops

import keras_caps as kc
from keras_caps import backend
from tests.backends import BACKEND, assert_all_close
from tests.layers import cases, checks

POSES = cases.CASES["em"].inputs(8)[0]
every_routing = pytest.mark.parametrize("name", kc.layers.ROUTINGS)


def on(name):
    return pytest.mark.skipif(name != BACKEND, reason=f"tests {name}")


def show_tensorflow_a_gpu(patch, capability=(9, 0)):
    import tensorflow as tf

    card, details = (
        SimpleNamespace(device_type="GPU"),
        {"compute_capability": capability},
    )
    patch.setattr(backend._chosen(), "_accelerators", lambda: [card])
    patch.setattr(tf.config.experimental, "get_device_details", lambda _: details)


def products(layer):
    """The dtype of each matrix product in a training step on TensorFlow."""
    import tensorflow as tf

    layer.build(POSES.shape)
    traced = tf.function(lambda x: tf.gradients(layer(x, training=True), x))
    found = traced.get_concrete_function(POSES).graph.get_operations()
    assert layer.path_taken == "portable"
    return [
        x.outputs[0].dtype.name
        for x in found
        if x.type == "Einsum" or "MatMul" in x.type
    ]


@on("tensorflow")
@every_routing
@pytest.mark.sampled("spectral", "dynamic", "em")
def test_only_the_transform_rounds_and_only_a_solver_is_widened(name, monkeypatch):
    show_tensorflow_a_gpu(monkeypatch)
    found = products(cases.ROUTINGS[name](transform="linear"))
    # The transform has one product, and two for its gradient.
    assert 2 <= found.count("float32") <= 3
    assert ("float64" in found) == (name in ("spectral", "self"))


@on("tensorflow")
def test_a_shared_transform_stays_in_float32_while_its_votes_are_few(monkeypatch):
    show_tensorflow_a_gpu(monkeypatch)
    layer = cases.ROUTINGS["dynamic"](transform="linear", share_transform=True)
    assert {*products(layer)} == {"float32"}


@on("tensorflow")
def test_a_card_without_tensorfloat_32_has_no_float64(monkeypatch):
    show_tensorflow_a_gpu(monkeypatch, (7, 5))
    assert {*products(cases.spectral())} == {"float32"}


@on("tensorflow")
@pytest.mark.parametrize("name", ["spectral", "dynamic"])
@pytest.mark.integration
def test_an_export_is_the_same_on_a_machine_with_a_gpu(name, monkeypatch, tmp_path):
    interpreter = pytest.importorskip("ai_edge_litert.interpreter").Interpreter
    model = keras.Sequential([keras.Input(POSES.shape[1:]), cases.ROUTINGS[name]()])
    model(POSES)
    found = []
    for path in "cpu.tflite", "gpu.tflite":
        model.export(str(tmp_path / path), format="litert", verbose=False)
        loaded = interpreter(str(tmp_path / path))
        loaded.allocate_tensors()
        found.append(sorted(op["op_name"] for op in loaded._get_ops_details()))
        show_tensorflow_a_gpu(monkeypatch)
    assert found[0] == found[1]


@on("tensorflow")
@pytest.mark.parametrize("traced", [False, True])
def test_a_model_on_the_cpu_of_a_machine_with_a_gpu_keeps_its_kernel(
    traced, monkeypatch
):
    import tensorflow as tf

    show_tensorflow_a_gpu(monkeypatch)
    layer = cases.dynamic()
    expected = layer(POSES)
    assert layer.path_taken == "portable"
    with keras.device("cpu"):
        assert_all_close((tf.function(layer) if traced else layer)(POSES), expected)
    assert layer.path_taken == "kernel"


@on("jax")
@every_routing
@pytest.mark.sampled("spectral", "dynamic")
def test_on_jax_every_product_of_a_routing_is_at_full_precision(name, monkeypatch):
    import jax

    monkeypatch.setattr(backend._chosen(), "on_accelerator", lambda *_: True)
    layer, votes = cases.ROUTINGS[name](transform="linear"), ops.array(POSES)
    layer.build(POSES.shape)
    text = jax.jit(jax.grad(lambda x: layer(x)[0].sum())).lower(votes).as_text()
    rounded = [
        x for x in text.splitlines() if "dot_general" in x and "HIGHEST" not in x
    ]
    assert layer.path_taken == "portable"
    assert len(rounded) == 2  # the transform, and its gradient


@on("jax")
def test_on_jax_the_path_follows_the_device_that_keras_is_given(monkeypatch):
    import jax

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert backend.on_accelerator() and not backend.on_accelerator(ops.ones(1))
    with keras.device("cpu"):
        assert not backend.on_accelerator()


@on("torch")
@pytest.mark.parametrize("device", ["cuda", "mps", "xpu"])
def test_on_pytorch_the_path_follows_the_tensors(device, monkeypatch):
    import torch

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert backend.on_accelerator(SimpleNamespace(device=torch.device(device)))
    assert not backend.on_accelerator(torch.ones(1))


@on("torch")
def test_pytorch_widens_products_where_its_newer_switch_allows_rounding():
    import torch

    on_gpu = SimpleNamespace(device=torch.device("cuda"))
    assert not backend.widens_products(on_gpu)
    settings = torch.backends.cuda.matmul
    before, settings.fp32_precision = settings.fp32_precision, "tf32"
    try:
        assert backend.widens_products(on_gpu)
    finally:
        settings.fp32_precision = before


@on("torch")
def test_on_pytorch_a_widened_solver_stays_wide(monkeypatch):
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            if "mm" in function.__name__:
                dtypes.add(arguments[0].dtype)
            return function(*arguments, **options or {})

    dtypes, votes = set(), torch.ones((8, 3, 12, 4), requires_grad=True)
    monkeypatch.setattr(backend._chosen(), "widens_products", lambda _: True)
    with Products():
        kc.ops.spectral_routing(votes, compute_path="portable")[0].sum().backward()
    assert dtypes == {torch.float64}


@pytest.mark.parametrize("shared", [False, True], ids=["own", "shared"])
@every_routing
@pytest.mark.sampled("dynamic-own", "dynamic-shared")
def test_the_form_for_a_gpu_gives_the_kernels_results(name, shared, monkeypatch):
    make = functools.partial(cases.ROUTINGS[name], share_transform=shared)
    case = cases.Case(make, cases.DENSE, None)
    (_, layer), inputs = case.model(), case.inputs(8)
    expected = checks.differentiate(layer, inputs)
    for function in "on_accelerator", "widens_products":
        monkeypatch.setattr(backend._chosen(), function, lambda *_: True)
    found = checks.differentiate(layer, inputs)
    assert layer.path_taken == "portable"
    assert_all_close(found[::2], expected[::2], 2e-3)
    assert np.any(found[2][0])
