"""Variational Bayes routing (Ribeiro, Leontidis and Kollias 2020)."""

import dataclasses
from typing import Any

from keras_caps.backend import Tensor, Tensors
from keras_caps.ops import checks
from keras_caps.ops.algorithm import Algorithm, Children
from keras_caps.ops.variational import portable, reference
from keras_caps.ops.votes import Routed, Votes


@dataclasses.dataclass(frozen=True)
class Variational(Algorithm):
    """It gives the mean and the activation's logit, both still to be normalised."""

    iterations: int
    has_sound_reference = True

    def __post_init__(self) -> None:
        checks.positive_int("iterations", self.iterations)

    def reference(self, children: Children, *tensors: Tensor) -> Tensors:
        return reference.route(children, self.iterations)

    def portable(self, votes: Votes) -> Routed:
        return portable.route(votes, self.iterations)

    def kernels(self) -> Any:
        from keras_caps.ops.variational.kernels import VariationalKernels

        return VariationalKernels(self)
