"""Joins a transform to a routing algorithm, by the fastest route for the shapes."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

from keras import ops

from keras_caps.ops import backend
from keras_caps.ops.backend import Tensor, Tensors
from keras_caps.ops.transforms import VoteFunction, linear_votes, vote_shape
from keras_caps.ops.votes import (
    FoldedVotes,
    Peers,
    Routed,
    StreamedVotes,
    Votes,
    batch_last,
    cut_into_blocks,
    held_votes,
    public_results,
)
from keras_caps.ops.windows import Window

# Numbers in one block. On a CPU a block should stay in the cache; an accelerator
# wants large kernels, and blocks only bound its memory.
CPU_BLOCK = 200_000
ACCELERATOR_BLOCK = 2**26
# Up to this many blocks, looping and recomputing cost more than they save.
MOST_BLOCKS_HELD = 10
# A block's sums are kept, and grow with the batch. Ever smaller blocks would make
# them grow with its square.
FEWEST_CHILDREN_IN_BLOCK = 16
# Folding reorders the kernel, which a few examples do not pay for.
SMALLEST_FOLDED_BATCH = 8
# With fewer votes than this, the seconds that compiling takes are not won back.
SMALLEST_COMPILED = 100_000
# What to plan for while tracing a batch, or a grid's side, of unknown size.
_USUAL_SIZE = 64


def _known(size: object) -> int:
    return size if isinstance(size, int) else _USUAL_SIZE


def _block_size(count: int, numbers_each: int, fewest: int = 1) -> int | None:
    """How many of `count` items go in a block. None keeps them all together."""
    budget = ACCELERATOR_BLOCK if backend.on_accelerator() else CPU_BLOCK
    if count <= fewest or count * numbers_each <= MOST_BLOCKS_HELD * budget:
        return None
    most = max(fewest, budget // numbers_each)
    # A divisor needs no padding.
    return next((n for n in range(most, most // 2, -1) if count % n == 0), most)


@dataclasses.dataclass(frozen=True)
class Plan:
    """A pure function `(pose, activation, *weights, *settings) -> results`.

    Attributes:
        algorithm: Takes `Votes` and the settings.
        vote: Makes votes from poses and weights. With None, `pose` holds votes.
        weight_count: How many of the tensors are the transform's.
        window: Set for a convolution.
        pools: The algorithm only calls `pool` and `couplings`, so votes can be folded.
        plain: Use no blocks, recomputation or compiling. That is for an export, and for
            an algorithm that closes over weights.
        return_couplings: Add the couplings to the results.
        recompute: Store only the inputs for the backward pass.
    """

    algorithm: Callable[..., Routed]
    vote: VoteFunction | None
    weight_count: int
    window: Window | None
    pools: bool
    plain: bool
    return_couplings: bool
    recompute: bool

    def __call__(self, pose: Tensor, activation: Tensor, *tensors: Tensor) -> Tensors:
        route: backend.Function = self._dense
        if self.vote is None:
            route = self._given
        elif self.window:
            route = self._convolution
        if self.recompute and not self.plain:
            route = backend.recomputed(route)
        return route(pose, activation, *tensors)

    def pays_to_compile(self, pose: Tensor, weights: Tensors) -> bool:
        # JAX compiles the whole step anyway, and an eager call is seldom repeated
        # enough. XLA compiles for each shape: fine for batch sizes, not for lengths.
        batch, *sizes = pose.shape
        if not backend.in_tensorflow_graph() or None in sizes:
            return False
        if self.vote:
            *grid, _, _ = sizes
            positions = self.window.output_grid(grid) if self.window else ()
            sizes = [*positions, weights[0].shape[0], *vote_shape(weights)]
        return _known(batch) * math.prod(sizes) >= SMALLEST_COMPILED

    def _given(self, votes: Tensor, activation: Tensor, *settings: Tensor) -> Tensors:
        leading = ops.shape(votes)[:-3]
        held = held_votes(votes, activation, self._peers(leading[1:]))
        return self._results(held, settings, leading)

    def _dense(self, pose: Tensor, activation: Tensor, *tensors: Tensor) -> Tensors:
        weights, settings = tensors[: self.weight_count], tensors[self.weight_count :]
        votes = self._votes(batch_last(pose, 2), batch_last(activation, 1), weights)
        return self._results(votes, settings, ops.shape(pose)[:1])

    def _convolution(
        self, pose: Tensor, activation: Tensor, *tensors: Tensor
    ) -> Tensors:
        # Windows compete for children, so a block is a few whole examples.
        assert self.window
        children, (parents, dim) = tensors[0].shape[0], vote_shape(tensors)
        grid = self.window.output_grid([_known(size) for size in pose.shape[1:-2]])
        size = _block_size(
            _known(pose.shape[0]), math.prod(grid) * children * parents * dim
        )
        if size is None or self.plain:
            return self._windows(pose, activation, *tensors)
        blocks = [cut_into_blocks(x, size) for x in (pose, activation)]
        results = []
        for x in backend.map_blocks(self._windows, blocks, tensors):
            count, _, *rest = ops.shape(x)
            results.append(ops.reshape(x, (count * size, *rest))[: ops.shape(pose)[0]])
        return tuple(results)

    def _windows(self, pose: Tensor, activation: Tensor, *tensors: Tensor) -> Tensors:
        assert self.window
        weights, settings = tensors[: self.weight_count], tensors[self.weight_count :]
        batch, *grid, _ = ops.shape(activation)
        output_grid = self.window.output_grid(grid)
        votes = self._votes(
            self.window.patches(pose),
            self.window.patches(activation[..., None])[:, 0],
            weights,
            self._peers(output_grid),
        )
        return self._results(votes, settings, (batch, *output_grid))

    def _peers(self, grid: Sequence[int]) -> Peers | None:
        return functools.partial(self.window.over_peers, grid) if self.window else None

    def _votes(
        self,
        pose: Tensor,
        activation: Tensor,
        weights: Sequence[Tensor],
        peers: Peers | None = None,
    ) -> Votes:
        assert self.vote
        children, child_dim, batch = pose.shape
        parents, dim = vote_shape(weights)
        folds = (
            self.pools
            and self.vote is linear_votes
            and child_dim <= 2 * dim
            and _known(batch) >= SMALLEST_FOLDED_BATCH
        )
        size = None
        if isinstance(children, int) and not self.plain and peers is None:
            each = parents * (child_dim if folds else dim) * _known(batch)
            size = _block_size(children, each, FEWEST_CHILDREN_IN_BLOCK)
        if folds:
            return FoldedVotes(pose, activation, weights[0], peers, size)
        if size is not None:
            return StreamedVotes(self.vote, pose, activation, weights, size)
        return Votes(self.vote(pose, *weights), activation, peers)

    def _results(
        self, votes: Votes, settings: Sequence[Tensor], leading: Sequence[int]
    ) -> Tensors:
        return public_results(
            self.algorithm(votes, *settings),
            leading,
            votes.activation.dtype,
            couplings=self.return_couplings,
        )
