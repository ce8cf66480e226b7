"""JAX."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import numpy as jnp

from keras_caps.backend import Function, Tensor, Tensors, cores, native

einsum = jnp.einsum
amax = jnp.max


def on_accelerator(x: Tensor = None) -> bool:
    if x is not None and has_values(x):
        return any(device.platform != "cpu" for device in jnp.asarray(x).devices())
    # A traced value has no device yet. `keras.device` sets this default.
    device = jax.config.jax_default_device or jax.default_backend()
    return bool(getattr(device, "platform", device) != "cpu")


def thread_count() -> int:
    return cores.usable("PJRT_NPROC", "NPROC")


def in_graph() -> bool:
    return False


def compiler_reads_python() -> bool:
    return False


def has_values(x: Tensor) -> bool:
    try:
        x.addressable_data(0)
    except (AttributeError, jax.errors.ConcretizationTypeError):
        return not isinstance(x, jax.Array)
    return True


def widens_products(x: Tensor) -> bool:
    return False


def precisely(product: Callable, a: Tensor, b: Tensor) -> Tensor:
    with jax.default_matmul_precision("highest"):
        return product(a, b)


def custom_gradient(function: Callable) -> Callable:
    def call(*inputs: Tensor) -> Tensor:
        # Under `shard_map`, a gradient varies over the devices if any input does, and
        # must have its input's type. Adding these zeros makes every input vary.
        if len(inputs) > 1 and not all(map(has_values, inputs)):
            zero = sum(jnp.zeros_like(x, shape=()) for x in inputs)
            inputs = tuple(x + zero for x in inputs)
        return jax.custom_gradient(function)(*inputs)

    return call


compiled = functools.lru_cache(maxsize=32)(jax.jit)
recomputed = jax.checkpoint


def map_blocks(
    function: Function, blocked: Sequence[Tensor], shared: Sequence[Tensor]
) -> Tensors:
    step = jax.checkpoint(function, prevent_cse=False)
    return jax.lax.map(lambda block: step(*block, *shared), tuple(blocked))


@functools.cache
def _setup_obstacle() -> str | None:
    if reason := native.obstacle():
        return reason
    try:
        from keras_caps.backend import jax_kernel

        jax_kernel.probe()
    except Exception as error:  # It uses names and structures that JAX may change.
        return f"this JAX cannot call a kernel ({error})"
    return None


def kernel_obstacle(tensors: Tensors) -> str | None:
    if jax.device_count("cpu") > 1 and not all(map(has_values, tensors)):
        return "the batch may be spread over devices"
    if not all(isinstance(size, int) for x in tensors for size in x.shape):
        return "a size is symbolic"
    if reason := _setup_obstacle():
        return reason
    from keras_caps.backend import jax_kernel

    return jax_kernel.obstacle(tensors)


def fused(forward: Any, backward: Any, plain: Function) -> Function:
    from keras_caps.backend import jax_kernel
    from keras_caps.backend.native import threads

    threads.use(thread_count())
    return jax_kernel.fused(forward, backward, plain)
