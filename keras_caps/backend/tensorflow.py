"""TensorFlow.

A graph may be saved, converted or compiled long after it is traced, so it only ever
calls the plain function. The fast one is known to this process alone, as another
implementation of the same interface, and Grappler swaps it in when the graph runs here.
"""

import functools
import traceback
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import forwardprop_util, record

from keras_caps.backend import Function, Host, Tensor, Tensors, cores


@functools.cache
def on_accelerator() -> bool:
    return any(d.device_type != "CPU" for d in tf.config.get_visible_devices())


def thread_count() -> int:
    chosen = tf.config.threading.get_intra_op_parallelism_threads()
    return chosen or cores.usable("TF_NUM_INTRAOP_THREADS")


def _in_xla() -> bool:
    return (
        not tf.executing_eagerly()
        and tf.__internal__.get_enclosing_xla_context() is not None
    )


def in_graph() -> bool:
    return not tf.executing_eagerly() and not _in_xla()


def has_values(x: Tensor) -> bool:
    return bool(tf.executing_eagerly())


def assert_all(valid: Tensor, message: str, values: Tensor) -> None:
    wrong = tf.gather_nd(values, tf.where(~valid))
    tf.debugging.Assert(tf.reduce_all(valid), [message, wrong])


def quantises_activations() -> bool:
    """Whether `model.export` traces for that. A miss only loses an explanation."""
    return any(
        frame.f_globals.get("__name__") == "keras.src.export.litert"
        and frame.f_locals.get("kwargs", {}).get("representative_dataset") is not None
        for frame, _ in traceback.walk_stack(None)
    )


def precisely(product: Callable, a: Tensor, b: Tensor) -> Tensor:
    # No single op can be exempted from TensorFloat-32, except by its dtype.
    if on_accelerator() and tf.config.experimental.tensor_float_32_execution_enabled():
        return tf.cast(product(tf.cast(a, "float64"), tf.cast(b, "float64")), a.dtype)
    return product(a, b)


custom_gradient = tf.custom_gradient


def _compile(function: Function) -> Function:
    return tf.function(function, jit_compile=True, autograph=False)


_compile_once = functools.lru_cache(maxsize=32)(_compile)


def compiled(function: Function) -> Function:
    if _in_xla():
        # The gradient of a nested call needs constants from it. XLA would then take
        # every input for a constant, and compile again for each batch.
        return function
    # A graph keeps its own copy, which is freed with it.
    return _compile(function) if in_graph() else _compile_once(function)


def _pull_back(function: Function, inputs: Tensors, upstream: Tensors) -> Tensors:
    # Copies, so that a tensor passed twice gets each gradient once.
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
        return function(*inputs), lambda *upstream: _pull_back(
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


def _in_forward_mode(tensors: Tensors) -> bool:
    """In a graph, forward mode goes through a custom gradient's insides."""
    return bool(forwardprop_util.pack_tangents(list(tensors)).tangents)


def wins_on_few(x: Tensor, large: bool) -> bool:
    return large and not tf.executing_eagerly()


def kernel_obstacle(tensors: Tensors) -> str | None:
    if _in_forward_mode(tensors):
        return "it is differentiated in forward mode"
    if tf.executing_eagerly():
        return None
    if _in_xla():
        return "XLA compiles the model"
    options = tf.config.optimizer.get_experimental_options()
    if (
        options.get("disable_meta_optimizer")
        or not options.get("implementation_selector", True)
        or not tf.compat.v1.executing_eagerly_outside_functions()
    ):
        return "Grappler's implementation selector is off"
    if tf.distribute.get_strategy().cluster_resolver is not None:
        return "the graph runs in other processes"
    return None


def _keeping_nothing(function: Function) -> Function:
    def forward(*inputs: Tensor) -> Tensors:
        # Of unknown size, since a kernel puts more in its place.
        nothing = tf.compat.v1.placeholder_with_default(tf.zeros(1), [None])
        return *function(*inputs), nothing

    return forward


def _starting_again(function: Function, count: int) -> Function:
    return lambda *x: _pull_back(function, x[:count], x[count + 1 :])


def _passes(fast: Any, count: int) -> tuple[Callable, Callable]:
    """`fast` is a host, or a function and whether to compile it."""
    if not isinstance(fast, tuple):
        return fast.forward, fast.backward
    function = _compile(fast[0]) if fast[1] else fast[0]
    return _keeping_nothing(function), _starting_again(function, count)


@functools.cache
def _implementations(
    plain: Function, fast: Any, count: int, back: bool, specs: tuple, placement: str
) -> tuple[Any, Any]:
    """One pass of both. The process forgets the fast one once it is freed."""
    interface = {"api_implements": f"keras_caps_{uuid.uuid4().hex}"}

    def trace(function: Function, **more: str) -> Any:
        traced = tf.function(
            lambda *x: tuple(function(*x)),
            autograph=False,
            experimental_attributes=interface | more,
        )
        return traced.get_concrete_function(*specs)

    with tf.init_scope():
        first = trace(_passes((plain, False), count)[back])
        run, device = _passes(fast, count)[back], "GPU" if on_accelerator() else "CPU"
        if not isinstance(fast, tuple):
            host, device = run, "CPU"

            def run(*x: Tensor) -> Tensors:
                return tf.numpy_function(host, x, first.output_dtypes, stateful=False)

        return first, trace(run, api_preferred_device=device)


@functools.lru_cache(maxsize=32)
def _second_order(plain: Function, count: int) -> Callable:
    # In a graph, since forward mode pauses every tape that is started under it.
    gradient = functools.partial(_pull_back, _starting_again(plain, count))
    return tf.function(gradient, autograph=False)


def _in_process(plain: Function, fast: Any) -> Function:
    def run(back: bool, count: int, tensors: Tensors) -> Tensors:
        if tf.executing_eagerly():
            results = _passes(fast, count)[back](*map(np.asarray, tensors))
            return tuple(map(tf.convert_to_tensor, results))
        shapes = [x.shape for x in tensors]
        if back:
            shapes[count] = [None]
        specs = tuple(map(tf.TensorSpec, shapes, (x.dtype for x in tensors)))
        # A strategy writes its replica's device into the functions.
        call, _ = _implementations(plain, fast, count, back, specs, tf.zeros(()).device)
        device = tf.device("" if isinstance(fast, tuple) else "CPU")
        # Under a tape the call would be to a copy, which has no other implementation.
        with record.stop_recording(), device:
            return call(*tensors)

    @tf.custom_gradient
    def forward(*inputs: Tensor) -> tuple[Tensors, Function]:
        count = len(inputs)
        *results, kept = run(False, count, inputs)

        @tf.custom_gradient
        def backward(*tensors: Tensor) -> tuple[Tensors, Function]:
            return run(True, count, tensors), lambda *upstream: _second_order(
                plain, count
            )(tensors, upstream)

        # Copies, which belong to the backward pass's graph where that is another.
        return tuple(results), lambda *upstream: backward(
            *map(tf.identity, (*inputs, kept, *map(tf.convert_to_tensor, upstream)))
        )

    return lambda *inputs: tuple(forward(*inputs))


def fused(host: Host, plain: Function) -> Function:
    return _in_process(plain, host)


def swapped(fast: Function, plain: Function, compile_it: bool) -> Function:
    """`plain` in the graph, and `fast`, compiled or not, when it runs here."""
    swapping = _in_process(plain, (fast, compile_it))
    return lambda *x: (plain if _in_forward_mode(x) else swapping)(*x)
