"""The portable path of EM routing, in log space."""

import functools
from collections.abc import Sequence

from keras import ops

from keras_caps.backend import Tensor, Tensors, upstream_of
from keras_caps.ops.em.reference import EPSILON
from keras_caps.ops.votes import Routed, Votes


def gaussian_logits(
    values: Tensor, mean: Tensor, precision: Tensor, prior: Tensor
) -> Tensor:
    """Log of activation times density, less a constant that the softmax ignores."""
    return prior - ops.sum(ops.square(values - mean) * precision, axis=2)


def em_step(votes: Votes, *inputs: Tensor) -> Tensors:
    """An E-step, unless it is the first, and the M-step's sums over one block.

    It gives the weight, the weighted sum, and the scatter about the block's own
    centre: raw second moments would cancel to noise wherever the votes agree. The
    gradient is by hand, so that nothing as large as the votes is stored for it.
    """

    @ops.custom_gradient
    def step(values: Tensor, activation: Tensor, *gaussians: Tensor) -> tuple:
        if gaussians:
            couplings = votes.couple(gaussian_logits(values, *gaussians))
        else:
            couplings = votes.spread_evenly(ops.ones_like(activation))[:, None]
        share = (couplings * activation[:, None])[:, :, None]
        total = ops.sum(share * values, axis=0)
        weight = ops.sum(share, axis=0) + ops.zeros_like(total[:, :1])
        centre = _centre(weight, total)
        scatter = ops.sum(share * ops.square(values - centre), axis=0)

        def gradient(*args: Tensor, upstream: Tensor | None = None) -> Tensors:
            of_weight, of_total, of_scatter = _split(upstream_of(args, upstream))
            deviation = values - centre
            of_share = ops.sum(deviation * (of_total + of_scatter * deviation), axis=2)
            of_share += of_weight[:, 0] + ops.sum(of_total * centre, axis=1)
            of_values = share * (of_total + 2 * of_scatter * deviation)
            of_activation = ops.sum(couplings * of_share, axis=1)
            if not gaussians:
                return of_values, of_activation

            mean, precision, _ = gaussians
            average = votes.over_windows(of_activation * activation, "sum")
            of_logits = couplings * (of_share * activation[:, None] - average[:, None])
            pull = of_logits[:, :, None] * (values - mean)
            return (
                of_values - 2 * precision * pull,
                of_activation,
                2 * precision * ops.sum(pull, axis=0),
                -ops.sum(pull * (values - mean), axis=0),
                ops.sum(of_logits, axis=0),
            )

        return ops.concatenate([weight, total, scatter], axis=1), gradient

    return _split(step(*inputs))


def _split(moments: Tensor) -> Tensors:
    return moments[:, :1], *ops.split(moments[:, 1:], 2, axis=1)


def _centre(weight: Tensor, total: Tensor) -> Tensor:
    # `merged` is exact about any point, so the point needs no gradient.
    return ops.stop_gradient(total) / (ops.stop_gradient(weight) + EPSILON)


def merged(weights: Tensor, totals: Tensor, scatters: Tensor) -> Tensors:
    """The weight, mean and variance of all blocks together."""
    weight = ops.sum(weights, axis=0)
    mean = ops.sum(totals, axis=0) / (weight + EPSILON)
    centres = _centre(weights, totals)
    shifts = centres - mean
    scatters = scatters + shifts * (2 * (totals - centres * weights) + shifts * weights)
    return weight, mean, ops.relu(ops.sum(scatters, axis=0)) / (weight + EPSILON)


def route(
    votes: Votes,
    beta_u: Tensor,
    beta_a: Tensor,
    lambdas: Sequence[float],
    normalize_cost: bool,
    variance_floor: float,
) -> Routed:
    step = functools.partial(em_step, votes)
    beta_u, beta_a = ops.reshape(beta_u, (-1, 1)), ops.reshape(beta_a, (-1, 1))
    gaussians: Tensors = ()
    for iteration, sharpness in enumerate(lambdas, 1):
        last_used = gaussians
        weight, mean, variance = merged(*votes.summarise(step, *gaussians))
        variance = variance + variance_floor
        dim = ops.cast(ops.shape(mean)[1], mean.dtype)
        if iteration == 1:
            # Uniform couplings give every parent the average weight.
            divisor = dim * (1 + weight[:, 0]) if normalize_cost else 1.0
        log_sigma = 0.5 * ops.sum(ops.log(variance), axis=1)
        cost = weight[:, 0] * (dim * beta_u + log_sigma)
        logit = sharpness * (beta_a - cost / divisor)
        gaussians = mean, 0.5 / variance, ops.log_sigmoid(logit) - log_sigma

    def couplings() -> Tensor:
        if not last_used:
            return votes.couplings(ops.zeros_like(mean))
        return ops.swapaxes(
            votes.couple(gaussian_logits(votes.values(), *last_used)), 0, 1
        )

    return Routed(mean, ops.sigmoid(logit), couplings)
