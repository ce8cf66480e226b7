"""The top eigenvector of Gram matrices, and its share of their trace.

Stock decompositions find every eigenvector, and their gradients divide by the gap
between every pair of eigenvalues. The top vector `x` needs only the gaps to the
first: `dx = (lambda - G)^+ dG x`. Both solvers here give a way to apply that inverse,
capped at about 1000 / lambda so that the gradient is finite at a tie too.
"""

from collections.abc import Callable
from typing import NamedTuple

from keras import ops

from keras_caps.backend import Tensor
from keras_caps.ops.vectors import agreement, first_maximum, matmul

# Nine squarings give G^512, which is applied three times. At s2 / s1 = 0.99 that leaves
# 4e-14 of the second vector, and the gradient's series is within 1e-9.
SQUARINGS = 9
# The top eigenvalue is at least 1 / dim of the trace, so three squarings in a row do
# not underflow.
_RESCALE_EVERY = 3
_SMALLEST_GAP = 2.0 ** -(SQUARINGS + 1)
SMALLEST_TRACE = 1e-30


class Eigenpair(NamedTuple):
    vector: Tensor  # [..., dim], of either sign
    share: Tensor  # [..., 1]: the eigenvalue over the trace
    scale: Tensor  # [..., 1]: one over the trace
    solve: Callable[[Tensor], Tensor]  # (1 - G / lambda)^-1, off the vector

    def turn(self, upstream: Tensor) -> Tensor:
        """How the vector's gradient turns it: `(share - G * scale)^+ upstream`."""
        solved = self.solve(orthogonal(upstream, self.vector))
        return orthogonal(solved, self.vector) * inverse(self.share)

    def gram_gradient(self, grad_vector: Tensor, grad_share: Tensor) -> Tensor:
        left = (self.turn(grad_vector) + grad_share * self.vector) * self.scale
        identity = ops.eye(ops.shape(left)[-1], dtype=left.dtype)
        shrink = (grad_share * self.share * self.scale)[..., None] * identity
        return left[..., None] * self.vector[..., None, :] - shrink


def dot(a: Tensor, b: Tensor) -> Tensor:
    return ops.sum(a * b, axis=-1, keepdims=True)


def orthogonal(x: Tensor, unit: Tensor) -> Tensor:
    return x - unit * dot(x, unit)


def inverse(x: Tensor) -> Tensor:
    """`1 / x`, but 0 for a matrix that has vanished."""
    # Nothing is divided by zero: ONNX makes a `where` a sum, in which infinity is NaN.
    vanished = ops.cast(x < SMALLEST_TRACE, x.dtype)
    return (1 - vanished) / (x + vanished)


def normalized(x: Tensor) -> Tensor:
    squared = dot(x, x)
    vanished = ops.cast(squared < SMALLEST_TRACE, x.dtype)
    return x * ((1 - vanished) * ops.rsqrt(squared + vanished))


def _diagonal(matrix: Tensor) -> Tensor:
    *leading, _, dim = ops.shape(matrix)
    return ops.reshape(matrix, (*leading, dim * dim))[..., :: dim + 1]


def trace(matrix: Tensor) -> Tensor:
    return ops.sum(_diagonal(matrix), axis=-1, keepdims=True)


def by_squaring(gram: Tensor) -> Eigenpair:
    scale = inverse(trace(gram))
    powers, rescalings = [gram * scale[..., None]], []
    for count in range(1, SQUARINGS + 1):
        power, rescaling = matmul(powers[-1], powers[-1]), 1.0
        if count % _RESCALE_EVERY == 0:
            rescaling = inverse(trace(power))
            power = power * rescaling[..., None]
        powers.append(power)
        rescalings.append(rescaling)

    # Any fixed start can be orthogonal to the answer. The largest column cannot.
    vector = first_maximum(_diagonal(power))
    for _ in range(3):
        vector = agreement(power, vector)
    vector = normalized(vector)
    share = dot(vector, agreement(powers[0], vector))

    def solve(x: Tensor) -> Tensor:
        # 1 / (1 - q) = (1 + q)(1 + q^2)(1 + q^4)..., from the powers already made.
        top = share
        for power, rescaling in zip(powers, [*rescalings, 1.0], strict=True):
            x = x + agreement(power, x) * inverse(top)
            top = top * top * rescaling
        return x

    return Eigenpair(vector, share, scale, solve)


def by_svd(votes: Tensor) -> Eigenpair:
    """The top eigenpair of `votes' votes`, for votes `[..., children, dim]`."""
    # The SVD would fail for the whole batch on one NaN, so `scale` passes that on.
    finite = ops.where(ops.isfinite(votes), votes, ops.zeros_like(votes))
    _, singular, rows = ops.svd(finite, full_matrices=False)
    energy = ops.sum(votes * votes, axis=(-1, -2))[..., None]
    scale = inverse(energy)
    whole = energy * scale  # 1, but 0 for zero votes and NaN for infinite ones
    shares = singular * singular * scale * whole
    share = shares[..., :1]

    def solve(x: Tensor) -> Tensor:
        gaps = ops.relu(1 - shares * inverse(share) - _SMALLEST_GAP) + _SMALLEST_GAP
        # With fewer children than dimensions, the missing rows have a gap of 1.
        extra = agreement(rows, x) * (1 / gaps - 1)
        return x + agreement(ops.swapaxes(rows, -1, -2), extra)

    return Eigenpair(rows[..., 0, :] * whole, share, scale, solve)
