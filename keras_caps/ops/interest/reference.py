"""Dynamic routing as recommenders use it: no gradient goes through the couplings."""

from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.ops.algorithm import Children
from keras_caps.ops.vectors import direction_and_length, einsum, squashed_length

_NEVER = -1e30  # a logit whose coupling is 0


def _first_logits(table: Tensor, present: Tensor, adaptive: bool) -> Tensor:
    """`[batch, parents, children]`, from 1 for each active child."""
    ranks, parents = table.shape
    rank = ops.cast(ops.cumsum(present, axis=-1) - present, "int32")
    logits = ops.swapaxes(ops.take(table, rank % ranks, axis=0), 1, 2)
    if not adaptive:
        return logits
    # floor(log2(1 + n)) parents, at least one. A float32 logarithm would slip.
    needed = [0.0] + [2.0 ** min(j + 1, 64) - 1 for j in range(1, parents)]
    count = ops.sum(present, axis=-1, keepdims=True)
    is_spare = ops.cast(count < ops.convert_to_tensor(needed, table.dtype), table.dtype)
    return logits + _NEVER * ops.expand_dims(is_spare, -1)


def _pool(couplings: Tensor, votes: Tensor) -> Tensor:
    if votes.shape[1] == 1:
        return einsum("bpn,bnd->bpd", couplings, votes[:, 0])
    return einsum("bpn,bpnd->bpd", couplings, votes)


def _agreement(votes: Tensor, vector: Tensor) -> Tensor:
    if votes.shape[1] == 1:
        return einsum("bnd,bpd->bpn", votes[:, 0], vector)
    return einsum("bpnd,bpd->bpn", votes, vector)


def route(
    children: Children, table: Tensor, iterations: int, adaptive: bool
) -> Tensors:
    votes = children.weighted_votes
    fixed = ops.stop_gradient(votes)
    present = ops.cast(children.activation > 0, votes.dtype)
    logits = _first_logits(ops.stop_gradient(table), present, adaptive)
    for left in reversed(range(iterations)):
        couplings = children.softmax(logits)
        total = _pool(couplings, fixed if left else votes)
        pose, length = direction_and_length(total, axis=-1)
        activation = squashed_length(length)
        if left:
            logits = logits + _agreement(fixed, pose * activation)
    return pose, ops.squeeze(activation, -1), couplings
