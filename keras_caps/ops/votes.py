"""What an algorithm's portable path may ask of the votes, and the ways of answering.

Inside, the batch axis is last: votes are `[children, parents, dim, batch]`. Every
step is then a product or a sum over long, contiguous rows, and the transforms'
matrix products give that order without a transpose.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from keras import ops

from keras_caps import backend
from keras_caps.backend import Function, Tensor, Tensors
from keras_caps.ops.axes import batch_first, batch_last, cut_into_blocks
from keras_caps.ops.transforms import VoteFunction
from keras_caps.ops.vectors import einsum, gram, matmul

# Reduces `[children, batch]` by "max" or "sum" over the windows that share a child.
Peers = Callable[[Tensor, str], Tensor]


class Routed(NamedTuple):
    """A routing's results. The last two are functions, which cost only if called."""

    pose: Tensor  # [parents, dim, batch]
    activation: Tensor  # [parents, batch]
    couplings: Callable[[], Tensor] | None = None  # [parents, children, batch]
    objective: Callable[[], Tensor] | None = None  # [iterations, batch]


def _weighed(values: Tensor, activation: Tensor, couplings: Tensor) -> Tensor:
    return ops.sum(values * (couplings * activation[:, None])[:, :, None], axis=0)


def _as_matrices(values: Tensor, activation: Tensor) -> Tensor:
    """The weighted votes, `[parents, batch, children, dim]`."""
    return ops.transpose(values * activation[:, None, None], (1, 3, 0, 2))


def _gram_and_sum(matrices: Tensor) -> Tensors:
    return gram(matrices), ops.sum(ops.stop_gradient(matrices), axis=-2)


class Votes:
    """Votes that are held whole.

    Args:
        values: `[children, parents, dim, batch]`.
        activation: `[children, batch]`.
        peers: For a convolution, where a child's couplings span several windows.
        pose: What the votes were made from, `[children, child_dim, batch]`.
    """

    def __init__(
        self, values: Tensor, activation: Tensor, peers: Peers | None, pose: Tensor
    ) -> None:
        self._values, self._pose = values, pose
        self.activation = activation
        self.peers = peers
        self.parents = ops.shape(values)[1]
        self.matrix_shape = values.shape[0], values.shape[2]  # children, dim

    def values(self) -> Tensor:
        return self._values

    def children(self) -> Tensors:
        """Their poses and activations."""
        return self._pose, self.activation

    def summarise(self, summary: Function, *shared: Tensor) -> Tensors:
        """`summary(values, activation, *shared)` of each block of children, stacked."""
        return tuple(x[None] for x in summary(self.values(), self.activation, *shared))

    def map_matrices(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Applies `function` to each parent's weighted votes, `[..., children, dim]`.

        It gives a vector for each, and the result is `[parents, batch, size]`.
        """
        return function(_as_matrices(self.values(), self.activation))

    def map_grams(self, function: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """As `map_matrices`, for a function of their Gram matrix and their sum.

        No gradient goes through the sum.
        """
        return self.map_matrices(lambda x: function(*_gram_and_sum(x)))

    def over_windows(self, x: Tensor, reduction: str) -> Tensor:
        return self.peers(x, reduction) if self.peers else x

    def couple(self, logits: Tensor, axis: int = 1) -> Tensor:
        """Softmax over all the parents of a child, which lie along `axis`."""
        top = self.over_windows(ops.max(ops.stop_gradient(logits), axis=axis), "max")
        weights = ops.exp(logits - ops.expand_dims(top, axis))
        total = self.over_windows(ops.sum(weights, axis=axis), "sum")
        return weights * ops.expand_dims(1 / total, axis)

    def spread_evenly(self, activation: Tensor) -> Tensor:
        """The activation that each parent gets under uniform couplings."""
        if self.peers:
            activation = activation / self.peers(ops.ones_like(activation), "sum")
        return activation / ops.cast(self.parents, activation.dtype)

    def couplings(self, query: Tensor) -> Tensor:
        """`softmax(<activation * vote, query>)`, as `[parents, children, batch]`."""
        couplings = self._attend(self.values(), self.activation, query)
        return ops.swapaxes(couplings, 0, 1)

    def pool(self, query: Tensor | None) -> Tensor:
        """The sum over children of `couplings(query) * activation * vote`.

        The result is `[parents, dim, batch]`, as is `query`. None stands for zero.
        """
        shared = () if query is None else (query,)
        return ops.sum(self.summarise(self._pool, *shared)[0], axis=0)

    def weigh(self, couplings: Tensor) -> Tensor:
        """As `pool`, with these couplings, `[parents, children, batch or 1]`."""
        return _weighed(self.values(), self.activation, ops.swapaxes(couplings, 0, 1))

    def _attend(self, values: Tensor, activation: Tensor, query: Tensor) -> Tensor:
        return self.couple(ops.sum(values * query, axis=2) * activation[:, None])

    def _pool(self, values: Tensor, activation: Tensor, *query: Tensor) -> Tensors:
        if query:
            couplings = self._attend(values, activation, *query)
            return (_weighed(values, activation, couplings),)
        share = self.spread_evenly(activation)[:, None]
        return (ops.sum(values * share[:, :, None], axis=0),)


class StreamedVotes(Votes):
    """Votes that are made a block of children at a time, whenever they are needed.

    A block fits the processor's cache, so making it again is cheaper than fetching
    it from memory. Padding children have activation 0.
    """

    def __init__(
        self,
        vote: VoteFunction,
        pose: Tensor,
        activation: Tensor,
        weights: Sequence[Tensor],
        block_size: int,
    ) -> None:
        self.activation = activation
        self.peers = None
        self.parents = weights[0].shape[-2]
        self.matrix_shape = pose.shape[0], weights[0].shape[-1]
        self._vote = vote
        self._inputs = (pose, *weights)
        self._blocks = [
            cut_into_blocks(x, block_size) for x in (activation, pose, *weights)
        ]

    def values(self) -> Tensor:
        return self._vote(*self._inputs)

    def summarise(self, summary: Function, *shared: Tensor) -> Tensors:
        def block_summary(activation: Tensor, *rest: Tensor) -> Tensors:
            split = len(self._inputs)
            return summary(self._vote(*rest[:split]), activation, *rest[split:])

        return backend.map_blocks(block_summary, self._blocks, shared)

    def map_grams(self, function: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        blocks = self.summarise(lambda *x: _gram_and_sum(_as_matrices(*x)))
        return function(*(ops.sum(x, axis=0) for x in blocks))


class FoldedVotes(Votes):
    """Linear votes, pooled without ever being made.

    `<W u, q> = <u, W' q>` and `sum c W u = W (c u)`, so both halves of an iteration
    are one large matrix product for each parent.
    """

    def __init__(
        self,
        pose: Tensor,
        activation: Tensor,
        kernel: Tensor,
        peers: Peers | None,
        block_size: int | None,
    ) -> None:
        self.activation = activation
        self.peers = peers
        self.parents = kernel.shape[2]
        self._pose = pose
        self._weighted = pose * activation[:, None]
        self._kernel = kernel
        self._block_size = block_size

    def couplings(self, query: Tensor) -> Tensor:
        return self._couple(self._weighted, self._by_parent(self._kernel), query)

    def pool(self, query: Tensor | None) -> Tensor:
        if query is None:
            children, child_dim, parents, dim = ops.shape(self._kernel)
            rows, batch = children * child_dim, ops.shape(self._pose)[-1]
            even = self._pose * self.spread_evenly(self.activation)[:, None]
            total = einsum(
                "mk,mb->kb",
                ops.reshape(self._kernel, (rows, parents * dim)),
                ops.reshape(even, (rows, batch)),
            )
            return ops.reshape(total, (parents, dim, batch))
        if self._block_size is None:
            return self._pool_folded(*self._operands, query)[0]
        blocks = backend.map_blocks(self._pool_folded, self._operands, [query])
        return ops.sum(blocks[0], axis=0)

    def weigh(self, couplings: Tensor) -> Tensor:
        if self._block_size is None:
            return self._fold(*self._operands, couplings)[0]
        own = cut_into_blocks(ops.swapaxes(couplings, 0, 1), self._block_size)
        operands = *self._operands, ops.swapaxes(own, 1, 2)
        return ops.sum(backend.map_blocks(self._fold, operands, ())[0], axis=0)

    @functools.cached_property
    def _operands(self) -> tuple[Tensor, Tensor]:
        pose, kernel = self._weighted, self._kernel
        if self._block_size is not None:
            pose = cut_into_blocks(pose, self._block_size)
            kernel = cut_into_blocks(kernel, self._block_size)
        return pose, self._by_parent(kernel)

    @staticmethod
    def _by_parent(kernel: Tensor) -> Tensor:
        """`[..., parents, children * child_dim, dim]`."""
        *blocks, children, child_dim, parents, dim = ops.shape(kernel)
        kernel = ops.reshape(kernel, (*blocks, children * child_dim, parents, dim))
        return ops.swapaxes(kernel, -3, -2)

    def _couple(self, pose: Tensor, kernel: Tensor, query: Tensor) -> Tensor:
        wanted = ops.reshape(matmul(kernel, query), (self.parents, *ops.shape(pose)))
        return self.couple(ops.sum(wanted * pose, axis=2), axis=0)

    def _pool_folded(self, pose: Tensor, kernel: Tensor, query: Tensor) -> Tensors:
        return self._fold(pose, kernel, self._couple(pose, kernel, query))

    def _fold(self, pose: Tensor, kernel: Tensor, couplings: Tensor) -> Tensors:
        children, child_dim, batch = ops.shape(pose)
        folded = couplings[:, :, None] * pose
        folded = ops.reshape(folded, (self.parents, children * child_dim, batch))
        return (einsum("pmo,pmb->pob", kernel, folded),)


class SharedVotes(Votes):
    """Linear votes of one matrix a parent, which is applied to the query and the sum.

    No votes are made, so the children keep the batch as their first axis.
    """

    def __init__(self, pose: Tensor, activation: Tensor, kernel: Tensor) -> None:
        self.peers = None
        self.parents = kernel.shape[2]
        self._pose = pose  # [batch, children, child_dim]
        self._activation = ops.expand_dims(activation, 1)
        self._kernel = ops.swapaxes(kernel[0], 0, 1)  # [parents, child_dim, dim]

    def children(self) -> Tensors:
        return batch_last(self._pose), batch_last(self._activation[:, 0])

    def _couple(self, query: Tensor) -> Tensor:
        wanted = ops.transpose(matmul(self._kernel, query), (2, 0, 1))
        agreement = matmul(wanted, ops.swapaxes(self._pose, 1, 2))
        return ops.softmax(agreement * self._activation, axis=1)

    def couplings(self, query: Tensor) -> Tensor:
        return batch_last(self._couple(query))

    def pool(self, query: Tensor | None) -> Tensor:
        return self._fold(1 / self.parents if query is None else self._couple(query))

    def weigh(self, couplings: Tensor) -> Tensor:
        return self._fold(batch_first(couplings))

    def _fold(self, couplings: Tensor) -> Tensor:
        folded = batch_last(matmul(self._activation * couplings, self._pose))
        return matmul(ops.swapaxes(self._kernel, 1, 2), folded)


class GivenVotes(Votes):
    """Votes `[rows, parents, children, dim]`, reordered only if that is asked for."""

    def __init__(self, votes: Tensor, activation: Tensor, peers: Peers | None) -> None:
        self._given, self._given_activation = votes, activation
        self.activation = batch_last(activation)
        self.peers = peers
        self.parents = ops.shape(votes)[1]
        self.matrix_shape = votes.shape[2], votes.shape[3]

    @functools.cached_property
    def _reordered(self) -> Tensor:
        return ops.transpose(self._given, (2, 1, 3, 0))

    def values(self) -> Tensor:
        return self._reordered

    def map_matrices(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        activation = ops.expand_dims(ops.expand_dims(self._given_activation, 1), -1)
        return ops.swapaxes(function(self._given * activation), 0, 1)


def relative_entropy(couplings: Tensor, reference: Tensor) -> Tensor:
    """`sum c * log(c / reference)` for each example, with `0 log 0 = 0`."""

    def log(x: Tensor) -> Tensor:
        return ops.log(ops.where(x > 1e-30, x, ops.full_like(x, 1e-30)))

    return ops.sum(couplings * (log(couplings) - log(reference)), axis=(0, 1))
