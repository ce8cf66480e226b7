"""Lengths and directions that stay finite, with their gradients, at zero."""

import functools
import operator

import keras
from keras import ops

from keras_caps import backend
from keras_caps.backend import Tensor

# Below this, the gradient of a direction would overflow float32.
SMALLEST_SQUARED_LENGTH = 1e-22


def routing_dtype(dtype: str) -> str:
    """Half precision overflows on squared lengths, so routing never uses it."""
    wide = keras.backend.standardize_dtype(dtype) == "float64"
    return "float64" if wide else "float32"


def widen(x: Tensor) -> tuple[Tensor, str]:
    """`x` in its routing dtype, and the dtype to give the results."""
    x = ops.convert_to_tensor(x)
    dtype = keras.backend.standardize_dtype(x.dtype)
    wide = routing_dtype(dtype)
    return ops.cast(x, wide), dtype if "float" in dtype else wide


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """At full precision on a GPU too, which a solver or a cold softmax needs."""
    return backend.precisely(operator.matmul, a, b)


def einsum(subscripts: str, a: Tensor, b: Tensor) -> Tensor:
    """At full precision, as `matmul`."""
    return backend.precisely(functools.partial(backend.einsum, subscripts), a, b)


def pooled(shares: Tensor, votes: Tensor) -> Tensor:
    """`einsum("...n,...nd->...d")`, as a product that converters keep as one op."""
    if backend.widens_products(votes):  # A sum is exact too, and stays in float32.
        return ops.sum(ops.expand_dims(shares, -1) * votes, axis=-2)
    return ops.squeeze(matmul(ops.expand_dims(shares, -2), votes), -2)


def agreement(votes: Tensor, vector: Tensor) -> Tensor:
    """`einsum("...nd,...d->...n")`, as a product that converters keep as one op."""
    if backend.widens_products(votes):
        return ops.sum(votes * ops.expand_dims(vector, -2), axis=-1)
    return ops.squeeze(matmul(votes, ops.expand_dims(vector, -1)), -1)


def gram(matrices: Tensor) -> Tensor:
    """`[..., rows, dim]` to `[..., dim, dim]`. Its gradient is one product, not two."""

    @backend.custom_gradient
    def product(x: Tensor) -> tuple:
        return einsum("...ni,...nj->...ij", x, x), lambda upstream: (
            matmul(x, upstream + ops.swapaxes(upstream, -1, -2)),
        )

    return product(matrices)


def inverse_root(squared: Tensor) -> Tensor:
    """One over a length, from its square, and zero for a zero vector."""
    vanished = ops.cast(squared < SMALLEST_SQUARED_LENGTH, squared.dtype)
    return ops.rsqrt(squared + vanished) * (1 - vanished)


def direction_and_length(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Both keep `axis`, and both are zero for a zero vector."""
    squared = ops.sum(x * x, axis=axis, keepdims=True)
    inverse = inverse_root(squared)
    return x * inverse, squared * inverse


def squashed_length(length: Tensor) -> Tensor:
    return length * length / (1 + length * length)


def saturated_length(length: Tensor) -> Tensor:
    """`1 - exp(-length)`, exact near 0 too. `expm1` does not convert to LiteRT."""
    half = ops.tanh(length / 2)
    return 2 * half / (1 + half)


def squash(x: Tensor) -> Tensor:
    """Shrinks vectors to a length below 1: `|x|^2 / (1 + |x|^2) * x / |x|`.

    Args:
        x: Vectors, `[..., dim]`.

    Returns:
        A tensor like `x`. A zero vector stays zero, with a finite gradient.

    Example:

    >>> keras_caps.ops.squash(np.ones((2, 8), "float32")).shape[-1]
    8
    """
    x, dtype = widen(x)
    direction, length = direction_and_length(x, -1)
    return ops.cast(direction * squashed_length(length), dtype)


def first_maximum(x: Tensor) -> Tensor:
    """One-hot along the last axis. `ops.argmax` does not convert to ONNX or LiteRT."""
    is_top = ops.cast(x >= ops.max(x, axis=-1, keepdims=True), x.dtype)
    return is_top * ops.cast(ops.cumsum(is_top, axis=-1) < 1.5, x.dtype)
