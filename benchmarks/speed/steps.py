"""Turns a contender into a step that can be timed, on the backend in use."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from keras_caps import backend

BACKEND = keras.backend.backend()
MODES = {"tensorflow": ("graph", "xla"), "jax": ("xla",), "torch": ("eager",)}[BACKEND]
Step = Callable[[], list[Any]]


def score(outputs: Sequence[Any]) -> Any:
    # The sine gives every output a gradient of its own.
    return sum(ops.sum(ops.sin(y + 1)) for y in outputs)


def make_step(
    function: Callable[..., Any], arrays: Sequence[Any], mode: str, backward: bool
) -> Step:
    """The step returns the outputs, and then the gradients, once they are ready."""
    tensors = [ops.convert_to_tensor(x) for x in arrays]
    make = {"tensorflow": _tensorflow, "jax": _jax, "torch": _torch}[BACKEND]
    return make(function, tensors, mode, backward)


def _tensorflow(function: Callable, tensors: list, mode: str, backward: bool) -> Step:
    import tensorflow as tf

    @tf.function(jit_compile=mode == "xla", autograph=False)
    def run(*tensors: Any) -> list[Any]:
        if not backward:
            return list(function(*tensors))
        with tf.GradientTape() as tape:
            tape.watch(tensors)
            outputs = function(*tensors)
            total = score(outputs)
        return [*outputs, *tape.gradient(total, tensors, unconnected_gradients="zero")]

    # As in `fit`, no step pays for matching its arguments to a trace.
    traced = run.get_concrete_function(*tensors)

    def step() -> list[Any]:
        results = traced(*tensors)
        if backend.on_accelerator():  # on a CPU the call has waited already
            tf.test.experimental.sync_devices()
        return results

    return step


def _jax(function: Callable, tensors: list, mode: str, backward: bool) -> Step:
    import jax

    def scored(tensors: list) -> tuple[Any, Any]:
        outputs = function(*tensors)
        return score(outputs), outputs

    @jax.jit
    def run(tensors: list) -> list[Any]:
        if not backward:
            return list(function(*tensors))
        gradients, outputs = jax.grad(scored, has_aux=True)(tensors)
        return [*outputs, *gradients]

    return lambda: jax.block_until_ready(run(tensors))


def _torch(function: Callable, tensors: list, mode: str, backward: bool) -> Step:
    import torch

    tensors = [x.detach().requires_grad_(backward) for x in tensors]

    def step() -> list[Any]:
        results = list(function(*tensors))
        if backward:
            results += torch.autograd.grad(
                score(results), tensors, materialize_grads=True
            )
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return results

    return step
