"""Variational routing, in log space and with no division by a parent's weight."""

from keras import ops

from keras_caps.backend import Tensors
from keras_caps.ops.algorithm import Children
from keras_caps.ops.variational.posterior import posterior
from keras_caps.ops.vectors import einsum


def route(children: Children, iterations: int) -> Tensors:
    votes = children.votes
    logits = None  # [batch, parents, children]
    for left in reversed(range(iterations)):
        couplings = children.softmax(logits)
        shares = couplings * ops.expand_dims(children.activation, 1)
        weight = ops.sum(shares, axis=-1, keepdims=True)
        mean = einsum("bpn,bpnd->bpd", shares, votes) / (1 + weight)
        squares = ops.square(votes - ops.expand_dims(mean, 2))
        fit = posterior(weight, mean, einsum("bpn,bpnd->bpd", shares, squares))
        if left:
            logits = fit.prior - einsum("bpnd,bpd->bpn", squares, fit.precision)
    return mean, fit.activation_logit, couplings
