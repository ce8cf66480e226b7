"""What a routing algorithm may ask of the votes, and three ways of answering.

Inside, the batch axis is last: votes are `[children, parents, dim, batch]`. Every
step is then a product or a sum over long, contiguous rows, and the transforms'
matrix products give that order without a transpose.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from keras import ops

from keras_caps.ops.backend import Function, Tensor, Tensors, map_blocks
from keras_caps.ops.transforms import VoteFunction, vote_shape

# Reduces `[children, batch]` by "max" or "sum" over the windows that share a child.
Peers = Callable[[Tensor, str], Tensor]


class Routed(NamedTuple):
    """The last two are functions, since they cost more than the routing itself."""

    pose: Tensor  # [parents, dim, batch]
    activation: Tensor  # [parents, batch]
    couplings: Callable[[], Tensor] | None = None  # [parents, children, batch]
    objective: Callable[[], Tensor] | None = None  # [iterations, batch]


def batch_last(x: Tensor, trailing: int) -> Tensor:
    """Folds all but the `trailing` axes into one, and puts it last."""
    shape = ops.shape(x)
    leading = len(shape) - trailing
    if leading != 1:
        x = ops.reshape(x, (math.prod(shape[:leading]), *shape[leading:]))
    return ops.transpose(x, (*range(1, trailing + 1), 0))


def batch_first(x: Tensor, leading: Sequence[int]) -> Tensor:
    """Undoes `batch_last`."""
    last = len(x.shape) - 1
    x = ops.transpose(x, (last, *range(last)))
    return x if len(leading) == 1 else ops.reshape(x, (*leading, *ops.shape(x)[1:]))


def cut_into_blocks(x: Tensor, size: int) -> Tensor:
    """Splits the first axis into `[blocks, size]`, padded with zeros."""
    count, *rest = ops.shape(x)
    blocks = (count + size - 1) // size
    if size > 1 and (not isinstance(count, int) or count % size):
        x = ops.pad(x, [(0, blocks * size - count)] + [(0, 0)] * len(rest))
    return ops.reshape(x, (blocks, size, *rest))


class Votes:
    """Votes that are held whole.

    Args:
        values: `[children, parents, dim, batch]`.
        activation: `[children, batch]`.
        peers: For a convolution, where a child's couplings span several windows.
    """

    def __init__(
        self, values: Tensor, activation: Tensor, peers: Peers | None = None
    ) -> None:
        self._values = values
        self.activation = activation
        self.peers = peers
        self.parents = ops.shape(values)[1]

    def values(self) -> Tensor:
        return self._values

    def summarise(self, summary: Function, *shared: Tensor) -> Tensors:
        """`summary(values, activation, *shared)` of each block of children, stacked."""
        return tuple(x[None] for x in summary(self.values(), self.activation, *shared))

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

    def _attend(self, values: Tensor, activation: Tensor, query: Tensor) -> Tensor:
        return self.couple(ops.sum(values * query, axis=2) * activation[:, None])

    def _pool(self, values: Tensor, activation: Tensor, *query: Tensor) -> Tensors:
        if query:
            share = self._attend(values, activation, *query) * activation[:, None]
        else:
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
        self.parents, _ = vote_shape(weights)
        self._vote = vote
        self._inputs = (pose, *weights)
        self._blocks = [
            cut_into_blocks(x, block_size) for x in (activation, pose, *weights)
        ]

    def values(self) -> Tensor:
        return self._vote(*self._inputs)

    def summarise(self, summary: Function, *shared: Tensor) -> Tensors:
        def of_block(activation: Tensor, *rest: Tensor) -> Tensors:
            split = len(self._inputs)
            return summary(self._vote(*rest[:split]), activation, *rest[split:])

        return map_blocks(of_block, self._blocks, shared)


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
            total = ops.einsum(
                "mk,mb->kb",
                ops.reshape(self._kernel, (rows, parents * dim)),
                ops.reshape(even, (rows, batch)),
            )
            return ops.reshape(total, (parents, dim, batch))
        if self._block_size is None:
            return self._fold(*self._operands, query)[0]
        return ops.sum(map_blocks(self._fold, self._operands, [query])[0], axis=0)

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
        wanted = ops.reshape(kernel @ query, (self.parents, *ops.shape(pose)))
        return self.couple(ops.sum(wanted * pose, axis=2), axis=0)

    def _fold(self, pose: Tensor, kernel: Tensor, query: Tensor) -> Tensors:
        children, child_dim, batch = ops.shape(pose)
        folded = self._couple(pose, kernel, query)[:, :, None] * pose
        folded = ops.reshape(folded, (self.parents, children * child_dim, batch))
        return (ops.einsum("pmo,pmb->pob", kernel, folded),)


def held_votes(
    votes: Tensor, activation: Tensor | None = None, peers: Peers | None = None
) -> Votes:
    """From the public `[..., parents, children, dim]` and `[..., children]`."""
    values = ops.swapaxes(batch_last(votes, 3), 0, 1)
    if activation is None:
        return Votes(values, ops.ones_like(values[:, 0, 0]), peers)
    return Votes(values, batch_last(activation, 1), peers)


def public_results(
    routed: Routed,
    leading: Sequence[int],
    dtype: str,
    *,
    couplings: bool = False,
    objective: bool = False,
) -> Tensors:
    results = [routed.pose, routed.activation]
    for wanted, compute in (couplings, routed.couplings), (objective, routed.objective):
        if wanted and compute:
            results.append(compute())
    return tuple(ops.cast(batch_first(x, leading), dtype) for x in results)


def relative_entropy(couplings: Tensor, reference: Tensor) -> Tensor:
    """`sum c * log(c / reference)` for each example, with `0 log 0 = 0`."""

    def log(x: Tensor) -> Tensor:
        return ops.log(ops.where(x > 1e-30, x, ops.full_like(x, 1e-30)))

    return ops.sum(couplings * (log(couplings) - log(reference)), axis=(0, 1))
