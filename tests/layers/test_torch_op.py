"""On PyTorch a kernel is a registered op, which its compiler and transforms accept."""

import numpy as np
import pytest

import keras_caps as kc
from keras_caps.backend.native import program
from tests.backends import BACKEND, assert_all_close
from tests.layers import cases

if BACKEND != "torch":
    pytest.skip("tests torch", allow_module_level=True)

import torch

ROUTED = {name: case for name, case in cases.CASES.items() if case.routes}
QUICK = "agglomerative", "em-given-votes", "conv2d-em"


def poses(batch, children=6):
    values = np.random.default_rng(batch).normal(size=(batch, children, 4))
    return torch.tensor(values, dtype=torch.float32, requires_grad=True)


def built(**options):
    layer = kc.DynamicRouting(3, 5, **options)
    layer(poses(2))
    return layer


def results_and_gradients(function, layer, *inputs):
    results = function(*inputs)
    wanted = [*inputs, *(x.value for x in layer.trainable_weights)]
    score = sum(y.sin().sum() for y in results)
    return [*results, *torch.autograd.grad(score, wanted, materialize_grads=True)]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.slow] * (x not in QUICK)) for x in ROUTED],
)
def test_a_compiled_layer_is_one_graph_on_the_same_path(name):
    _, layer = ROUTED[name].model()
    routing = getattr(layer, "routing", layer)
    inputs = [torch.tensor(x, requires_grad=True) for x in ROUTED[name].inputs(3)]

    def call(*inputs):
        # Keras's `__call__` would itself break the graph, at a tuple of tensors.
        return layer.call(inputs if inputs[1:] else inputs[0])

    expected, path = results_and_gradients(call, layer, *inputs), routing.path_taken
    compiled = torch.compile(call, fullgraph=path == "kernel", backend="aot_eager")
    before = program.calls()
    assert_all_close(results_and_gradients(compiled, layer, *inputs), expected)
    assert routing.path_taken == path
    assert program.calls() - before == 2 * (path == "kernel")


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_other_batch_sizes_and_lengths_are_not_each_compiled(compiler):
    layer = built(share_transform=True)
    compiled = torch.compile(layer, fullgraph=True, backend=compiler)
    for number, shape in enumerate([(3, 6), (5, 7), (4, 9), (19, 30), (40, 3)]):
        x = poses(*shape)
        with torch.compiler.set_stance(
            "default" if number < 2 else "fail_on_recompile"
        ):
            found = results_and_gradients(compiled, layer, x)
        assert layer.path_taken == "kernel"
        assert_all_close(found, results_and_gradients(layer, layer, x))


@pytest.mark.parametrize(
    "compiled", [False, pytest.param(True, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    "transform, path",
    [
        (torch.func.grad, "kernel"),
        (torch.func.jacrev, "kernel"),
        (lambda f: torch.func.grad(lambda x: torch.func.grad(f)(x).sum()), "kernel"),
        (torch.func.jacfwd, "portable"),
        (lambda f: lambda x: torch.vmap(f)(x[:, None]), "portable"),
    ],
    ids=["grad", "jacrev", "second", "jacfwd", "vmap"],
)
def test_torch_func_gives_the_references_results(transform, path, compiled):
    layer = built()
    function = transform(lambda x: layer(x)[1].sin().sum())
    run = torch.compile(function, backend="aot_eager") if compiled else function
    found = run(poses(3).detach())
    assert compiled or layer.path_taken == path
    layer.compute_path = "reference"
    assert_all_close(found, function(poses(3).detach()), 1e-3)


def test_an_export_holds_no_op_of_ours():
    layer, x = built(), poses(3).detach()
    exported = torch.export.export(layer, (x,)).module()
    before = program.calls()
    found = exported(2 * x + 1)
    assert program.calls() == before
    assert_all_close(found, layer(2 * x + 1))
