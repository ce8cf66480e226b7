"""The two ways in which a TensorFlow graph calls a kernel: as an op, and from XLA."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_caps.backend import Tensor, Tensors
from keras_caps.backend.native import compiler, program, tensorflow_op, xla
from keras_caps.backend.native.program import Program

_op_type = compiler.once(tensorflow_op.register)
_TYPES = {"float32": "f32", "int32": "i32"}


def as_op(kernel: Program, *inputs: Tensor) -> Tensors:
    graph = tf.compat.v1.get_default_graph()
    op = graph.create_op(_op_type(kernel), list(inputs))
    return *inputs[: kernel.handed_on], *op.outputs


@compiler.once
def _xla_module(kernel: Program, output_ranks: tuple[int, ...]) -> str:
    """StableHLO that calls the kernel on inputs of any sizes.

    After the inputs it takes an empty array for each output, of that output's shape
    and a last axis of 0. XLA knows those shapes when it compiles.
    """
    xla.register(tensorflow_op.library(), kernel)

    def tensor(rank: int, dtype: str, last: str = "") -> str:
        return f"tensor<{'?x' * rank}{last}{_TYPES[dtype]}>"

    def row_major(ranks: Sequence[int]) -> str:
        orders = (f"dense<{list(range(n))[::-1]}> : tensor<{n}xindex>" for n in ranks)
        return f"[{', '.join(orders)}]"

    inputs = {f"%x{i}": tensor(*kind) for i, kind in enumerate(kernel.inputs)}
    empties, shapes, lines = {}, {}, []
    for i, rank in enumerate(output_ranks):
        empties[f"%empty{i}"] = empty = tensor(rank, "float32", "0x")
        shapes[f"%shape{i}"] = shape = f"tensor<{rank}xi32>"
        for axis in range(rank):
            lines += [
                f"%n{i}_{axis} = stablehlo.get_dimension_size %empty{i}, dim = {axis}"
                f" : ({empty}) -> tensor<i32>",
                f"%size{i}_{axis} = stablehlo.reshape %n{i}_{axis}"
                " : (tensor<i32>) -> tensor<1xi32>",
            ]
        sizes = ", ".join(f"%size{i}_{axis}" for axis in range(rank))
        joined = (
            f"concatenate {sizes}, dim = 0 : ({', '.join(['tensor<1xi32>'] * rank)}) ->"
            if rank
            else "constant dense<> :"
        )
        lines.append(f"%shape{i} = stablehlo.{joined} {shape}")
    count, operands = len(output_ranks), inputs | shapes
    results = ", ".join(map(tensor, output_ranks, kernel.output_dtypes))
    parameters = ", ".join(f"{x}: {kind}" for x, kind in (inputs | empties).items())
    return f"""
module attributes {{jax.uses_shape_polymorphism = true}} {{
  func.func public @main({parameters}) -> ({results}) {{
    {" ".join(lines)}
    %y:{count} = stablehlo.custom_call @{kernel.name}({", ".join(operands)}) {{
      api_version = 4 : i32,
      backend_config = {{}},
      indices_of_shape_operands =
        dense<{list(range(len(inputs), len(operands)))}> : tensor<{count}xi64>,
      operand_layouts = {row_major([rank for rank, _ in kernel.inputs] + [1] * count)},
      result_layouts = {row_major(output_ranks)}
    }} : ({", ".join(operands.values())}) -> ({results})
    return {", ".join(f"%y#{i}" for i in range(count))} : {results}
  }}
}}"""


def in_xla(kernel: Program, *inputs: Tensor) -> Tensors:
    from tensorflow.compiler.tf2xla.python.xla import call_module

    def sizes(x: Tensor) -> tuple:
        found = tf.shape(x, "int64")
        return tuple(found[i] if n is None else n for i, n in enumerate(x.shape))

    shapes = kernel.output_shapes([sizes(x) for x in inputs])
    empties = [tf.zeros([tf.cast(n, "int64") for n in (*shape, 0)]) for shape in shapes]
    outputs = call_module(
        [*inputs, *empties],
        version=9,
        module=_xla_module(kernel, tuple(map(len, shapes))),
        Tout=kernel.output_dtypes,
        Sout=[[None] * len(shape) for shape in shapes],
        platforms=["CPU"],
    )
    return *inputs[: kernel.handed_on], *outputs


def with_body(plain: Any, fast: Any) -> Callable[..., Tensors]:
    """Makes the runtime run the concrete function `fast` where `plain` is called.

    Python's graphs, from which everything is saved, still get `plain`'s definition.
    """
    function = plain.inference_fn
    runtime, name = function._bound_context, function.name

    class Plain(type(function)):  # type: ignore[misc]
        # A graph copies these two, which are otherwise read from the runtime.
        _c_func, definition = function._c_func, function.definition

    options = function.function_type, function.children, function.call_options
    kept = Plain(name, runtime, *options, plain.graph)
    body = type(fast.function_def)()
    body.CopyFrom(fast.function_def)
    body.signature.name = name
    runtime.remove_function(name)
    runtime.add_function_def(body)
    return lambda *tensors: tuple(kept.call_flat(*tensors))


def probe(for_xla: bool) -> None:
    """Raises an error unless a graph calls a trial kernel. It runs eagerly."""

    def traced(function: Callable, **options: bool) -> Any:
        wrapped = tf.function(lambda x: function(x), autograph=False, **options)
        return wrapped.get_concrete_function(tf.TensorSpec([None], "int32"))

    def run(kernel: Program, x: np.ndarray) -> Tensors:
        if not for_xla:
            return traced(functools.partial(as_op, kernel))(tf.constant(x))
        fast = traced(functools.partial(in_xla, kernel))
        compiled = traced(with_body(traced(lambda x: (x,)), fast), jit_compile=True)
        if kernel.name in str(compiled.graph.as_graph_def()):
            raise RuntimeError("A saved graph would hold the kernel.")
        return compiled(tf.constant(x))

    with tf.device("CPU"):
        program.probe(run)
