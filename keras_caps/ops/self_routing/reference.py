"""Self-routing as its authors' code has it, with divisors that cannot be zero."""

from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.ops.algorithm import Children
from keras_caps.ops.vectors import einsum

EPSILON = 1e-7


def _logits(pose: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    (batch, children, child_dim), (rows, _, parents) = ops.shape(pose), kernel.shape
    pose = ops.reshape(pose, (batch * (children // rows), rows, child_dim))
    logits = einsum("bni,nip->bnp", pose, kernel) + bias
    return ops.swapaxes(ops.reshape(logits, (batch, children, parents)), 1, 2)


def route(children: Children, kernel: Tensor, bias: Tensor) -> Tensors:
    couplings = children.softmax(_logits(children.pose, kernel, bias))
    shares = couplings * ops.expand_dims(children.activation, 1)
    weight = ops.sum(shares, axis=-1)  # [batch, parents]
    total = einsum("bpn,bpnd->bpd", shares, children.votes)
    pose = total / ops.expand_dims(weight + EPSILON, -1)
    activation = weight / (ops.sum(children.activation, -1, keepdims=True) + EPSILON)
    # So that a pose that is not finite shows, and that a class layer's transform has
    # a gradient, of zero, where Keras would warn of none.
    return pose, activation + 0 * ops.sum(pose, axis=-1), couplings
