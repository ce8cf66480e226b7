"""Inverted dot-product attention routing (Tsai et al. 2020)."""

import dataclasses
from typing import Any

from keras_caps.backend import Tensor, Tensors
from keras_caps.ops import checks
from keras_caps.ops.algorithm import Algorithm, Children
from keras_caps.ops.inverted_attention import portable, reference
from keras_caps.ops.votes import Routed, Votes


@dataclasses.dataclass(frozen=True)
class InvertedAttention(Algorithm):
    """It takes the layer norm's `gamma` and `beta`, each `[dim]`.

    Its activations are all 1.
    """

    iterations: int
    pools = has_sound_reference = True

    def __post_init__(self) -> None:
        checks.positive_int("iterations", self.iterations)

    def reference(self, children: Children, *tensors: Tensor) -> Tensors:
        gamma, beta = tensors
        return reference.route(children, gamma, beta, self.iterations)

    def portable(self, votes: Votes, gamma: Tensor, beta: Tensor) -> Routed:
        return portable.route(votes, gamma, beta, self.iterations)

    def kernels(self) -> Any:
        from keras_caps.ops.inverted_attention.kernels import InvertedAttentionKernels

        return InvertedAttentionKernels(self)
