"""The routing of MIND (Li et al. 2019) and ComiRec-DR (Cen et al. 2020)."""

import dataclasses

from keras_caps.backend import Tensor, Tensors
from keras_caps.ops import checks
from keras_caps.ops.algorithm import Algorithm, Children
from keras_caps.ops.interest import reference


@dataclasses.dataclass(frozen=True)
class Interest(Algorithm):
    """It takes the first logits, `[ranks, parents]`, by rank among the active children.

    Votes with an axis of 1 for the parents serve all of them.
    """

    iterations: int
    adaptive: bool

    def __post_init__(self) -> None:
        checks.positive_int("iterations", self.iterations)
        checks.one_of("adaptive", self.adaptive, (True, False))

    def reference(self, children: Children, *tensors: Tensor) -> Tensors:
        return reference.route(children, tensors[0], self.iterations, self.adaptive)
