"""Self-attention routing (Mazzia, Salvetti and Chiaberge 2021)."""

import dataclasses

from keras_caps.backend import Tensor, Tensors
from keras_caps.ops.algorithm import Algorithm, Children
from keras_caps.ops.self_attention import reference


@dataclasses.dataclass(frozen=True)
class SelfAttention(Algorithm):
    """It takes a bias, `[children, parents]`, whose rows children may share in turn."""

    def reference(self, children: Children, *tensors: Tensor) -> Tensors:
        return reference.route(children, *tensors)
