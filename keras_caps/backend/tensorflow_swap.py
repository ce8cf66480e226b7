"""Runs a fast function in place of the plain one that a TensorFlow graph calls.

A graph may be saved or converted long after it is traced, so it only ever holds the
plain function. The fast one is known to this process alone. In a plain graph, Grappler
swaps it in as another implementation of the same interface. XLA runs no Grappler, so
there the runtime is given another body under the plain function's name.
"""

import functools
import uuid
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import forwardprop_util, record

from keras_caps.backend import Function, Tensor, Tensors
from keras_caps.backend.tensorflow import (
    exporting,
    in_xla,
    on_accelerator,
    pull_back,
    with_xla,
)


class _Kernel(NamedTuple):
    """Two programs, for a plain graph or for XLA."""

    forward: Any
    backward: Any
    for_xla: bool


class _Ops(NamedTuple):
    """A function of the framework's own ops."""

    function: Function
    compile_it: bool


def in_forward_mode(tensors: Tensors) -> bool:
    """In a graph, forward mode would go through the insides of a custom gradient."""
    return bool(forwardprop_util.pack_tangents(list(tensors)).tangents)


def _enclosing_graphs() -> Iterator[tf.Graph]:
    graph = tf.compat.v1.get_default_graph()
    while graph is not None:
        yield graph
        graph = getattr(graph, "outer_graph", None)


def _in_input_pipeline() -> bool:
    return any(
        getattr(x, "name", "").startswith("Dataset_") for x in _enclosing_graphs()
    )


def _sizes_its_result_by_values(op: tf.Operation) -> bool:
    if op.type.startswith(("Where", "Unique", "DynamicPartition", "NonMaxSuppression")):
        return True
    if op.type not in ("Slice", "StridedSlice") or op.outputs[0].shape.rank is None:
        return False
    before, after = op.inputs[0].shape, op.outputs[0].shape
    unknown = [sum(n is None for n in x) if x.rank else 0 for x in (before, after)]
    return unknown[1] > unknown[0]


def _may_have_padded_sizes(tensors: Tensors) -> bool:
    """XLA pads an axis whose size depends on values, which a kernel cannot be told."""
    if all(x.shape.is_fully_defined() for x in tensors):
        return False
    ops = (op for graph in _enclosing_graphs() for op in graph.get_operations())
    return any(map(_sizes_its_result_by_values, ops))


def obstacle(tensors: Tensors) -> str | None:
    if in_forward_mode(tensors):
        return "it is differentiated in forward mode"
    if tf.executing_eagerly():
        return None
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return "the graph runs in a session"
    if tf.distribute.get_strategy().cluster_resolver is not None:
        return "the graph runs in other processes"
    if _in_input_pipeline():
        return "`tf.data` runs its functions as they were traced"
    if in_xla() and _may_have_padded_sizes(tensors):
        return "under XLA, a size may depend on the values of a tensor"
    options = tf.config.optimizer.get_experimental_options()
    selects = options.get("implementation_selector", True)
    if not in_xla() and (options.get("disable_meta_optimizer") or not selects):
        return "Grappler's implementation selector is off"
    return _setup_obstacle(in_xla())


@functools.cache
def _setup_obstacle(for_xla: bool) -> str | None:
    try:
        from keras_caps.backend import tensorflow_kernel

        with tf.init_scope(), record.stop_recording():
            tensorflow_kernel.probe(for_xla)
    except Exception as error:  # It uses names that TensorFlow may change.
        return f"this TensorFlow cannot call a kernel ({error})"
    return None


def _saving_nothing(function: Function) -> Function:
    def forward(*inputs: Tensor) -> Tensors:
        # Its size is unknown, since a kernel puts more in its place.
        nothing = tf.compat.v1.placeholder_with_default(tf.zeros(1, "int32"), [None])
        return *function(*inputs), nothing

    return forward


def _starting_again(function: Function, count: int) -> Function:
    return lambda *x: pull_back(function, x[:count], x[count + 1 :])


def _one_pass(function: Function, count: int, back: bool) -> Function:
    """A function of `count` inputs, in the form of a kernel's pass."""
    return _starting_again(function, count) if back else _saving_nothing(function)


@functools.cache
def _implementations(
    plain: Function, fast: Any, count: int, back: bool, specs: tuple, placement: str
) -> tuple[Callable, Any]:
    """What a graph calls for one pass, and the fast one, which must stay alive."""
    is_kernel = isinstance(fast, _Kernel)
    for_xla = is_kernel and fast.for_xla
    interface = {} if for_xla else {"api_implements": f"keras_caps_{uuid.uuid4().hex}"}

    def trace(function: Function, attributes: dict[str, str]) -> Any:
        traced = tf.function(
            lambda *x: tuple(function(*x)),
            autograph=False,
            experimental_attributes=attributes,
        )
        return traced.get_concrete_function(*specs)

    device = "GPU" if on_accelerator() and not is_kernel else "CPU"
    with tf.init_scope():
        with exporting():
            first = trace(_one_pass(plain, count, back), interface)
        if is_kernel:
            from keras_caps.backend import tensorflow_kernel as kernel

            run: Function = functools.partial(
                kernel.in_xla if for_xla else kernel.as_op, fast[back]
            )
            if for_xla:
                second = trace(run, {})
                return kernel.with_body(first, second), second
        else:
            function = with_xla(fast.function) if fast.compile_it else fast.function
            run = _one_pass(function, count, back)
        return first, trace(run, interface | {"api_preferred_device": device})


@functools.lru_cache(maxsize=32)
def _second_order(plain: Function, count: int) -> Callable:
    def gradient(*x: Tensor) -> Tensors:
        return pull_back(plain, x[:count], x[count:])

    # It is a graph, since forward mode pauses every tape that is started under it.
    return tf.function(functools.partial(pull_back, gradient), autograph=False)


def _in_process(plain: Function, fast: _Kernel | _Ops) -> Function:
    def run(back: bool, count: int, tensors: Tensors) -> Tensors:
        if tf.executing_eagerly():
            assert isinstance(fast, _Kernel)
            program = fast.backward if back else fast.forward
            outputs = map(tf.convert_to_tensor, program(*map(np.asarray, tensors)))
            return *tensors[: program.handed_on], *outputs
        shapes = [x.shape for x in tensors]
        if back:
            shapes[count] = [None]
        specs = tuple(map(tf.TensorSpec, shapes, (x.dtype for x in tensors)))
        # A strategy writes its replica's device into the functions.
        call, _ = _implementations(plain, fast, count, back, specs, tf.zeros(()).device)
        device = tf.device("CPU" if isinstance(fast, _Kernel) else "")
        # Under a tape the call would be to a copy, which has no other implementation.
        with record.stop_recording(), device:
            return call(*tensors)

    @tf.custom_gradient
    def forward(*inputs: Tensor) -> tuple[Tensors, Function]:
        count = len(inputs)
        *results, saved = run(False, count, inputs)

        @tf.custom_gradient
        def backward(*tensors: Tensor) -> tuple[Tensors, Function]:
            def gradient(*upstream: Tensor) -> Tensors:
                floats = *tensors[:count], *tensors[count + 1 :]
                found = _second_order(plain, count)(floats, upstream)
                return *found[:count], None, *found[count:]

            return run(True, count, tensors), gradient

        # The backward pass may be another graph, and gets copies that belong to it.
        return tuple(results), lambda *upstream: backward(
            *map(tf.identity, (*inputs, saved, *map(tf.convert_to_tensor, upstream)))
        )

    return lambda *inputs: tuple(forward(*inputs))


def fused(forward: Any, backward: Any, plain: Function) -> Function:
    return _in_process(plain, _Kernel(forward, backward, in_xla()))


def swapped(fast: Function, plain: Function, compile_it: bool) -> Function:
    swapping = _in_process(plain, _Ops(fast, compile_it))
    return lambda *x: (plain if in_forward_mode(x) else swapping)(*x)
