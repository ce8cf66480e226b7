"""A kernel in PyTorch: the op `keras_caps::run`, inside an autograd function.

An op takes no Python objects, so it is given a program's name. `torch.compile` keeps
the op in its graphs. An export, `vmap` and forward mode get the plain function.

What a forward pass saves, its one array of integers, has a size that is too intricate
for the compiler's symbolic shapes. So PyTorch sees only its first entry, and the rest
stays in the tensor's storage. If that tensor is copied, the backward pass routes again.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch._C import _functorch
from torch.autograd import forward_ad

from keras_caps import backend
from keras_caps.backend import Function, Tensor, Tensors
from keras_caps.backend.native import threads
from keras_caps.backend.native.program import Program

_programs: dict[str, Program] = {}
# By the name of a forward pass: its backward pass, and the plain function.
_gradients: dict[str, tuple[Program, Function]] = {}


def _to_array(x: Tensor) -> np.ndarray:
    if x.dtype == torch.int32:
        x = x.new_empty(0).set_(x.untyped_storage())
    return x.numpy(force=True)


def _from_array(array: np.ndarray) -> Tensor:
    x = torch.from_numpy(array)
    return x[:1] if x.dtype == torch.int32 else x


def _run(name: str, inputs: Sequence[Tensor]) -> list[Tensor]:
    threads.use(backend.thread_count())
    return list(map(_from_array, _programs[name](*map(_to_array, inputs))))


def _empty_results(name: str, inputs: Sequence[Tensor]) -> list[Tensor]:
    kernel, like = _programs[name], inputs[0]
    floats = map(like.new_empty, kernel.float_shapes([tuple(x.shape) for x in inputs]))
    saves = "int32" in kernel.output_dtypes
    return [*floats, *[like.new_empty(1, dtype=torch.int32)] * saves]


torch.library.define("keras_caps::run", "(str name, Tensor[] inputs) -> Tensor[]")
torch.library.impl("keras_caps::run", "cpu", _run)
torch.library.register_fake("keras_caps::run", _empty_results)


def _register(forward: Program, backward: Program, plain: Function) -> str:
    name = forward.name
    _programs[name], _gradients[name] = forward, (backward, plain)
    return name


def _taken_apart(value: Any) -> tuple:
    """Nested dataclasses and tuples, as pairs of a class and its contents."""
    if dataclasses.is_dataclass(value):
        parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif isinstance(value, tuple):
        parts = list(value)
    else:
        return None, value
    return type(value), tuple(_taken_apart(part) for part in parts)


def _put_together(kind: Any, contents: Any) -> Any:
    if kind is None:
        return contents
    parts = [_put_together(*part) for part in contents]
    return tuple(parts) if kind is tuple else kind(*parts)


@torch.compiler.assume_constant_result
def _register_from_trace(pieces: tuple) -> str:
    """`torch.compile` only simulates the objects that traced code makes."""
    return _register(*_put_together(*pieces))


@torch.compiler.assume_constant_result
def _register_backward(forward_name: str) -> str:
    """This compiles the backward pass, which a model that only predicts never needs."""
    backward, _ = _gradients[forward_name]
    _programs[name := backward.name] = backward
    return name


@torch.compiler.assume_constant_result
def _handed_on(name: str) -> int:
    return _programs[name].handed_on


def _pull_back(function: Function, inputs: Tensors, upstream: Tensors) -> Tensors:
    return torch.func.vjp(function, *inputs)[1](tuple(upstream))


class _Forward(torch.autograd.Function):
    """Its last result is what the forward pass leaves for the backward pass."""

    @staticmethod
    def forward(name: str, *inputs: Tensor) -> Tensors:
        handed_on = [x.view_as(x) for x in inputs[: _handed_on(name)]]
        return *handed_on, *torch.ops.keras_caps.run(name, inputs)

    @staticmethod
    def setup_context(context: Any, arguments: tuple, results: Tensors) -> None:
        context.name, *inputs = arguments
        context.save_for_backward(*inputs, results[-1])
        context.mark_non_differentiable(results[-1])

    @staticmethod
    def backward(context: Any, *given: Tensor) -> Tensors:
        (*inputs, saved), upstream = context.saved_tensors, given[:-1]
        if obstacle(upstream):  # A Jacobian may map the backward pass alone.
            return None, *_pull_back(_gradients[context.name][1], (*inputs,), upstream)
        arguments = *inputs, saved, *upstream
        run = _Backward.apply if torch.is_grad_enabled() else _Backward.forward
        return None, *run(context.name, len(inputs), *arguments)


class _Backward(torch.autograd.Function):
    """The backward pass for `count` inputs. Its own gradient is the plain one's."""

    @staticmethod
    def forward(name: str, count: int, *tensors: Tensor) -> Tensors:
        return tuple(torch.ops.keras_caps.run(_register_backward(name), tensors))

    @staticmethod
    def setup_context(context: Any, arguments: tuple, results: Tensors) -> None:
        context.name, context.count, *tensors = arguments
        del tensors[context.count]
        context.save_for_backward(*tensors)

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> Tensors:
        count, (_, plain) = context.count, _gradients[context.name]

        def gradient(*x: Tensor) -> Tensors:
            return _pull_back(plain, x[:count], x[count:])

        found = _pull_back(gradient, context.saved_tensors, upstream)
        return None, None, *found[:count], None, *found[count:]


def fused(forward: Program, backward: Program, plain: Function) -> Function:
    if torch.compiler.is_compiling():
        name = _register_from_trace(_taken_apart((forward, backward, plain)))
    else:
        name = _register(forward, backward, plain)
    return lambda *inputs: _Forward.apply(name, *inputs)[:-1]


@torch.compiler.assume_constant_result
def _transform_obstacle(is_compiled: bool) -> str | None:
    kinds = [x.key() for x in _functorch.get_interpreter_stack() or ()]
    if any(kind != _functorch.TransformType.Grad for kind in kinds):
        return "`torch.func` maps the model, or differentiates it in forward mode"
    if kinds and is_compiled:  # The compiler would drop `_Backward`'s own gradient.
        return "`torch.compile` traces a transform of `torch.func`"
    return None


def _is_ordinary(x: Tensor) -> bool:
    if not x.is_cpu or forward_ad.unpack_dual(x).tangent is not None:
        return False
    if torch.compiler.is_compiling():
        return True
    is_mapped = _functorch.is_legacy_batchedtensor(x)
    return type(x) in (torch.Tensor, torch.nn.Parameter) and not is_mapped


def obstacle(tensors: Tensors) -> str | None:
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        return "PyTorch exports the model"
    if reason := _transform_obstacle(torch.compiler.is_compiling()):
        return reason
    if not all(map(_is_ordinary, tensors)):
        return "a tensor is not an ordinary one on the CPU"
    return None


def probe() -> None:
    """Raises an error if a name that this module needs has moved."""
    obstacle((torch.zeros(1, device="cpu"),))
