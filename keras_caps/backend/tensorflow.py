"""TensorFlow."""

import contextlib
import contextvars
import functools
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_caps.backend import Function, Tensor, Tensors, cores, native

einsum = keras.ops.einsum
amax = tf.reduce_max
custom_gradient = tf.custom_gradient
_exporting = contextvars.ContextVar("exporting", default=False)


def _accelerators() -> list:
    return [x for x in tf.config.get_visible_devices() if x.device_type != "CPU"]


def _requested_device() -> str:
    """That of the innermost `tf.device`, also from around a traced function."""
    if not tf.executing_eagerly() and (device := tf.zeros(()).device):
        return str(device)
    try:
        from tensorflow.python.eager import context

        return str(context.context().device_name)
    except (ImportError, AttributeError):
        return ""


def on_accelerator(x: Tensor = None) -> bool:
    # TensorFlow moves a tensor to its op, so the scope counts and not the tensor. XLA
    # ignores the scopes inside a function.
    return bool(_accelerators()) and (
        in_xla() or "CPU" not in _requested_device().upper()
    )


def thread_count() -> int:
    chosen = tf.config.threading.get_intra_op_parallelism_threads()
    return chosen or cores.usable("TF_NUM_INTRAOP_THREADS")


def in_xla() -> bool:
    internal = getattr(tf, "__internal__", None)
    find = getattr(internal, "get_enclosing_xla_context", lambda: None)
    return not tf.executing_eagerly() and find() is not None


def in_graph() -> bool:
    return not tf.executing_eagerly() and not in_xla()


def compiler_reads_python() -> bool:
    return False


def has_values(x: Tensor) -> bool:
    return bool(tf.executing_eagerly())


def assert_all(valid: Tensor, message: str, values: Tensor) -> None:
    wrong = tf.gather_nd(values, tf.where(~valid))
    tf.debugging.Assert(tf.reduce_all(valid), [message, wrong])


def quantises_activations() -> bool:
    """Whether `model.export` is tracing for LiteRT with a `representative_dataset`."""
    return any(
        frame.f_globals.get("__name__") == "keras.src.export.litert"
        and frame.f_locals.get("kwargs", {}).get("representative_dataset") is not None
        for frame, _ in traceback.walk_stack(None)
    )


@contextlib.contextmanager
def exporting() -> Iterator[None]:
    """What is traced inside is the same on every machine, since it may be saved."""
    token = _exporting.set(True)
    try:
        yield
    finally:
        _exporting.reset(token)


def widens_products(x: Tensor) -> bool:
    if _exporting.get() or not on_accelerator():
        return False
    # NVIDIA's cards have TensorFloat-32 from compute capability 8 on.
    details = map(tf.config.experimental.get_device_details, _accelerators())
    return tf.config.experimental.tensor_float_32_execution_enabled() and any(
        card.get("compute_capability", (0,))[0] >= 8 for card in details
    )


def precisely(product: Callable, a: Tensor, b: Tensor) -> Tensor:
    # No single op can be exempted from TensorFloat-32, except by its dtype.
    if widens_products(a):
        return tf.cast(product(tf.cast(a, "float64"), tf.cast(b, "float64")), a.dtype)
    return product(a, b)


def with_xla(function: Function) -> Function:
    return tf.function(function, jit_compile=True, autograph=False)


_compile_once = functools.lru_cache(maxsize=32)(with_xla)


def compiled(function: Function) -> Function:
    if in_xla():
        # The gradient of a nested call needs constants from it. XLA would then take
        # every input for a constant, and compile again for each batch.
        return function
    # A graph keeps its own copy, which is freed with it.
    return with_xla(function) if in_graph() else _compile_once(function)


def pull_back(function: Function, inputs: Tensors, upstream: Tensors) -> Tensors:
    """Runs `function`, and takes the gradients of its results to its inputs."""
    # The inputs are copied, so that a tensor passed twice gets each gradient once.
    inputs = tuple(map(tf.identity, inputs))
    if tf.executing_eagerly():
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = tuple(function(*inputs))
        differentiate = tape.gradient
    else:
        # A tape would record nothing under `tf.init_scope`.
        outputs, differentiate = tuple(function(*inputs)), tf.gradients
    gradients = differentiate(
        list(outputs), list(inputs), list(upstream), unconnected_gradients="zero"
    )
    return tuple(map(tf.convert_to_tensor, gradients))


def recomputed(function: Function) -> Function:
    @tf.custom_gradient
    def forward(*inputs: Tensor) -> tuple[Tensors, Function]:
        return function(*inputs), lambda *upstream: pull_back(
            function, inputs, upstream
        )

    return lambda *inputs: tuple(forward(*inputs))


def map_blocks(
    function: Function, blocked: Sequence[Tensor], shared: Sequence[Tensor]
) -> Tensors:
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
            gradients = pull_back(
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


@functools.cache
def _swapping() -> Any:
    """The module `tensorflow_swap`, or None if a name that it needs has moved."""
    try:
        from keras_caps.backend import tensorflow_swap

        tensorflow_swap.in_forward_mode(())
    except (ImportError, AttributeError):
        return None
    return tensorflow_swap


def kernel_obstacle(tensors: Tensors) -> str | None:
    if not _swapping():
        return "this TensorFlow cannot call a kernel"
    return native.obstacle() or _swapping().obstacle(tensors)


def fused(forward: Any, backward: Any, plain: Function) -> Function:
    from keras_caps.backend.native import threads

    threads.use(thread_count())
    return _swapping().fused(forward, backward, plain)


def swapped(fast: Function, plain: Function, compile_it: bool) -> Function:
    """`plain` in the graph, and `fast`, compiled or not, when the graph runs here."""
    return _swapping().swapped(fast, plain, compile_it) if _swapping() else plain
