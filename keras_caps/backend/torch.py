"""PyTorch."""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import keras
import torch
from torch.utils.checkpoint import checkpoint

from keras_caps.backend import Function, Tensor, Tensors, cores, native

# Keras's own `einsum` would narrow float64.
einsum = torch.einsum
amax = torch.amax
compiled = functools.lru_cache(maxsize=32)(torch.compile)


def on_accelerator(x: Tensor = None) -> bool:
    x = keras.ops.zeros(()) if x is None else x
    return x.device.type not in ("cpu", "meta")


def thread_count() -> int:
    return cores.within_quota(torch.get_num_threads())


def in_graph() -> bool:
    return False


def compiler_reads_python() -> bool:
    return torch.compiler.is_compiling()


def has_values(x: Tensor) -> bool:
    if torch.compiler.is_compiling() or x.is_meta:
        return False
    return torch.func.debug_unwrap(x) is x  # No transform of `torch.func` wraps it.


def widens_products(x: Tensor) -> bool:
    if x.device.type != "cuda":
        return False
    settings = torch.backends.cuda.matmul
    # Reading the older switch raises an error once the newer one has been set.
    if hasattr(settings, "fp32_precision"):
        return bool(settings.fp32_precision == "tf32")
    return bool(settings.allow_tf32)


def precisely(product: Callable, a: Tensor, b: Tensor) -> Tensor:
    # Some of Keras's ops narrow float64, so the two dtypes may differ.
    dtype = torch.promote_types(a.dtype, b.dtype)
    # The switch is global, so turning it for a while would miss the backward pass.
    if widens_products(a):
        return product(a.double(), b.double()).to(dtype)
    return product(a.to(dtype), b.to(dtype))


class _ByHand(torch.autograd.Function):
    """Keras's own version gives wrong second derivatives, and fails in `torch.func`.

    The gradient that `forward` made holds tensors with no history, so it only serves a
    backward pass that is not itself differentiated. Any other makes it again.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(call: SimpleNamespace, *inputs: Tensor) -> Tensor:
        result, gradient = call.function(*inputs)
        call.gradient = gradient if all(map(has_values, inputs)) else None
        return result

    @staticmethod
    def setup_context(context: Any, arguments: tuple, result: Tensor) -> None:
        context.call = arguments[0]
        context.save_for_backward(*arguments[1:])
        context.save_for_forward(*arguments[1:])

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> Tensors:
        gradient = context.call.gradient
        if gradient is None or torch.is_grad_enabled():
            _, gradient = context.call.function(*context.saved_tensors)
        return None, *gradient(upstream)

    @staticmethod
    def jvp(context: Any, _: None, *tangents: Tensor) -> Tensor:
        # The gradient is linear, so forward mode is its transpose.
        result, gradient = context.call.function(*context.saved_tensors)
        return torch.func.vjp(gradient, result)[1](tangents)[0]


def custom_gradient(function: Callable) -> Callable:
    return lambda *inputs: _ByHand.apply(SimpleNamespace(function=function), *inputs)


def recomputed(function: Function) -> Function:
    return functools.partial(checkpoint, function, use_reentrant=False)


def map_blocks(
    function: Function, blocked: Sequence[Tensor], shared: Sequence[Tensor]
) -> Tensors:
    blocks = zip(*map(torch.unbind, blocked), strict=True)
    results = [recomputed(function)(*block, *shared) for block in blocks]
    return tuple(torch.stack(parts) for parts in zip(*results, strict=True))


@functools.cache
def _setup_obstacle() -> str | None:
    if reason := native.obstacle():
        return reason
    try:
        from keras_caps.backend import torch_kernel

        torch_kernel.probe()
    except (ImportError, AttributeError) as error:  # PyTorch may move a private name.
        return f"this PyTorch cannot call a kernel ({error})"
    return None


@torch.compiler.assume_constant_result
def _constant_setup_obstacle() -> str | None:
    return _setup_obstacle()


def kernel_obstacle(tensors: Tensors) -> str | None:
    if reason := _constant_setup_obstacle():
        return reason
    from keras_caps.backend import torch_kernel

    return torch_kernel.obstacle(tensors)


def fused(forward: Any, backward: Any, plain: Function) -> Function:
    from keras_caps.backend import torch_kernel

    return torch_kernel.fused(forward, backward, plain)
