"""Everything that differs between TensorFlow, JAX and PyTorch, a file each.

The names of the file that Keras has chosen are names of this package:

- `on_accelerator()` and `thread_count()`.
- `in_graph()`: whether this is traced into a graph that no compiler sees whole, and
  that may be saved. Only such a backend has `swapped`, `assert_all` and
  `quantises_activations`.
- `has_values(x)`: whether the tensor's numbers can be read now.
- `precisely(product, a, b)`: a matrix product that no GPU rounds to TensorFloat-32.
- `custom_gradient(function)`: `function` gives one tensor, and a function from that
  tensor's gradient to a tuple of the inputs'. Higher derivatives go through both.
- `compiled(function)`, for a pure and hashable function.
- `recomputed(function)`: the backward pass runs it again, and stores none of it.
- `map_blocks(function, blocked, shared)`: stacks `function(*block, *shared)` over the
  first axis of `blocked`, with one block alive at a time in both passes. `function`
  must not close over tensors.
- `kernel_obstacle(tensors)`: why no kernel can run on them, or None.
- `wins_on_few(x, large)`: whether its own ops beat a kernel on an example or two.
- `fused(host, plain)`: `plain`, computed by `host` wherever that is safe.
"""

import functools
import importlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeAlias

import keras

Tensor: TypeAlias = Any
Tensors: TypeAlias = tuple[Tensor, ...]
Function: TypeAlias = Callable[..., Tensors]

_BACKENDS = ("tensorflow", "jax", "torch")


class Host(Hashable, Protocol):
    """A function and its gradient on NumPy arrays, as in `ops.fused.call`."""

    def shapes(self, *shapes: tuple[int, ...]) -> list[tuple[int, ...]]: ...

    def forward(self, *inputs: Any, out: Any = None) -> Sequence[Any]: ...

    def backward(self, *arrays: Any, out: Any = None) -> Sequence[Any]: ...


@functools.cache
def _chosen() -> Any:
    name = keras.backend.backend()
    if name not in _BACKENDS:
        raise ValueError(
            f"Routing expects one of the Keras backends {_BACKENDS}. "
            f"Received: KERAS_BACKEND={name}"
        )
    return importlib.import_module(f"{__name__}.{name}")


def __getattr__(name: str) -> Any:
    if name.startswith("_") or name in (*_BACKENDS, "cores"):
        raise AttributeError(name)
    return getattr(_chosen(), name)
