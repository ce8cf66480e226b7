"""PyTorch. A kernel runs on ordinary tensors, and the plain function on all others."""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import keras
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from keras_caps.backend import Function, Tensor, Tensors, cores, native

# Keras's own `einsum` would narrow float64.
einsum = torch.einsum
compiled = functools.lru_cache(maxsize=32)(torch.compile)


def on_accelerator(x: Tensor = None) -> bool:
    x = keras.ops.zeros(()) if x is None else x
    return x.device.type not in ("cpu", "meta")


def thread_count() -> int:
    return cores.within_quota(torch.get_num_threads())


def in_graph() -> bool:
    return False


def has_values(x: Tensor) -> bool:
    if torch.compiler.is_compiling() or x.is_meta:
        return False
    try:
        return not torch._C._functorch.is_batchedtensor(x)
    except AttributeError:
        return _is_ordinary(x)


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


def _is_ordinary(x: Tensor) -> bool:
    """Whether it is only numbers in the CPU's memory, which no transform wraps."""
    try:
        x.detach().numpy()
    except (RuntimeError, TypeError):
        return False
    return forward_ad.unpack_dual(x).tangent is None


def kernel_obstacle(tensors: Tensors) -> str | None:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return "PyTorch traces the model"
    try:
        if torch._C._are_functorch_transforms_active():
            return "`torch.func` transforms the model"
    except AttributeError:
        return "this PyTorch cannot say whether `torch.func` transforms the model"
    if not all(map(_is_ordinary, tensors)):
        return "a tensor is not an ordinary one on the CPU"
    return native.obstacle()


def _run(program: Callable, tensors: Tensors) -> Tensors:
    return tuple(map(torch.from_numpy, program(*(x.detach().numpy() for x in tensors))))


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, functions: tuple, *inputs: Tensor) -> Tensors:
        forward, context.backward_kernel, context.plain = functions
        *results, saved = _run(forward, inputs)
        context.save_for_backward(*inputs, saved)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> Tensors:
        *inputs, saved = context.saved_tensors
        is_differentiated = torch.is_grad_enabled()
        if not is_differentiated and kernel_obstacle(upstream) is None:
            return None, *_run(context.backward_kernel, (*inputs, saved, *upstream))
        with torch.enable_grad():
            # With views, a tensor that is passed twice gets each gradient once.
            own = [x.view_as(x) if x.requires_grad else x.detach() for x in inputs]
            results = context.plain(*(x.requires_grad_() for x in own))
        pairs = zip(results, upstream, strict=True)
        results, upstream = zip(*(x for x in pairs if x[0].requires_grad), strict=True)
        options = {"create_graph": is_differentiated, "materialize_grads": True}
        return None, *torch.autograd.grad(results, own, upstream, **options)


def fused(forward: Any, backward: Any, plain: Function) -> Function:
    return functools.partial(_Fused.apply, (forward, backward, plain))
