"""The portable path of variational routing, which sweeps its votes as EM does."""

import functools

from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.ops.axes import batch_first, batch_last
from keras_caps.ops.em.portable import em_step, gaussian_logits, merged
from keras_caps.ops.variational.posterior import posterior
from keras_caps.ops.votes import Routed, Votes


def route(votes: Votes, iterations: int) -> Routed:
    step = functools.partial(em_step, votes)
    gaussians: Tensors = ()
    for _ in range(iterations):
        last_used = gaussians
        weight, centre, variance = merged(*votes.summarise(step, *gaussians))
        mean = centre * weight / (1 + weight)  # the prior draws it towards 0
        scatter = weight * (variance + ops.square(centre - mean))
        fit = posterior(*map(batch_first, (weight, mean, scatter)))
        gaussians = mean, batch_last(fit.precision), batch_last(fit.prior)[:, 0]

    def couplings() -> Tensor:
        if not last_used:
            return votes.couplings(ops.zeros_like(mean))
        return ops.swapaxes(
            votes.couple(gaussian_logits(votes.values(), *last_used)), 0, 1
        )

    return Routed(mean, batch_last(fit.activation_logit), couplings)
