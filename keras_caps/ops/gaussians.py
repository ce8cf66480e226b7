"""The portable steps of the routings that fit a Gaussian to each parent's votes."""

from keras import ops

from keras_caps import backend
from keras_caps.backend import Tensor, Tensors
from keras_caps.ops.votes import Votes

# Added to a parent's weight, which may be zero, before dividing by it.
EPSILON = 1e-7


def moments(votes: Votes, *gaussians: Tensor) -> Tensors:
    """An E-step, and the weight, mean and variance of each parent's share of the votes.

    `gaussians` are the last iteration's mean, precision and prior. Without them the
    couplings are uniform.
    """
    return _merged(*votes.summarise(lambda *x: _block_sums(votes, *x), *gaussians))


def couplings(votes: Votes, mean: Tensor, gaussians: Tensors) -> Tensor:
    """The couplings that `moments` used. `mean` only gives a shape."""
    if not gaussians:
        return votes.couplings(ops.zeros_like(mean))
    return ops.swapaxes(votes.couple(_logits(votes.values(), *gaussians)), 0, 1)


def _logits(values: Tensor, mean: Tensor, precision: Tensor, prior: Tensor) -> Tensor:
    """Log of activation times density, less a constant that the softmax ignores."""
    return prior - ops.sum(ops.square(values - mean) * precision, axis=2)


def _block_sums(votes: Votes, *inputs: Tensor) -> Tensors:
    """The weight, the weighted sum and the scatter of one block of children.

    The scatter is about the block's own centre, since raw second moments would cancel
    to noise wherever the votes agree. The gradient is written by hand, so that nothing
    as large as the votes is stored for it.
    """

    @backend.custom_gradient
    def step(values: Tensor, activation: Tensor, *gaussians: Tensor) -> tuple:
        if gaussians:
            couplings = votes.couple(_logits(values, *gaussians))
        else:
            couplings = votes.spread_evenly(ops.ones_like(activation))[:, None]
        share = (couplings * activation[:, None])[:, :, None]
        total = ops.sum(share * values, axis=0)
        weight = ops.sum(share, axis=0) + ops.zeros_like(total[:, :1])
        centre = _centre(weight, total)
        scatter = ops.sum(share * ops.square(values - centre), axis=0)

        def gradient(upstream: Tensor) -> Tensors:
            grad_weight, grad_total, grad_scatter = _split(upstream)
            deviation = values - centre
            slope = grad_total + grad_scatter * deviation
            grad_share = ops.sum(deviation * slope, axis=2)
            grad_share += grad_weight[:, 0] + ops.sum(grad_total * centre, axis=1)
            grad_values = share * (grad_total + 2 * grad_scatter * deviation)
            grad_activation = ops.sum(couplings * grad_share, axis=1)
            if not gaussians:
                return grad_values, grad_activation

            mean, precision, _ = gaussians
            grad_couplings = grad_share * activation[:, None]
            # Reusing `grad_activation` here would cost a GPU two transposes.
            average = ops.sum(couplings * grad_couplings, axis=1)
            average = votes.over_windows(average, "sum")
            grad_logits = couplings * (grad_couplings - average[:, None])
            pull = grad_logits[:, :, None] * (values - mean)
            return (
                grad_values - 2 * precision * pull,
                grad_activation,
                2 * precision * ops.sum(pull, axis=0),
                -ops.sum(pull * (values - mean), axis=0),
                ops.sum(grad_logits, axis=0),
            )

        return ops.concatenate([weight, total, scatter], axis=1), gradient

    return _split(step(*inputs))


def _split(sums: Tensor) -> Tensors:
    return sums[:, :1], *ops.split(sums[:, 1:], 2, axis=1)


def _centre(weight: Tensor, total: Tensor) -> Tensor:
    # `_merged` is exact about any point, so the point needs no gradient.
    return ops.stop_gradient(total) / (ops.stop_gradient(weight) + EPSILON)


def _merged(weights: Tensor, totals: Tensor, scatters: Tensor) -> Tensors:
    """The weight, mean and variance of all blocks together."""
    # With one broadcast here, the weights' gradient takes one sum and not three.
    weights = ops.broadcast_to(weights, ops.shape(totals))
    weight = ops.sum(weights, axis=0)
    mean = ops.sum(totals, axis=0) / (weight + EPSILON)
    centres = _centre(weights, totals)
    shifts = centres - mean
    scatters = scatters + shifts * (2 * (totals - centres * weights) + shifts * weights)
    variance = ops.relu(ops.sum(scatters, axis=0)) / (weight + EPSILON)
    return weight[:, :1], mean, variance
