"""The built-in transforms, as pure functions of their weights.

Every weight's first axis is the children, or 1 if they share it. The functions here
are the portable path's: from poses `[children, child_dim, batch]` and a weight for each
child, to votes `[children, parents, dim, batch]`.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import ClassVar

from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.ops.vectors import inverse_root

VoteFunction = Callable[..., Tensor]


def linear_votes(pose: Tensor, kernel: Tensor) -> Tensor:
    """`kernel` is `[children, child_dim, parents, dim]`."""
    children, child_dim, parents, dim = ops.shape(kernel)
    flat = ops.reshape(kernel, (children, child_dim, parents * dim))
    votes = ops.einsum("nik,nib->nkb", flat, pose)
    return ops.reshape(votes, (children, parents, dim, ops.shape(pose)[-1]))


def residual_votes(
    pose: Tensor,
    output_bias: Tensor,
    output_kernel: Tensor,
    hidden_bias: Tensor,
    hidden_kernel: Tensor,
    shortcut_kernel: Tensor | None = None,
) -> Tensor:
    hidden = ops.relu(linear_votes(pose, hidden_kernel) + hidden_bias[..., None])
    change = ops.einsum("npho,nphb->npob", output_kernel, hidden)
    if shortcut_kernel is None:
        shortcut = pose[:, None]
    else:
        shortcut = linear_votes(pose, shortcut_kernel)
    return shortcut + change + output_bias[..., None]


@dataclasses.dataclass(frozen=True)
class Shifted:
    """Adds the last weight, `[children, dim]`, to each child's votes."""

    vote: VoteFunction

    def __call__(self, pose: Tensor, *weights: Tensor) -> Tensor:
        return self.vote(pose, *weights[:-1]) + weights[-1][:, None, :, None]


def _inverse_norms(kernel: Tensor) -> Tensor:
    squared = ops.sum(ops.sum(kernel * kernel, axis=1, keepdims=True), 3, keepdims=True)
    return inverse_root(squared)


def unit_frobenius(kernel: Tensor) -> Tensor:
    """Divides the matrix of each child and parent by its Frobenius norm."""
    return kernel * _inverse_norms(kernel)


def _by_child(rows: Tensor, kernel: Tensor) -> Tensor:
    """`[children, rows, child_dim]` to `[children, rows, parents * size]`."""
    # This is a plain product, since converters make a dozen ops of an `einsum`.
    return rows @ ops.reshape(kernel, (*kernel.shape[:2], -1))


def _times(pose: Tensor, kernel: Tensor) -> Tensor:
    """`[batch, children, child_dim]` to `[batch, parents, children, size]`."""
    if kernel.shape[0] > 1:
        children, _, parents, size = kernel.shape
        votes = _by_child(ops.swapaxes(pose, 0, 1), kernel)
        votes = ops.reshape(votes, (children, -1, parents, size))
        return ops.transpose(votes, (1, 2, 0, 3))
    return ops.einsum("bni,ipo->bpno", pose, kernel[0])


@dataclasses.dataclass(frozen=True)
class Linear:
    """Its one weight is `[children, child_dim, parents, dim]`."""

    normalize: bool = False
    is_linear: ClassVar[bool] = True

    def vote_shape(self, shapes: Sequence[Sequence[int]]) -> tuple[int, int]:
        """The parents and the size of a vote, from the weights' shapes."""
        return shapes[0][-2], shapes[0][-1]

    def prepared(self, weights: Tensors) -> tuple[VoteFunction, Tensors]:
        """The portable function, and the weights as it takes them."""
        return linear_votes, tuple(
            map(unit_frobenius, weights)
        ) if self.normalize else weights

    def votes(self, pose: Tensor, weights: Tensors) -> Tensor:
        """`[batch, children, child_dim]` to `[batch, parents, children, dim]`."""
        (kernel,), batch = weights, pose.shape[0]
        if self.normalize and isinstance(batch, int) and batch < kernel.shape[1]:
            # Dividing the votes is cheaper, since there are fewer of them than weights.
            return _times(pose, kernel) * ops.transpose(
                _inverse_norms(kernel), (1, 2, 0, 3)
            )
        return _times(pose, *self.prepared(weights)[1])


class Matrix(Linear):
    """Its one weight is `[children, side, parents, side]`."""

    def vote_shape(self, shapes: Sequence[Sequence[int]]) -> tuple[int, int]:
        return shapes[0][-2], shapes[0][-1] ** 2

    def prepared(self, weights: Tensors) -> tuple[VoteFunction, Tensors]:
        vote, (kernel,) = super().prepared(weights)
        # The matrix becomes a block-diagonal linear map. That is more arithmetic, but
        # one large product is much faster than many of 4x4.
        rows, side, parents, _ = kernel.shape
        identity = ops.eye(side, dtype=kernel.dtype)
        blocks = identity[:, None, None, :, None] * kernel[:, None, :, :, None]
        return vote, (ops.reshape(blocks, (rows, side**2, parents, side**2)),)

    def votes(self, pose: Tensor, weights: Tensors) -> Tensor:
        _, (kernel,) = super().prepared(weights)
        rows, side, parents, _ = kernel.shape
        batch, children, dim = ops.shape(pose)
        if rows > 1:
            # Each transpose moves one axis: ONNX Runtime is ten times slower at more.
            pose = ops.reshape(ops.swapaxes(pose, 0, 1), (rows, -1, side))
            votes = ops.reshape(_by_child(pose, kernel), (-1, side, parents, side))
            votes = ops.reshape(ops.swapaxes(votes, 1, 2), (rows, -1, dim))
            votes = ops.swapaxes(votes, 0, 1)
        else:
            votes = _times(ops.reshape(pose, (batch, children * side, side)), kernel)
        return ops.reshape(votes, (batch, parents, children, dim))


class Residual(Linear):
    """Its weights are those of `residual_votes`. It has no norm to divide by."""

    is_linear = False

    def prepared(self, weights: Tensors) -> tuple[VoteFunction, Tensors]:
        return residual_votes, weights

    def votes(self, pose: Tensor, weights: Tensors) -> Tensor:
        output_bias, output_kernel, hidden_bias, hidden_kernel, *learned = weights
        hidden = ops.relu(_times(pose, hidden_kernel) + ops.swapaxes(hidden_bias, 0, 1))
        if output_kernel.shape[0] > 1:
            change = ops.einsum("bpnh,npho->bpno", hidden, output_kernel)
        else:
            change = ops.einsum("bpnh,pho->bpno", hidden, output_kernel[0])
        shortcut = _times(pose, *learned) if learned else ops.expand_dims(pose, 1)
        return shortcut + change + ops.swapaxes(output_bias, 0, 1)
