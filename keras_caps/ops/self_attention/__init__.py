"""Self-attention routing (Mazzia, Salvetti and Chiaberge 2021)."""

import dataclasses
from typing import Any

from keras_caps.backend import Tensor, Tensors
from keras_caps.ops.algorithm import Algorithm, Children
from keras_caps.ops.self_attention import portable, reference
from keras_caps.ops.votes import Routed, Votes


@dataclasses.dataclass(frozen=True)
class SelfAttention(Algorithm):
    """It takes a bias, `[children, parents]`, whose rows children may share in turn."""

    pools = weighs = has_sound_reference = True
    # XLA makes the folded products slower.
    compiles_well = False
    iterations = 2  # to a kernel: the plain sum, then the coupled one

    def reference(self, children: Children, *tensors: Tensor) -> Tensors:
        return reference.route(children, *tensors)

    def portable(self, votes: Votes, bias: Tensor) -> Routed:
        return portable.route(votes, bias)

    def kernels(self) -> Any:
        from keras_caps.ops.self_attention.kernels import SelfAttentionKernels

        return SelfAttentionKernels(self)
