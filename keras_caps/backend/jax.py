"""JAX.

A kernel is a primitive that knows the plain function too. It becomes the kernel only
when it is compiled for this process, and any other transformation gets the plain one.
"""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from keras_caps.backend import Function, Host, Tensor, Tensors, cores


@functools.cache
def on_accelerator() -> bool:
    return bool(jax.default_backend() != "cpu")


def thread_count() -> int:
    return cores.usable("PJRT_NPROC", "NPROC")


def in_graph() -> bool:
    return False


def has_values(x: Tensor) -> bool:
    return not isinstance(x, jax.core.Tracer)


def precisely(product: Callable, a: Tensor, b: Tensor) -> Tensor:
    with jax.default_matmul_precision("highest"):
        return product(a, b)


custom_gradient = jax.custom_gradient
compiled = functools.lru_cache(maxsize=32)(jax.jit)
recomputed = jax.checkpoint


def map_blocks(
    function: Function, blocked: Sequence[Tensor], shared: Sequence[Tensor]
) -> Tensors:
    step = jax.checkpoint(function, prevent_cse=False)
    return jax.lax.map(lambda block: step(*block, *shared), tuple(blocked))


def wins_on_few(x: Tensor, large: bool) -> bool:
    return not has_values(x)


def kernel_obstacle(tensors: Tensors) -> str | None:
    if jax.device_count() > 1 and not all(map(has_values, tensors)):
        return "the batch may be spread over devices"
    if not importlib.util.find_spec("jax.experimental.buffer_callback"):
        return "this JAX is too old to call one"
    if not all(isinstance(size, int) for x in tensors for size in x.shape):
        return "a size is symbolic"
    return None


# Its parameters: `plain`; `host`, or None; the results' `shapes`; and if it is linear
# in its last inputs, `transpose`, which is their number and the function to go back.
_either = Primitive("keras_caps_routing")
_either.multiple_results = True


@_either.def_impl
def _run(*inputs: Tensor, plain: Function, host: Callable | None, **_: Any) -> list:
    if host is None:
        return list(plain(*inputs))
    return [jax.device_put(x) for x in host(*map(np.asarray, inputs))]


@_either.def_abstract_eval
def _types(*inputs: Any, shapes: tuple, **_: Any) -> list:
    return [jax.core.ShapedArray(shape, np.float32) for shape in shapes]


def _lower(
    context: Any, *inputs: Any, plain: Function, host: Any, shapes: tuple, **_: Any
) -> Any:
    def call_back(*inputs: Tensor) -> Tensors:
        from jax.experimental.buffer_callback import buffer_callback

        def fill(_: Any, results: Sequence[Any], *buffers: Any) -> None:
            host(*map(np.asarray, buffers), out=[np.asarray(x) for x in results])

        types = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
        return buffer_callback(fill, types)(*inputs)

    module = context.module_context
    runs_here = (
        host is not None
        and tuple(module.platforms) == ("cpu",)
        and getattr(module.axis_context, "num_devices", None) == 1
        and not module.lowering_parameters.for_export
    )
    return mlir.lower_fun(call_back if runs_here else plain)(context, *inputs)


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


mlir.register_lowering(_either, _lower)
ad.primitive_jvps[_either] = _differentiate
ad.primitive_transposes[_either] = _transpose
batching.primitive_batchers[_either] = _batch


@functools.lru_cache(maxsize=64)
def _for_shapes(host: Host, plain: Function, shapes: tuple) -> Function:
    *result_shapes, kept_shape = all_shapes = tuple(host.shapes(*shapes))
    count = len(shapes)

    def plain_forward(*inputs: Tensor) -> Tensors:
        return *plain(*inputs), jnp.zeros(kept_shape, np.float32)

    def plain_backward(*x: Tensor) -> Tensors:
        return jax.vjp(plain, *x[:count])[1](x[count + 1 :])

    def plain_tangent(*x: Tensor) -> Tensors:
        # By transposing the gradient, which may be one by hand.
        upstream = [jnp.zeros(shape, np.float32) for shape in result_shapes]
        gradient = functools.partial(plain_backward, *x[: count + 1])
        return jax.vjp(gradient, *upstream)[1](x[count + 1 :])

    def bound(
        plain: Function, host: Any, shapes: Sequence, transpose: Any = None
    ) -> Any:
        parameters = {"host": host, "shapes": tuple(shapes), "transpose": transpose}
        return functools.partial(_either.bind, plain=plain, **parameters)

    forward = bound(plain_forward, host.forward, all_shapes)
    backward = bound(plain_backward, host.backward, shapes)
    tangent = bound(plain_tangent, None, result_shapes, (count, backward))

    @jax.custom_jvp
    def routed(*inputs: Tensor) -> Tensors:
        return tuple(forward(*inputs)[:-1])

    @routed.defjvp
    def _(inputs: Tensors, tangents: Tensors) -> tuple[Tensors, Tensors]:
        *results, kept = forward(*inputs)
        return tuple(results), tuple(tangent(*inputs, kept, *tangents))

    return routed


def fused(host: Host, plain: Function) -> Function:
    return lambda *x: _for_shapes(host, plain, tuple(y.shape for y in x))(*x)
