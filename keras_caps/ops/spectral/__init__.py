"""Spectral routing (Bahadori 2018): the top singular vector of the votes."""

import dataclasses
from typing import Any

from keras_caps.backend import Tensor, Tensors
from keras_caps.ops import checks, select
from keras_caps.ops.algorithm import Algorithm, Children
from keras_caps.ops.spectral import portable, reference
from keras_caps.ops.votes import Routed, Votes

SOLVERS = ("auto", "svd")


@dataclasses.dataclass(frozen=True)
class Spectral(Algorithm):
    """In place of an activation it gives `s1^2 / sum(s^2)`."""

    solver: str
    fails_in_int8 = True

    def __post_init__(self) -> None:
        checks.one_of("solver", self.solver, SOLVERS)

    @property
    def compiles_well(self) -> bool:
        # XLA's own SVD is some twenty times slower than TensorFlow's.
        return self.solver != "svd"

    def _kernel_loses(self, children: int, dim: int) -> bool:
        # Only the portable path turns to the children's own, smaller Gram matrix.
        return dim >= max(32, 4 * children)

    def reference(self, children: Children, *tensors: Tensor) -> Tensors:
        return reference.route(children)

    def portable(self, votes: Votes) -> Routed:
        return portable.route(votes, self.solver)

    def kernels(self) -> Any:
        from keras_caps.ops.spectral.kernels import SpectralKernels

        return SpectralKernels(self) if self.solver == "auto" else None


def spectral_routing(
    votes: Tensor,
    *,
    solver: str = "auto",
    return_couplings: bool = False,
    compute_path: str = "auto",
) -> Tensors:
    """Finds the line that the votes lie closest to.

    The pose points along the sum of the votes. Where the two are orthogonal, it
    points along the fixed vector `1 / (pi + arange(dim))`.

    Args:
        votes: `[..., parents, children, dim]`, weighted by the children's activations.
        solver: `"auto"` finds only the top vector, by squaring the Gram matrix.
            `"svd"` runs the backend's full decomposition.
        return_couplings: Also return each child's share of each parent's `s1^2`,
            `[..., parents, children]`. A parent's shares sum to 1.
        compute_path: As for `Routing`.

    Returns:
        The top right singular vectors `[..., parents, dim]`, and the ratios
        `s1^2 / sum(s^2)`, `[..., parents]`, then the couplings if they were asked for.
        All-zero votes give zero for each.

    Example:

    >>> pose, ratio = keras_caps.ops.spectral_routing(np.ones((2, 25, 32, 15)))
    >>> round(float(ratio[0, 0]), 4)
    1.0
    """
    options = select.Options(compute_path, return_couplings)
    return select.on_votes(Spectral(solver), options, votes)
