"""The routing of MIND (Li et al. 2019) and ComiRec-DR (Cen et al. 2020).

It is dynamic routing in which no gradient goes through the couplings.
"""

import dataclasses
from typing import Any

from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.ops import checks
from keras_caps.ops.algorithm import Algorithm, Children
from keras_caps.ops.vectors import (
    agreement,
    direction_and_length,
    einsum,
    pooled,
    squashed_length,
)
from keras_caps.ops.votes import Routed, Votes

_EXCLUDED_LOGIT = -1e30  # its coupling is 0


def _first_logits(table: Tensor, present: Tensor, adaptive: bool) -> Tensor:
    """`[batch, parents, children]`. `present` is 1 for an active child, else 0."""
    ranks, parents = table.shape
    rank = ops.cast(ops.cumsum(present, axis=-1) - present, "int32")
    logits = ops.swapaxes(ops.take(table, rank % ranks, axis=0), 1, 2)
    if not adaptive:
        return logits
    # n children get floor(log2(1 + n)) parents, and at least one. Counts are compared,
    # since a float32 logarithm could round to the wrong side of a whole number.
    needed = [0.0] + [2.0 ** min(j + 1, 64) - 1 for j in range(1, parents)]
    count = ops.sum(present, axis=-1, keepdims=True)
    is_spare = ops.cast(count < ops.convert_to_tensor(needed, table.dtype), table.dtype)
    return logits + _EXCLUDED_LOGIT * ops.expand_dims(is_spare, -1)


def _pool(couplings: Tensor, votes: Tensor) -> Tensor:
    if votes.shape[1] == 1:
        return einsum("bpn,bnd->bpd", couplings, votes[:, 0])
    return pooled(couplings, votes)


def _agreement(votes: Tensor, vector: Tensor) -> Tensor:
    if votes.shape[1] == 1:
        return einsum("bnd,bpd->bpn", votes[:, 0], vector)
    return agreement(votes, vector)


@dataclasses.dataclass(frozen=True)
class Interest(Algorithm):
    """It takes the first logits, `[ranks, parents]`, by rank among the active children.

    If the parents are `tied`, they share one vote, so the votes' parent axis has size
    1. If they are not, the first logits are zero.
    """

    iterations: int
    adaptive: bool
    tied: bool
    needs = "children"

    def __post_init__(self) -> None:
        checks.positive_int("iterations", self.iterations)
        checks.one_of("adaptive", self.adaptive, (True, False))

    def reference(self, children: Children, *tensors: Tensor) -> Tensors:
        votes = children.weighted_votes
        fixed = ops.stop_gradient(votes)
        present = ops.cast(children.activation > 0, votes.dtype)
        logits = _first_logits(ops.stop_gradient(tensors[0]), present, self.adaptive)
        for remaining in reversed(range(self.iterations)):
            couplings = children.softmax(logits)
            total = _pool(couplings, fixed if remaining else votes)
            pose, length = direction_and_length(total, axis=-1)
            activation = squashed_length(length)
            if remaining:
                logits = logits + _agreement(fixed, pose * activation)
        return pose, ops.squeeze(activation, -1), couplings

    @property
    def portable(self) -> Any:
        # The faster paths start from logits of zero. Tied parents need neither, since
        # their votes are no larger than the children.
        return None if self.tied or self.adaptive else self._from_zero_logits

    def _from_zero_logits(self, votes: Votes, _first_logits: Tensor) -> Routed:
        def squashed(total: Tensor) -> tuple[Tensor, Tensor]:
            pose, length = direction_and_length(total, axis=1)
            return pose, squashed_length(length)

        # As in dynamic routing, the sum of the earlier outputs is the only state.
        query = None
        for _ in range(self.iterations - 1):
            pose, activation = squashed(ops.stop_gradient(votes.pool(query)))
            query = pose * activation + (0 if query is None else query)
        if query is None:
            pose, activation = squashed(votes.pool(None))
            return Routed(pose, activation[:, 0], lambda: votes.couplings(0 * pose))
        couplings = ops.stop_gradient(votes.couplings(query))
        pose, activation = squashed(votes.weigh(couplings))
        return Routed(pose, activation[:, 0], lambda: couplings)

    def kernels(self) -> Any:
        from keras_caps.ops.routings.interest_kernel import InterestKernels

        return InterestKernels(self) if self.portable else None
