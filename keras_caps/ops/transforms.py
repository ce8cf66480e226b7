"""Poses `[children, child_dim, batch]` to votes `[children, parents, dim, batch]`.

Every weight has the children as its first axis, so that it can be cut into blocks.
The first weight ends in the axes `[parents, dim]`.
"""

import dataclasses
from collections.abc import Callable, Sequence

from keras import ops

from keras_caps.ops.backend import Tensor
from keras_caps.ops.vectors import inverse_root

VoteFunction = Callable[..., Tensor]


def vote_shape(weights: Sequence[Tensor]) -> tuple[int, int]:
    parents, dim = weights[0].shape[-2:]
    return parents, dim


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


def unit_frobenius(kernel: Tensor) -> Tensor:
    """Divides the matrix of each child and parent by its Frobenius norm."""
    squared = ops.sum(ops.sum(kernel * kernel, axis=1, keepdims=True), 3, keepdims=True)
    return kernel * inverse_root(squared)
