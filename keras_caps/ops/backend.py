"""Everything that differs between TensorFlow, JAX and PyTorch.

A backend is imported only once Keras has chosen it.
"""

import functools
import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras

Tensor: TypeAlias = Any
Tensors: TypeAlias = tuple[Tensor, ...]
Function: TypeAlias = Callable[..., Tensors]

_EXPORTERS = ("keras.src.export.", "tensorflow.lite.", "tf2onnx.")


@functools.cache
def on_accelerator() -> bool:
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return any(d.device_type != "CPU" for d in tf.config.get_visible_devices())
    if keras.backend.backend() == "jax":
        import jax

        return bool(jax.default_backend() != "cpu")
    import torch

    return bool(torch.cuda.is_available())


def in_tensorflow_graph() -> bool:
    if keras.backend.backend() != "tensorflow":
        return False
    import tensorflow as tf

    return not tf.executing_eagerly()


def in_tensorflow_xla() -> bool:
    """Whether the function being traced is one that TensorFlow compiles with XLA."""
    if not in_tensorflow_graph():
        return False
    import tensorflow as tf

    return tf.__internal__.get_enclosing_xla_context() is not None


def upstream_of(args: Tensors, upstream: Tensor | None) -> Tensor:
    """In a custom gradient, Keras passes it by position, except on PyTorch."""
    return args[0] if upstream is None else upstream


def exporting() -> bool:
    """Whether a graph is being traced for another runtime.

    Converters take neither XLA calls nor the loops over blocks. Keras traces an export
    just as it does `predict`, so only the callers tell the two apart.
    """
    return in_tensorflow_graph() and any(
        frame.f_globals.get("__name__", "").startswith(_EXPORTERS)
        for frame, _ in traceback.walk_stack(None)
    )


def _compile(function: Function) -> Function:
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return tf.function(function, jit_compile=True, autograph=False)
    if keras.backend.backend() == "jax":
        import jax

        return jax.jit(function)
    import torch

    return torch.compile(function)


_compile_once = functools.lru_cache(maxsize=32)(_compile)


def compiled(function: Function) -> Function:
    """Compiles a pure, hashable function: by XLA, or on PyTorch by `torch.compile`."""
    if in_tensorflow_xla():
        # The gradient of a nested call needs constants from it. XLA would then take
        # every input for a constant, and compile again for each batch.
        return function
    # A graph keeps its own copy, which is freed with it.
    return _compile(function) if in_tensorflow_graph() else _compile_once(function)


def recomputed(function: Function) -> Function:
    """Makes the backward pass run `function` again instead of storing its insides."""
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        @tf.custom_gradient
        def forward(*inputs: Tensor) -> tuple[Tensors, Function]:
            return function(*inputs), lambda *upstream: _pull_back(
                function, inputs, upstream
            )

        return lambda *inputs: tuple(forward(*inputs))
    if keras.backend.backend() == "jax":
        import jax

        return jax.checkpoint(function)
    from torch.utils.checkpoint import checkpoint

    return functools.partial(checkpoint, function, use_reentrant=False)


def map_blocks(
    function: Function, blocked: Sequence[Tensor], shared: Sequence[Tensor]
) -> Tensors:
    """Stacks `function(*block, *shared)` over the first axis of `blocked`.

    One block is alive at a time, in the backward pass too, which computes it again.
    `function` must not close over tensors.
    """
    if keras.backend.backend() == "tensorflow":
        return _map_blocks_in_tensorflow(function, tuple(blocked), tuple(shared))
    if keras.backend.backend() == "jax":
        import jax

        step = jax.checkpoint(function, prevent_cse=False)
        return jax.lax.map(lambda block: step(*block, *shared), tuple(blocked))
    import torch

    blocks = zip(*map(torch.unbind, blocked), strict=True)
    results = [recomputed(function)(*block, *shared) for block in blocks]
    return tuple(torch.stack(parts) for parts in zip(*results, strict=True))


def _pull_back(function: Function, inputs: Tensors, upstream: Tensors) -> Tensors:
    import tensorflow as tf

    # Copies, so that a tensor passed twice gets each gradient once.
    inputs = tuple(map(tf.identity, inputs))
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs = function(*inputs)
    gradients = tape.gradient(outputs, inputs, upstream, unconnected_gradients="zero")
    return tuple(map(tf.convert_to_tensor, gradients))


def _map_blocks_in_tensorflow(
    function: Function, blocked: Tensors, shared: Tensors
) -> Tensors:
    import tensorflow as tf

    split = len(blocked)

    def forward(blocked: Tensors, shared: Tensors) -> Tensors:
        # Tracing once gives the outputs' types, and the loop then reuses the trace.
        step = tf.function(function, autograph=False).get_concrete_function(
            *(tf.TensorSpec(x.shape[1:], x.dtype) for x in blocked),
            *(tf.TensorSpec(x.shape, x.dtype) for x in shared),
        )
        return tf.map_fn(
            lambda block: step(*block, *shared),
            blocked,
            fn_output_signature=tuple(
                tf.TensorSpec(y.shape, y.dtype) for y in step.structured_outputs
            ),
            parallel_iterations=1 if tf.executing_eagerly() else 2,
        )

    def backward(blocked: Tensors, shared: Tensors, upstream: Tensors) -> Tensors:
        count = tf.shape(blocked[0])[0]

        def step(index: Tensor, stacks: list, totals: list) -> tuple:
            gradients = _pull_back(
                function,
                (*(tf.gather(x, index) for x in blocked), *shared),
                tuple(tf.gather(y, index) for y in upstream),
            )
            own, common = gradients[:split], gradients[split:]
            return (
                index + 1,
                [s.write(index, g) for s, g in zip(stacks, own, strict=True)],
                [
                    tf.ensure_shape(t + g, t.shape)
                    for t, g in zip(totals, common, strict=True)
                ],
            )

        _, stacks, totals = tf.while_loop(
            lambda index, *_: index < count,
            step,
            (
                0,
                [tf.TensorArray(x.dtype, count) for x in blocked],
                [tf.zeros_like(x) for x in shared],
            ),
            parallel_iterations=2,
        )
        return (*(stack.stack() for stack in stacks), *totals)

    @tf.custom_gradient
    def mapped(*inputs: Tensor) -> tuple[Tensors, Function]:
        parts = inputs[:split], inputs[split:]
        return forward(*parts), lambda *upstream: backward(*parts, upstream)

    return tuple(mapped(*blocked, *shared))
