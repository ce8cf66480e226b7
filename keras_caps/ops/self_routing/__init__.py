"""Self-routing (Hahn, Pyeon and Kim 2019)."""

import dataclasses

from keras_caps.backend import Tensor, Tensors
from keras_caps.ops.algorithm import Algorithm, Children
from keras_caps.ops.self_routing import reference


@dataclasses.dataclass(frozen=True)
class SelfRouted(Algorithm):
    """It takes a kernel and a bias, whose rows children may share in turn.

    They are `[children, child_dim, parents]` and `[children, parents]`.
    """

    def reference(self, children: Children, *tensors: Tensor) -> Tensors:
        return reference.route(children, *tensors)
