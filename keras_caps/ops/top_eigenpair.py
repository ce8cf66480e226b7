"""The top eigenvector of Gram matrices, and its share of their trace.

Stock decompositions find every eigenvector, and their gradients divide by the gap
between every pair of eigenvalues. The top vector `x` needs only the gaps to the
first: `dx = (lambda - G)^+ dG x`. Both solvers here use that, and cap the inverse
at about 1000 / lambda, so that the gradient is finite at a tie too.

Both return `[..., dim + 1]`: the vector, of either sign, and then the share.
"""

from collections.abc import Callable

from keras import ops

from keras_caps.ops.backend import Tensor

# G^512, applied three times: at s2 / s1 = 0.99 that leaves 4e-14 of the second
# vector, and the gradient's series of 1,024 terms is within 1e-9.
_SQUARINGS = 9
# The top eigenvalue is at least 1 / dim of the trace, and its 8th power still fits.
_RESCALE_EVERY = 3
_SMALLEST_GAP = 2.0 ** -(_SQUARINGS + 1)
_SMALLEST_TRACE = 1e-30

Gradient = Callable[..., Tensor]


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return ops.sum(a * b, axis=-1, keepdims=True)


def _apply(matrix: Tensor, vector: Tensor) -> Tensor:
    return (matrix @ vector[..., None])[..., 0]


def _identity(matrix: Tensor) -> Tensor:
    return ops.eye(ops.shape(matrix)[-1], dtype=matrix.dtype)


def _diagonal(matrix: Tensor) -> Tensor:
    return ops.sum(matrix * _identity(matrix), axis=-1)


def trace(matrix: Tensor) -> Tensor:
    return ops.sum(_diagonal(matrix), axis=-1, keepdims=True)


def _inverse(x: Tensor) -> Tensor:
    """`1 / x`, but 0 for a matrix that has vanished."""
    return ops.where(x < _SMALLEST_TRACE, ops.zeros_like(x), 1 / x)


def _upstream(args: tuple[Tensor, ...], upstream: Tensor | None) -> Tensor:
    # Keras passes it by position, except on PyTorch.
    return args[0] if upstream is None else upstream


@ops.custom_gradient
def gram_matrix(votes: Tensor) -> tuple[Tensor, Gradient]:
    """`V' V`, whose backward pass is one matrix product where autodiff makes two."""

    def gradient(*args: Tensor, upstream: Tensor | None = None) -> Tensor:
        upstream = _upstream(args, upstream)
        return votes @ (upstream + ops.swapaxes(upstream, -1, -2))

    return ops.einsum("...ni,...nj->...ij", votes, votes), gradient


def _gram_gradient(
    upstream: Tensor,
    vector: Tensor,
    share: Tensor,
    scale: Tensor,
    solve: Callable[[Tensor], Tensor],
) -> Tensor:
    """`solve` applies `(1 - G / lambda)^-1` to what is orthogonal to `vector`."""

    def orthogonal(x: Tensor) -> Tensor:
        return x - vector * _dot(x, vector)

    of_vector, of_share = upstream[..., :-1], upstream[..., -1:]
    turn = orthogonal(solve(orthogonal(of_vector))) * _inverse(share)
    gradient = (turn + of_share * vector)[..., None] * vector[..., None, :]
    gradient = gradient - (of_share * share)[..., None] * _identity(gradient)
    return gradient * scale[..., None]


@ops.custom_gradient
def by_squaring(gram: Tensor) -> tuple[Tensor, Gradient]:
    scale = _inverse(trace(gram))
    powers, rescalings = [gram * scale[..., None]], []
    for count in range(1, _SQUARINGS + 1):
        power, rescaling = powers[-1] @ powers[-1], 1.0
        if count % _RESCALE_EVERY == 0:
            rescaling = _inverse(trace(power))
            power = power * rescaling[..., None]
        powers.append(power)
        rescalings.append(rescaling)

    # Any fixed start can be orthogonal to the answer. The largest column cannot.
    column = ops.argmax(_diagonal(power), axis=-1)
    vector = ops.cast(column[..., None] == ops.arange(ops.shape(gram)[-1]), gram.dtype)
    for _ in range(3):
        vector = _apply(power, vector)
    vector = vector * ops.sqrt(_inverse(_dot(vector, vector)))
    share = _dot(vector, _apply(powers[0], vector))

    def solve(x: Tensor) -> Tensor:
        # 1 / (1 - q) = (1 + q)(1 + q^2)(1 + q^4)..., from the powers already made.
        top = share
        for power, rescaling in zip(powers, [*rescalings, 1.0], strict=True):
            x = x + _apply(power, x) * _inverse(top)
            top = top * top * rescaling
        return x

    def gradient(*args: Tensor, upstream: Tensor | None = None) -> Tensor:
        return _gram_gradient(_upstream(args, upstream), vector, share, scale, solve)

    return ops.concatenate([vector, share], axis=-1), gradient


def by_svd(votes: Tensor) -> Tensor:
    return _by_svd(gram_matrix(votes), ops.stop_gradient(votes))


@ops.custom_gradient
def _by_svd(gram: Tensor, votes: Tensor) -> tuple[Tensor, Gradient]:
    # A NaN would fail the whole batch. It returns through `scale`.
    finite = ops.where(ops.isfinite(votes), votes, ops.zeros_like(votes))
    _, singular, rows = ops.svd(finite, full_matrices=False)
    total = trace(gram)
    scale = _inverse(total)
    shares = singular * singular * scale
    share = shares[..., :1]
    vector = rows[..., 0, :] * total * scale

    def solve(x: Tensor) -> Tensor:
        gaps = ops.relu(1 - shares * _inverse(share) - _SMALLEST_GAP) + _SMALLEST_GAP
        # With fewer children than dimensions, the missing rows have a gap of 1.
        extra = _apply(rows, x) * (1 / gaps - 1)
        return x + _apply(ops.swapaxes(rows, -1, -2), extra)

    def gradient(*args: Tensor, upstream: Tensor | None = None) -> Tensor:
        upstream = _upstream(args, upstream)
        of_gram = _gram_gradient(upstream, vector, share, scale, solve)
        return of_gram, ops.zeros_like(votes)

    return ops.concatenate([vector, share], axis=-1), gradient
