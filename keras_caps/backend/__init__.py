"""Everything that differs between TensorFlow, JAX and PyTorch, a file each.

The names of the file that Keras has chosen are names of this package:

- `on_accelerator(x)`: whether ops on the tensor run on a GPU or the like. With no
  tensor, whether they do by default.
- `thread_count()`: how many threads a kernel may use.
- `in_graph()`: whether this is traced into a graph that no compiler sees whole, and
  that may be saved. Only such a backend has `swapped`, `assert_all` and
  `quantises_activations`.
- `compiler_reads_python()`: whether `torch.compile` is tracing this code.
- `has_values(x)`: whether the tensor's numbers can be read now.
- `einsum`, and `precisely(product, a, b)`: a matrix product that no GPU rounds to
  TensorFloat-32. `widens_products(x)` says whether that takes float64, which is slow.
- `amax`: `keras.ops.max` refuses an empty batch, and breaks `torch.compile`'s graph.
- `custom_gradient(function)`: `function` gives one tensor, and a function from that
  tensor's gradient to a tuple of the inputs'. Higher derivatives go through both.
- `compiled(function)`, for a pure and hashable function.
- `recomputed(function)`: the backward pass runs it again, and stores none of it.
- `map_blocks(function, blocked, shared)`: stacks `function(*block, *shared)` over the
  first axis of `blocked`, with one block alive at a time in both passes. `function`
  must not close over tensors.
- `kernel_obstacle(tensors)`: why no kernel can run on them, or None.
- `fused(forward, backward, plain)`: `plain`, computed by those two programs wherever
  that is safe. `ops.fused.passes` describes them.

Only this package uses a framework's private names. If one has moved, the portable path
runs.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeAlias

import keras

Tensor: TypeAlias = Any
Tensors: TypeAlias = tuple[Tensor, ...]
Function: TypeAlias = Callable[..., Tensors]

_BACKENDS = ("tensorflow", "jax", "torch")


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
    if name.startswith("_") or name.startswith((*_BACKENDS, "cores", "native")):
        raise AttributeError(name)
    return getattr(_chosen(), name)
