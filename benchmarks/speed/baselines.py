"""The routings as an expert writes them with `einsum`, to time the library against.

Each takes the place of `Routing.run`, so the rest of the layer is the same for both.
Votes are `[batch, parents, children, dim]`, and weights have the library's shapes.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_caps.ops import Children, transforms
from keras_caps.ops.geometry import Window
from keras_caps.ops.routings.variational import posterior

Tensor = Any
Parents = tuple[Tensor, Tensor]


def _unit_and_length(x: Tensor) -> Parents:
    length = ops.sqrt(ops.sum(x * x, axis=-1) + 1e-20)
    return x / length[..., None], length


def _softmax(logits: Tensor) -> Tensor:
    return ops.softmax(logits, axis=-2)


def _pool(couplings: Tensor, votes: Tensor) -> Tensor:
    return ops.einsum("bpn,bpnd->bpd", couplings, votes)


def _agree(votes: Tensor, pose: Tensor) -> Tensor:
    return ops.einsum("bpnd,bpd->bpn", votes, pose)


def _linear(pose: Tensor, kernel: Tensor) -> Tensor:
    if kernel.shape[0] == 1:
        return ops.einsum("bni,ipo->bpno", pose, kernel[0])
    return ops.einsum("bni,nipo->bpno", pose, kernel)


class Inputs(NamedTuple):
    pose: Tensor
    activation: Tensor
    transform: Any
    weights: Sequence[Tensor]
    couple: Callable[[Tensor], Tensor] = _softmax

    def votes(self) -> Tensor:
        if self.transform is None:
            return self.pose
        if isinstance(self.transform, transforms.Residual):
            second_bias, second, first_bias, first = self.weights
            hidden = ops.relu(
                _linear(self.pose, first) + ops.swapaxes(first_bias, 0, 1)
            )
            change = ops.einsum("bpnh,npho->bpno", hidden, second)
            return self.pose[:, None] + change + ops.swapaxes(second_bias, 0, 1)
        (kernel,) = self.weights
        if self.transform.normalize:
            kernel = kernel / ops.sqrt(ops.sum(kernel**2, axis=(1, 3), keepdims=True))
        if not isinstance(self.transform, transforms.Matrix):
            return _linear(self.pose, kernel)
        children, side, parents, _ = kernel.shape
        pose = ops.reshape(self.pose, (-1, children, side, side))
        votes = ops.einsum("bnrk,nkpc->bpnrc", pose, kernel)
        return ops.reshape(votes, (-1, parents, children, side * side))

    def weighted_votes(self) -> Tensor:
        if self.transform and self.transform.is_linear:
            return self._replace(pose=self.pose * self.activation[..., None]).votes()
        return self.votes() * self.activation[:, None, :, None]


def inputs_of(children: Children) -> Inputs:
    wiring, (pose, activation, *weights) = children._wiring, children._tensors
    inputs = Inputs(pose, activation, wiring.transform, weights)
    window = wiring.geometry
    return _windows(inputs, window) if isinstance(window, Window) else inputs


def _windows(inputs: Inputs, window: Window) -> Inputs:
    """For 3x3 windows at stride 2, on a square grid."""
    batch, (side, _, types, dim) = ops.shape(inputs.pose)[0], inputs.pose.shape[1:]
    along = 2 * np.arange((side - 3) // 2 + 1)[:, None] + np.arange(3)
    slots = (side * along[:, None, :, None] + along[None, :, None, :]).ravel()
    # For each slot, the slots with the same child, padded with one past the last.
    peers = [np.flatnonzero(slots == slot) for slot in slots]
    table = np.array([[*p, *[len(slots)] * (4 - len(p))] for p in peers])

    def patches(x: Tensor, *rest: int) -> Tensor:
        x = ops.take(ops.reshape(x, (batch, side * side, -1)), slots, axis=1)
        return ops.reshape(x, (-1, 9 * types, *rest))

    def across_windows(logits: Tensor) -> Tensor:
        own = ops.reshape(ops.logsumexp(logits, axis=-2), (batch, -1, types))
        own = ops.pad(own, [(0, 0), (0, 1), (0, 0)], constant_values=-1e30)
        shared = ops.logsumexp(ops.take(own, table, axis=1), axis=2)
        return ops.exp(logits - ops.reshape(shared, (-1, 1, 9 * types)))

    return inputs._replace(
        pose=patches(inputs.pose, dim),
        activation=patches(inputs.activation),
        couple=across_windows if window.shares_children else _softmax,
    )


def by_svd(votes: Tensor) -> Parents:
    _, singular, rows = ops.svd(votes, full_matrices=False)
    return rows[..., 0, :], singular[..., 0] ** 2 / ops.sum(singular**2, axis=-1)


def by_eigh(votes: Tensor) -> Parents:
    values, vectors = ops.eigh(ops.einsum("bpni,bpnj->bpij", votes, votes))
    return vectors[..., -1], values[..., -1] / ops.sum(values, axis=-1)


def by_squaring(votes: Tensor) -> Parents:
    """What suits a GPU, whose decompositions of many small matrices are slow."""
    power = gram = ops.einsum("bpni,bpnj->bpij", votes, votes)
    for _ in range(9):
        power = power @ power
        power = power / ops.trace(power, axis1=2, axis2=3)[..., None, None]
    pose, _ = _unit_and_length(_agree(power, ops.sum(votes, axis=2)))
    value = ops.sum(_agree(gram, pose) * pose, axis=-1)
    return pose, value / ops.trace(gram, axis1=2, axis2=3)


def spectral(_: Any, inputs: Inputs, solve: Callable = by_eigh) -> Parents:
    votes = inputs.weighted_votes()
    pose, ratio = solve(votes)
    along = ops.sum(pose * ops.sum(ops.stop_gradient(votes), axis=-2), axis=-1)
    return pose * ops.stop_gradient(ops.sign(along))[..., None], ratio


def dynamic(algorithm: Any, inputs: Inputs, *first_logits: Tensor) -> Parents:
    """Given first logits, which are zero, it is interest routing."""
    votes = inputs.weighted_votes()
    fixed = ops.stop_gradient(votes) if first_logits else votes
    logits = ops.zeros(ops.shape(votes)[:-1])
    for remaining in reversed(range(algorithm.iterations)):
        total = _pool(_softmax(logits), fixed if remaining else votes)
        pose, length = _unit_and_length(total)
        activation = length**2 / (1 + length**2)
        if remaining:
            logits = logits + _agree(fixed, pose * activation[..., None])
    return pose, activation


def agglomerative(algorithm: Any, inputs: Inputs, temperatures: Tensor) -> Parents:
    votes = inputs.weighted_votes()
    logits = ops.zeros(ops.shape(votes)[:-1])
    for done in range(1, algorithm.iterations + 1):
        pose, length = _unit_and_length(_pool(_softmax(logits), votes))
        if done < algorithm.iterations:
            logits = _agree(votes, pose / temperatures[done])
    return pose, length / (1 + ops.max(length, axis=-1, keepdims=True))


def em(algorithm: Any, inputs: Inputs, beta_u: Tensor, beta_a: Tensor) -> Parents:
    votes = inputs.votes()
    logits, dim = ops.zeros(ops.shape(votes)[:-1]), votes.shape[-1]
    for done, sharpness in enumerate(algorithm.lambdas, 1):
        share = inputs.couple(logits) * inputs.activation[..., None, :]
        total = ops.sum(share, axis=-1)
        weights = share / (total[..., None] + 1e-7)
        mean = _pool(weights, votes)
        squares = ops.square(votes - mean[..., None, :])
        variance = _pool(weights, squares) + algorithm.variance_floor
        if done == 1:
            divisor = dim * (1 + total)
        log_sigma = 0.5 * ops.sum(ops.log(variance), axis=-1)
        logit = sharpness * (beta_a - total * (dim * beta_u + log_sigma) / divisor)
        if done < algorithm.iterations:
            prior = ops.log_sigmoid(logit) - log_sigma
            logits = prior[..., None] - _agree(squares, 0.5 / variance)
    return mean, ops.sigmoid(logit)


def self_attention(_: Any, inputs: Inputs, bias: Tensor) -> Parents:
    """The published code forms the votes' Gram matrix, which is far slower."""
    votes = inputs.weighted_votes()
    query = ops.sum(votes, axis=2) / math.sqrt(votes.shape[-1])
    couplings = _softmax(_agree(votes, query)) + ops.transpose(bias)
    pose, length = _unit_and_length(_pool(couplings, votes))
    return pose, 1 - ops.exp(-length)


def self_routing(_: Any, inputs: Inputs, router: Tensor, bias: Tensor) -> Parents:
    logits = ops.einsum("bni,nip->bpn", inputs.pose, router) + ops.transpose(bias)
    shares = _softmax(logits) * inputs.activation[:, None]
    weight = ops.sum(shares, axis=-1)
    pose = _pool(shares, inputs.votes()) / weight[..., None]
    return pose, weight / ops.sum(inputs.activation, axis=-1, keepdims=True)


def variational(algorithm: Any, inputs: Inputs) -> Parents:
    """It borrows `posterior`, which handles no vote and takes next to no time."""
    votes = inputs.votes()
    logits = ops.zeros(ops.shape(votes)[:-1])
    for remaining in reversed(range(algorithm.iterations)):
        shares = _softmax(logits) * inputs.activation[:, None]
        weight = ops.sum(shares, axis=-1, keepdims=True)
        mean = _pool(shares, votes) / (1 + weight)
        squares = ops.square(votes - mean[:, :, None])
        fit = posterior(weight, mean, _pool(shares, squares))
        if remaining:
            logits = fit.prior - _agree(squares, fit.precision)
    return mean, fit.activation_logit


def inverted_attention(
    algorithm: Any, inputs: Inputs, gamma: Tensor, beta: Tensor
) -> Parents:
    votes = inputs.weighted_votes()
    total = ops.sum(votes, axis=2) / votes.shape[1]
    for remaining in reversed(range(algorithm.iterations)):
        mean, variance = ops.moments(total, [-1], keepdims=True)
        pose = (total - mean) * ops.rsqrt(variance + algorithm.epsilon) * gamma + beta
        if remaining:
            total = _pool(
                _softmax(_agree(votes, pose / math.sqrt(gamma.shape[0]))), votes
            )
    return pose, ops.ones_like(pose[..., 0])


# By the names of `ROUTINGS`. Any other routing is timed against its reference.
BASELINES: dict[str, Callable[..., Parents]] = {
    "spectral": spectral,
    "em": em,
    "dynamic": dynamic,
    "agglomerative": agglomerative,
    "self-attention": self_attention,
    "self": self_routing,
    "variational": variational,
    "inverted-attention": inverted_attention,
    "interest": dynamic,
}
