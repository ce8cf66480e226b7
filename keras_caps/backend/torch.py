"""PyTorch. A kernel runs on ordinary tensors, and the plain function on all others."""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from keras_caps.backend import Function, Host, Tensor, Tensors


@functools.cache
def on_accelerator() -> bool:
    return bool(torch.cuda.is_available())


thread_count = torch.get_num_threads
compiled = functools.lru_cache(maxsize=32)(torch.compile)


def in_graph() -> bool:
    return False


def has_values(x: Tensor) -> bool:
    return not (
        torch.compiler.is_compiling()
        or x.is_meta
        or torch._C._functorch.is_batchedtensor(x)
    )


def precisely(product: Callable, a: Tensor, b: Tensor) -> Tensor:
    # Some of Keras's ops narrow float64, so the two may differ.
    dtype = torch.promote_types(a.dtype, b.dtype)
    # The switch is global, and the backward pass would not see it turned for a while.
    if on_accelerator() and torch.get_float32_matmul_precision() != "highest":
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


def _holds_numbers(x: Tensor) -> bool:
    try:
        x.detach().numpy()
    except (RuntimeError, TypeError):
        return False
    return forward_ad.unpack_dual(x).tangent is None


def wins_on_few(x: Tensor, large: bool) -> bool:
    return large


def kernel_obstacle(tensors: Tensors) -> str | None:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return "PyTorch traces the model"
    if torch._C._are_functorch_transforms_active():
        return "`torch.func` transforms the model"
    if not all(map(_holds_numbers, tensors)):
        return "a tensor is not an ordinary one on the CPU"
    return None


def _on_host(function: Callable, tensors: Tensors) -> Tensors:
    return tuple(
        map(torch.from_numpy, function(*(x.detach().numpy() for x in tensors)))
    )


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, host: Host, plain: Function, *inputs: Tensor) -> Tensors:
        *results, kept = _on_host(host.forward, inputs)
        context.host, context.plain = host, plain
        context.save_for_backward(*inputs, kept)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> Tensors:
        *inputs, kept = context.saved_tensors
        goes_on = torch.is_grad_enabled()
        if not goes_on and kernel_obstacle(upstream) is None:
            return (
                None,
                None,
                *_on_host(context.host.backward, (*inputs, kept, *upstream)),
            )
        with torch.enable_grad():
            # Views, so that a tensor passed twice gets each gradient once.
            own = [x.view_as(x) if x.requires_grad else x.detach() for x in inputs]
            results = context.plain(*(x.requires_grad_() for x in own))
        live = [
            pair
            for pair in zip(results, upstream, strict=True)
            if pair[0].requires_grad
        ]
        results, upstream = zip(*live, strict=True)
        options = {"create_graph": goes_on, "materialize_grads": True}
        return None, None, *torch.autograd.grad(results, own, upstream, **options)


def fused(host: Host, plain: Function) -> Function:
    return functools.partial(_Fused.apply, host, plain)
