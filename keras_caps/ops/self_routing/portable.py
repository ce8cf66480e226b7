"""The portable path of self-routing."""

from keras import ops

from keras_caps.backend import Tensor
from keras_caps.ops.self_routing.reference import EPSILON
from keras_caps.ops.vectors import einsum
from keras_caps.ops.votes import Routed, Votes


def _logits(pose: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    """`[parents, children, batch]`."""
    (children, child_dim, batch), (rows, _, parents) = ops.shape(pose), kernel.shape
    pose = ops.reshape(pose, (children // rows, rows, child_dim, batch))
    logits = einsum("nip,gnib->pgnb", kernel, pose)
    logits = logits + ops.reshape(ops.transpose(bias), (parents, 1, rows, 1))
    return ops.reshape(logits, (parents, children, batch))


def route(votes: Votes, kernel: Tensor, bias: Tensor) -> Routed:
    child_pose, child_activation = votes.children()
    couplings = votes.couple(_logits(child_pose, kernel, bias), axis=0)
    weight = ops.sum(couplings * child_activation, axis=1)
    pose = votes.weigh(couplings) / ops.expand_dims(weight + EPSILON, 1)
    activation = weight / (ops.sum(child_activation, axis=0) + EPSILON)
    # The zero has the same reasons as in the reference.
    return Routed(pose, activation + 0 * ops.sum(pose, axis=1), lambda: couplings)
