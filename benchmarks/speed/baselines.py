"""The routings as an expert writes them with `einsum`, to time the library against.

Votes are `[batch, parents, children, dim]`. Weights have the library's shapes.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

Tensor = Any


def unit_and_length(x: Tensor) -> tuple[Tensor, Tensor]:
    length = ops.sqrt(ops.sum(x * x, axis=-1) + 1e-20)
    return x / length[..., None], length


def softmax_over_parents(logits: Tensor) -> Tensor:
    return ops.softmax(logits, axis=-2)


def pool(couplings: Tensor, votes: Tensor) -> Tensor:
    return ops.einsum("bpn,bpnd->bpd", couplings, votes)


def agree(votes: Tensor, pose: Tensor) -> Tensor:
    return ops.einsum("bpnd,bpd->bpn", votes, pose)


def linear(pose: Tensor, kernel: Tensor) -> Tensor:
    if kernel.shape[0] == 1:
        return ops.einsum("bni,ipo->bpno", pose, kernel[0])
    return ops.einsum("bni,nipo->bpno", pose, kernel)


def matrix(pose: Tensor, kernel: Tensor) -> Tensor:
    children, side, parents, _ = kernel.shape
    pose = ops.reshape(pose, (-1, children, side, side))
    votes = ops.einsum("bnrk,nkpc->bpnrc", pose, kernel)
    return ops.reshape(votes, (-1, parents, children, side * side))


def residual(pose: Tensor, *weights: Tensor) -> Tensor:
    first, first_bias, second, second_bias = weights
    hidden = ops.relu(linear(pose, first) + ops.swapaxes(first_bias, 0, 1))
    change = ops.einsum("bpnh,npho->bpno", hidden, second)
    return pose[:, None] + change + ops.swapaxes(second_bias, 0, 1)


def by_svd(votes: Tensor) -> tuple[Tensor, Tensor]:
    _, singular, rows = ops.svd(votes, full_matrices=False)
    return rows[..., 0, :], singular[..., 0] ** 2 / ops.sum(singular**2, axis=-1)


def by_eigh(votes: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = ops.eigh(ops.einsum("bpni,bpnj->bpij", votes, votes))
    return vectors[..., -1], values[..., -1] / ops.sum(values, axis=-1)


def spectral(
    solve: Callable, votes: Tensor, threshold: Tensor, eta: float
) -> tuple[Tensor, Tensor]:
    pose, ratio = solve(votes)
    along = ops.sum(pose * ops.sum(ops.stop_gradient(votes), axis=-2), axis=-1)
    pose = pose * ops.stop_gradient(ops.sign(along))[..., None]
    return pose, ops.sigmoid(eta * (ratio - threshold))


def dynamic(
    pose: Tensor, activation: Tensor, kernel: Tensor, iterations: int
) -> tuple[Tensor, Tensor]:
    votes = linear(pose * activation[..., None], kernel)
    logits = ops.zeros(ops.shape(votes)[:-1])
    for index in range(iterations):
        total = pool(softmax_over_parents(logits), votes)
        pose, length = unit_and_length(total)
        activation = length**2 / (1 + length**2)
        if index < iterations - 1:
            logits = logits + agree(votes, pose * activation[..., None])
    return pose, activation


def agglomerative(
    pose: Tensor,
    activation: Tensor,
    kernel: Tensor,
    iterations: int,
    temperature: float,
) -> tuple[Tensor, Tensor]:
    kernel = kernel / ops.sqrt(ops.sum(kernel**2, axis=(1, 3), keepdims=True))
    votes = linear(pose * activation[..., None], kernel)
    logits = ops.zeros(ops.shape(votes)[:-1])
    for index in range(iterations):
        total = pool(softmax_over_parents(logits), votes)
        pose, length = unit_and_length(total)
        if index < iterations - 1:
            logits = agree(votes, pose / temperature)
    return pose, length / (1 + ops.max(length, axis=-1, keepdims=True))


def em(
    votes: Tensor,
    activation: Tensor,
    beta_u: Tensor,
    beta_a: Tensor,
    couple: Callable[[Tensor], Tensor] = softmax_over_parents,
) -> tuple[Tensor, Tensor]:
    logits, dim = ops.zeros(ops.shape(votes)[:-1]), votes.shape[-1]
    for iteration in (1, 2, 3):
        share = couple(logits) * activation[..., None, :]
        total = ops.sum(share, axis=-1)
        weights = share / (total[..., None] + 1e-7)
        mean = pool(weights, votes)
        squares = ops.square(votes - mean[..., None, :])
        variance = pool(weights, squares) + 5e-4
        if iteration == 1:
            divisor = dim * (1 + total)
        log_sigma = 0.5 * ops.sum(ops.log(variance), axis=-1)
        cost = total * (dim * beta_u + log_sigma) / divisor
        logit = (1 - 0.95**iteration) / (1 - 0.95**3) * (beta_a - cost)
        if iteration < 3:
            prior = ops.log_sigmoid(logit) - log_sigma
            logits = prior[..., None] - agree(squares, 0.5 / variance)
    return mean, ops.sigmoid(logit)


def conv_em(
    pose: Tensor, activation: Tensor, kernel: Tensor, *betas: Tensor
) -> tuple[Tensor, Tensor]:
    """3x3 windows at stride 2, on a square grid."""
    batch, (side, _, types, dim) = ops.shape(pose)[0], pose.shape[1:]
    parents, count = kernel.shape[2], (side - 3) // 2 + 1
    along = 2 * np.arange(count)[:, None] + np.arange(3)
    slots = (side * along[:, None, :, None] + along[None, :, None, :]).ravel()
    # For each slot, the slots with the same child, padded with one past the last.
    peers = [np.flatnonzero(slots == slot) for slot in slots]
    table = np.array([[*p, *[len(slots)] * (4 - len(p))] for p in peers])

    def patches(x: Tensor, *rest: int) -> Tensor:
        x = ops.take(ops.reshape(x, (batch, side * side, -1)), slots, axis=1)
        return ops.reshape(x, (-1, 9 * types, *rest))

    def couple(logits: Tensor) -> Tensor:
        own = ops.reshape(ops.logsumexp(logits, axis=-2), (batch, -1, types))
        own = ops.pad(own, [(0, 0), (0, 1), (0, 0)], constant_values=-1e30)
        shared = ops.logsumexp(ops.take(own, table, axis=1), axis=2)
        return ops.exp(logits - ops.reshape(shared, (-1, 1, 9 * types)))

    votes = matrix(patches(pose, dim), kernel)
    pose, activation = em(votes, patches(activation), betas[0], betas[1], couple)
    shape = batch, count, count, parents
    return ops.reshape(pose, (*shape, dim)), ops.reshape(activation, shape)
