"""The portable path: joins a transform to an algorithm, as suits the shapes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal

from keras import ops

from keras_caps import backend
from keras_caps.backend import Tensor, Tensors
from keras_caps.ops.algorithm import Algorithm, Children, Wiring
from keras_caps.ops.axes import batch_first, batch_last, cut_into_blocks
from keras_caps.ops.geometry import Grid, Window
from keras_caps.ops.transforms import Shifted, VoteFunction, linear_votes
from keras_caps.ops.votes import (
    FoldedVotes,
    GivenVotes,
    Peers,
    SharedVotes,
    StreamedVotes,
    Votes,
)

# Numbers in one block. On a CPU a block should stay in the cache; an accelerator
# wants large kernels, and blocks only bound its memory.
CPU_BLOCK = 200_000
ACCELERATOR_BLOCK = 2**26
# Up to this many blocks, looping and recomputing cost more than they save.
MOST_BLOCKS_HELD = 10
# Each block's sums are kept, and grow with the batch. If blocks also shrank with the
# batch, memory would grow with its square.
FEWEST_CHILDREN_IN_BLOCK = 16
# Folding reorders the weights, which pays only from this many examples.
SMALLEST_FOLDED_BATCH = 8
# What to plan for while tracing a batch, or a grid's side, of unknown size.
_USUAL_SIZE = 64


def known(size: object) -> int:
    return size if isinstance(size, int) else _USUAL_SIZE


def _block_size(
    budget: int, count: int, numbers_each: int, fewest: int = 1
) -> int | None:
    """How many of `count` items go in a block. None keeps them all together."""
    if count <= fewest or count * numbers_each <= MOST_BLOCKS_HELD * budget:
        return None
    most = max(fewest, budget // numbers_each)
    # A size that divides the count is preferred, since it needs no padding.
    return next((n for n in range(most, most // 2, -1) if count % n == 0), most)


def _repeated(weight: Tensor, children: int) -> Tensor:
    """Gives each child a row of its own: child `i` gets the row `i % rows`."""
    rows, *rest = weight.shape
    if isinstance(children, int) and children == rows:
        return weight
    weight = ops.broadcast_to(weight, (children // rows, rows, *rest))
    return ops.reshape(weight, (children, *rest))


@dataclasses.dataclass(frozen=True)
class Plan:
    """A pure function `(pose, activation, *weights, *settings) -> results`.

    Attributes:
        votes: How the votes are made, which `select` chooses. `"shared"` applies the
            one matrix of each parent to sums of children. `"whole"` makes them all in
            the public order. `"by_child"` makes them with the batch last, and may
            stream or fold them.
        couplings: Add the couplings to the results.
        objective: Add the objective after them.
    """

    algorithm: Algorithm
    wiring: Wiring
    votes: Literal["shared", "whole", "by_child"]
    couplings: bool
    objective: bool
    on_accelerator: bool

    @property
    def _budget(self) -> int:
        return ACCELERATOR_BLOCK if self.on_accelerator else CPU_BLOCK

    def __call__(self, pose: Tensor, activation: Tensor, *tensors: Tensor) -> Tensors:
        weights, settings = self.wiring.split(tensors)
        transform, geometry = self.wiring.transform, self.wiring.geometry
        if self.votes == "whole":
            children = Children(self.wiring, pose, activation, *weights)
            given = GivenVotes(children.votes, children.activation, children._peers)
            return self._results(given, settings)

        assert transform is not None
        vote, prepared = transform.prepared(weights)
        if self.votes == "shared":
            pose, activation = geometry.capsules(pose, activation)
            return self._results(SharedVotes(pose, activation, *prepared), settings)
        if isinstance(geometry, Window):
            return self._convolution(
                geometry, vote, pose, activation, prepared, settings
            )
        _, *grid, types, _ = ops.shape(pose)
        prepared = tuple(_repeated(w, math.prod(grid) * types) for w in prepared)
        if isinstance(geometry, Grid) and geometry.entries:
            shift = geometry.coordinates(grid, types, prepared[0].shape[-1], pose.dtype)
            vote, prepared = Shifted(vote), (*prepared, shift)
        pose, activation = geometry.capsules(pose, activation)
        votes = self._votes(vote, batch_last(pose), batch_last(activation), prepared)
        return self._results(votes, settings)

    def _convolution(
        self,
        window: Window,
        vote: VoteFunction,
        pose: Tensor,
        activation: Tensor,
        weights: Tensors,
        settings: Tensors,
    ) -> Tensors:
        children, (parents, dim) = (
            window.transforms(pose.shape[-2]),
            weights[0].shape[-2:],
        )

        def windows(pose: Tensor, activation: Tensor, *tensors: Tensor) -> Tensors:
            votes = self._votes(
                vote,
                window.patches(pose),
                ops.squeeze(window.patches(ops.expand_dims(activation, -1)), 1),
                tensors[: len(weights)],
                window.peers(window.output_grid(ops.shape(activation)[1:-1])),
            )
            return self._results(votes, tensors[len(weights) :])

        # Windows compete for children, so a block is a few whole examples.
        grid = window.output_grid([known(size) for size in pose.shape[1:-2]])
        size = _block_size(
            self._budget,
            known(pose.shape[0]),
            math.prod(grid) * children * parents * dim,
        )
        tensors = *(_repeated(w, children) for w in weights), *settings
        if size is None:
            return windows(pose, activation, *tensors)
        batch, *grid, _ = ops.shape(activation)
        rows = batch * math.prod(window.output_grid(grid))
        blocks = [cut_into_blocks(x, size) for x in (pose, activation)]
        return tuple(
            ops.reshape(x, (-1, *x.shape[2:]))[:rows]
            for x in backend.map_blocks(windows, blocks, tensors)
        )

    def _votes(
        self,
        vote: VoteFunction,
        pose: Tensor,
        activation: Tensor,
        weights: Sequence[Tensor],
        peers: Peers | None = None,
    ) -> Votes:
        children, child_dim, batch = pose.shape
        parents, dim = weights[0].shape[-2:]
        folds = (
            self.algorithm.needs != "votes"
            # There, the weights would be in the products that need full precision.
            and not self.on_accelerator
            and vote is linear_votes
            and child_dim <= 2 * dim
            and known(batch) >= SMALLEST_FOLDED_BATCH
        )
        size = None
        if isinstance(children, int) and peers is None:
            each = parents * (child_dim if folds else dim) * known(batch)
            size = _block_size(self._budget, children, each, FEWEST_CHILDREN_IN_BLOCK)
        if folds:
            return FoldedVotes(pose, activation, weights[0], peers, size)
        if size is not None and self.algorithm.needs != "children":
            return StreamedVotes(vote, pose, activation, weights, size)
        return Votes(vote(pose, *weights), activation, peers, pose)

    def _results(self, votes: Votes, settings: Sequence[Tensor]) -> Tensors:
        routed = self.algorithm.portable(votes, *settings)
        results = [routed.pose, routed.activation]
        if self.couplings and routed.couplings:
            results.append(routed.couplings())
        if self.objective and routed.objective:
            results.append(routed.objective())
        return tuple(batch_first(x) for x in results)
