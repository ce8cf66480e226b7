"""The routing of MIND (Li et al. 2019) and ComiRec-DR (Cen et al. 2020)."""

import dataclasses
import functools
from typing import Any

from keras_caps.backend import Tensor, Tensors
from keras_caps.ops import checks
from keras_caps.ops.algorithm import Algorithm, Children
from keras_caps.ops.interest import portable, reference


@dataclasses.dataclass(frozen=True)
class Interest(Algorithm):
    """It takes the first logits, `[ranks, parents]`, by rank among the active children.

    If the parents are `tied`, votes have an axis of 1 for them. If not, those logits
    are zero.
    """

    iterations: int
    adaptive: bool
    tied: bool
    pools = weighs = has_sound_reference = True
    # XLA makes the folded products slower.
    compiles_well = False

    def __post_init__(self) -> None:
        checks.positive_int("iterations", self.iterations)
        checks.one_of("adaptive", self.adaptive, (True, False))

    def reference(self, children: Children, *tensors: Tensor) -> Tensors:
        return reference.route(children, tensors[0], self.iterations, self.adaptive)

    @property
    def portable(self) -> Any:
        # The votes of tied parents are no larger than the children: none to save.
        if self.tied or self.adaptive:
            return None
        return functools.partial(portable.route, iterations=self.iterations)

    def kernels(self) -> Any:
        from keras_caps.ops.interest.kernels import InterestKernels

        return InterestKernels(self) if self.portable else None
