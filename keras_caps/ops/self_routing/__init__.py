"""Self-routing (Hahn, Pyeon and Kim 2019)."""

import dataclasses
from typing import Any

from keras_caps.backend import Tensor, Tensors
from keras_caps.ops.algorithm import Algorithm, Children
from keras_caps.ops.self_routing import portable, reference
from keras_caps.ops.votes import Routed, Votes


@dataclasses.dataclass(frozen=True)
class SelfRouted(Algorithm):
    """It takes a kernel and a bias, whose rows children may share in turn.

    They are `[children, child_dim, parents]` and `[children, parents]`.
    """

    pools = weighs = has_sound_reference = True
    # XLA makes the folded products slower.
    compiles_well = False

    def reference(self, children: Children, *tensors: Tensor) -> Tensors:
        return reference.route(children, *tensors)

    def portable(self, votes: Votes, kernel: Tensor, bias: Tensor) -> Routed:
        return portable.route(votes, kernel, bias)

    def kernels(self) -> Any:
        from keras_caps.ops.self_routing.kernels import SelfKernels

        return SelfKernels(self)
