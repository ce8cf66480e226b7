"""Sums over an example's children, and their scaling by factors made from the sums."""

import dataclasses
import math
from typing import Literal, TypeAlias

from keras import ops

from keras_caps import backend
from keras_caps.backend import Function, Tensor, Tensors
from keras_caps.ops import select, terms
from keras_caps.ops.axes import with_rank
from keras_caps.ops.vectors import pooled

# With `a` a child's activation and `v` its vector, there are always the sums `Σa`,
# `Σa²` and `Σa² mean(v²)`. `"together"` adds `mean((Σa v)²)`. `"by_type"` adds that for
# each type of a grid's children, summed over the types. `"so_far"` has the three up to
# each step of a series, for a causal convolution.
Sums: TypeAlias = Literal["three", "together", "by_type", "so_far"]


def _mean_square(x: Tensor) -> Tensor:
    # The gradient of `ops.mean` would divide a tensor as large as `x`.
    return ops.sum(ops.square(x), axis=-1) / x.shape[-1]


def _sums(kind: Sums, vectors: Tensor, activation: Tensor) -> Tensors:
    if kind == "so_far":
        squared = ops.square(activation)
        steps = activation, squared, squared * _mean_square(vectors)
        return tuple(ops.cumsum(ops.sum(x, -1, keepdims=True), axis=1) for x in steps)
    batch, *children = ops.shape(activation)
    sets = vectors.shape[1] if len(vectors.shape) > len(children) + 2 else 1
    count, dim = math.prod(children), vectors.shape[-1]
    flat = ops.reshape(vectors, (batch, sets, count, dim))
    weights = ops.reshape(activation, (batch, count))
    squared = ops.square(weights)
    each: Tensors = (
        weights,
        squared,
        ops.sum(_mean_square(flat), axis=1) * squared / sets,
    )
    if kind == "together":
        each += (_mean_square(pooled(ops.expand_dims(weights, 1), flat)) / sets,)
    elif kind == "by_type":
        weighted = vectors * ops.expand_dims(activation, -1)
        each += (_mean_square(ops.sum(weighted, tuple(range(1, len(children))))),)
    return tuple(ops.sum(x, axis=1, keepdims=True) for x in each)


@dataclasses.dataclass(frozen=True)
class Rescaling:
    """A function `(vectors, activation) -> (vectors, activation, *sizes)`.

    The vectors are poses `[batch, *grid, types, dim]`, or votes `[batch, parents,
    children, dim]`, whose means run over the parents too.

    Attributes:
        factors: Written with `ops.terms`. From the sums, each `[batch, 1]`, it gives
            the activations' factor, the vectors' factor, and the sizes.
        scales_vectors: If not, the activations take the vectors' factor too.
    """

    sums: Sums
    factors: Function
    scales_vectors: bool

    def __call__(self, vectors: Tensor, activation: Tensor) -> Tensors:
        sums = _sums(self.sums, vectors, activation)
        factor, vector_factor, *sizes = self.factors(*sums)
        if self.scales_vectors:
            vectors = vectors * with_rank(vector_factor, len(vectors.shape))
        else:
            factor = factor * vector_factor
        return vectors, activation * with_rank(factor, len(activation.shape)), *sizes

    @property
    def sum_count(self) -> int:
        return 3 + (self.sums in ("together", "by_type"))


def rescale(
    rescaling: Rescaling, vectors: Tensor, activation: Tensor, options: select.Options
) -> Tensors:
    """Applies `rescaling`, as one kernel where a kernel can run."""
    tensors = vectors, activation
    if rescaling.sums == "so_far" or not select.allows_kernel(options, tensors):
        return rescaling(*tensors)
    from keras_caps.ops.fused.moments import Backward, Forward

    formula, _ = terms.record(rescaling.factors, [(1,)] * rescaling.sum_count)
    pure = dataclasses.replace(rescaling, factors=formula)
    shapes = len(vectors.shape), len(activation.shape), int(vectors.shape[-1])
    passes = Forward(pure, *shapes), Backward(pure, *shapes)
    return tuple(backend.fused(*passes, pure)(*tensors))
