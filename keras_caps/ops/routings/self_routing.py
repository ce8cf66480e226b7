"""Self-routing (Hahn, Pyeon and Kim 2019).

The formulas are those of the authors' code, with divisors that cannot be zero.
"""

import dataclasses
from typing import Any

from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.ops.algorithm import Algorithm, Children
from keras_caps.ops.vectors import einsum, pooled
from keras_caps.ops.votes import Routed, Votes

EPSILON = 1e-7


@dataclasses.dataclass(frozen=True)
class SelfRouted(Algorithm):
    """It takes a kernel, `[rows, child_dim, parents]`, and a bias, `[rows, parents]`.

    Child `i` has the row `i % rows`. Adding `0 * pose` to the activation passes NaN on.
    It also gives a class layer's transform a gradient of zero, where Keras would warn
    that it has none.
    """

    needs = "children"
    suits_accelerators = True

    def reference(self, children: Children, *tensors: Tensor) -> Tensors:
        (kernel, bias), child_pose = tensors, children.pose
        (batch, count, child_dim), (rows, parents) = ops.shape(child_pose), bias.shape
        child_pose = ops.reshape(child_pose, (batch * (count // rows), rows, child_dim))
        logits = einsum("bni,nip->bnp", child_pose, kernel) + bias
        logits = ops.swapaxes(ops.reshape(logits, (batch, count, parents)), 1, 2)

        couplings = children.softmax(logits)
        shares = couplings * ops.expand_dims(children.activation, 1)
        weight = ops.sum(shares, axis=-1)  # [batch, parents]
        total = pooled(shares, children.votes)
        pose = total / ops.expand_dims(weight + EPSILON, -1)
        mass = ops.sum(children.activation, -1, keepdims=True)
        return pose, weight / (mass + EPSILON) + 0 * ops.sum(pose, axis=-1), couplings

    def portable(self, votes: Votes, kernel: Tensor, bias: Tensor) -> Routed:
        child_pose, child_activation = votes.children()
        (count, child_dim, batch), (rows, parents) = ops.shape(child_pose), bias.shape
        child_pose = ops.reshape(child_pose, (count // rows, rows, child_dim, batch))
        logits = einsum("nip,gnib->pgnb", kernel, child_pose)
        logits = logits + ops.reshape(ops.transpose(bias), (parents, 1, rows, 1))

        couplings = votes.couple(ops.reshape(logits, (parents, count, batch)), axis=0)
        weight = ops.sum(couplings * child_activation, axis=1)
        pose = votes.weigh(couplings) / ops.expand_dims(weight + EPSILON, 1)
        activation = weight / (ops.sum(child_activation, axis=0) + EPSILON)
        return Routed(pose, activation + 0 * ops.sum(pose, axis=1), lambda: couplings)

    def kernels(self) -> Any:
        from keras_caps.ops.routings.self_routing_kernel import SelfKernels

        return SelfKernels(self)
