"""A kernel in JAX: a primitive that knows the plain function too.

It becomes a call to the kernel only when it is compiled for this process. Any other
transformation, and an export, gets the plain function.
"""

import concurrent.futures
import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from keras_caps.backend import Function, Tensor, Tensors
from keras_caps.backend.native import compiler, program, xla
from keras_caps.backend.native.program import Program

# Its parameters are `plain`; `kernel`, a program or None; the results' `types`; and,
# if it is linear in its last inputs, `transpose`: their number and the way back.
_either = Primitive("keras_caps_routing")
_either.multiple_results = True


@compiler.once
def _target(kernel: Program) -> str:
    handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(xla.handler(kernel))
    jax.ffi.register_ffi_target(kernel.name, jax.ffi.pycapsule(handler))
    return kernel.name


def _run(*inputs: Tensor, plain: Function, kernel: Program | None, **_: Any) -> list:
    if kernel is None:
        return list(plain(*inputs))
    device = jax.devices("cpu")[0] if jax.default_backend() != "cpu" else None
    outputs = (jax.device_put(x, device) for x in kernel(*map(np.asarray, inputs)))
    return [*inputs[: kernel.handed_on], *outputs]


def _foreign_call(kernel: Program, types: tuple, *inputs: Tensor) -> Tensors:
    outputs = [jax.ShapeDtypeStruct(*pair) for pair in types[kernel.handed_on :]]
    found = jax.ffi.ffi_call(_target(kernel), outputs)(*inputs)
    return *inputs[: kernel.handed_on], *found


def _lower(
    context: Any, *inputs: Any, plain: Function, kernel: Any, types: tuple, **_: Any
) -> Any:
    module, function = context.module_context, plain
    if (
        kernel is not None
        and tuple(module.platforms) == ("cpu",)
        and getattr(module.axis_context, "num_devices", None) == 1
        and not module.lowering_parameters.for_export
    ):
        function = functools.partial(_foreign_call, kernel, types)
    return mlir.lower_fun(function)(context, *inputs)


def _differentiate(
    inputs: Tensors, tangents: Tensors, plain: Function, **_: Any
) -> Any:
    tangents = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(lambda *x: list(plain(*x)), tuple(inputs), tangents)


def _batch(inputs: Tensors, axes: Sequence, plain: Function, **_: Any) -> Any:
    results = jax.vmap(plain, tuple(axes))(*inputs)
    return list(results), [0] * len(results)


def _transpose(upstream: Tensors, *inputs: Any, transpose: tuple, **_: Any) -> list:
    count, backward = transpose
    gradients = backward(*inputs[:-count], *map(ad.instantiate_zeros, upstream))
    pairs = zip(inputs[-count:], gradients, strict=True)
    wanted = [x if ad.is_undefined_primal(given) else None for given, x in pairs]
    return [None] * (len(inputs) - count) + wanted


_either.def_impl(_run)
_either.def_abstract_eval(lambda *_, types, **__: [ShapedArray(*x) for x in types])
mlir.register_lowering(_either, _lower)
ad.primitive_jvps[_either] = _differentiate
ad.primitive_transposes[_either] = _transpose
batching.primitive_batchers[_either] = _batch


def _bound(plain: Function, kernel: Any, types: Sequence, transpose: Any = None) -> Any:
    types = tuple((shape, np.dtype(dtype)) for shape, dtype in types)
    parameters = {"kernel": kernel, "types": types, "transpose": transpose}
    return functools.partial(_either.bind, plain=plain, **parameters)


@functools.lru_cache(maxsize=64)
def _for_shapes(
    forward: Program, backward: Program, plain: Function, shapes: tuple
) -> Function:
    outputs = program.checked_shapes(forward, shapes)
    types = [(shape, "float32") for shape in shapes[: forward.handed_on]]
    types += zip(outputs, forward.output_dtypes, strict=True)
    *results, saved = types
    count = len(shapes)

    def plain_forward(*inputs: Tensor) -> Tensors:
        return *plain(*inputs), jnp.zeros(*saved)

    def plain_backward(*x: Tensor) -> Tensors:
        return jax.vjp(plain, *x[:count])[1](x[count + 1 :])

    def plain_tangent(*x: Tensor) -> Tensors:
        # The gradient is transposed, since one written by hand has no forward mode.
        gradient = functools.partial(plain_backward, *x[: count + 1])
        return jax.vjp(gradient, *(jnp.zeros(*y) for y in results))[1](x[count + 1 :])

    run = _bound(plain_forward, forward, types)
    back = _bound(plain_backward, backward, [(shape, "float32") for shape in shapes])
    tangent = _bound(plain_tangent, None, results, (count, back))

    @jax.custom_jvp
    def routed(*inputs: Tensor) -> Tensors:
        return tuple(run(*inputs)[:-1])

    @routed.defjvp
    def _(inputs: Tensors, tangents: Tensors) -> tuple[Tensors, Tensors]:
        *results, saved = run(*inputs)
        return tuple(results), tuple(tangent(*inputs, saved, *tangents))

    return routed


def fused(forward: Program, backward: Program, plain: Function) -> Function:
    return lambda *x: _for_shapes(forward, backward, plain, tuple(y.shape for y in x))(
        *x
    )


def _is_mapped(x: Tensor) -> bool:
    while hasattr(x, "primal"):  # The tracers of a derivative wrap that of `vmap`.
        x = x.primal
    return hasattr(x, "batch_dim")


def obstacle(tensors: Tensors) -> str | None:
    if jax.sharding.get_abstract_mesh().manual_axes:
        return "`shard_map` or `pmap` maps the model over devices"
    return "`vmap` maps the model" if any(map(_is_mapped, tensors)) else None


def probe() -> None:
    """Raises an error unless a compiled function calls a trial kernel."""

    def run(kernel: Program, x: np.ndarray) -> Any:
        obstacle((x,))
        function = jax.jit(_bound(lambda x: (x,), kernel, [(x.shape, x.dtype)]))
        return function(jax.device_put(x, jax.devices("cpu")[0]))

    # Another thread is outside whatever is being traced.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        thread.submit(program.probe, run).result()
