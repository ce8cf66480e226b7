"""What an algorithm supplies to have a CPU kernel."""

import dataclasses
from typing import Any, ClassVar

from keras_caps.backend.native.ir import Whole
from keras_caps.ops.fused.bundle import Bundle
from keras_caps.ops.fused.lanes import Arena, Array
from keras_caps.ops.fused.layout import Sizes
from keras_caps.ops.fused.wave import Wave


@dataclasses.dataclass(frozen=True)
class Kernels:
    """The kernel path of `algorithm`, whose tensors are its *settings*.

    Attributes:
        measures: The numbers that each parent has in the result `activation`.
        independent_parents: No parent depends on another, so given votes can make each
            parent a row of its own.
        settings_by_child: The settings have a row for each child, as the transform's
            weights do, and `Bundle.settings` gives them. Otherwise they are small, and
            `Tile.settings` does.
        bundle_vectors: About how many vectors of votes a bundle should have.
        fewest_in_bundle: The steps that a bundle has even if that makes it larger.
    """

    algorithm: Any
    measures: int = 1
    independent_parents: ClassVar[bool] = False
    settings_by_child: ClassVar[bool] = False
    bundle_vectors: ClassVar[int] = 1280
    fewest_in_bundle: ClassVar[int] = 4

    @property
    def sweeps(self) -> int:
        """How often the forward pass goes over the votes."""
        return self.algorithm.iterations

    def parent_effort(self, dim: int) -> int:
        """About how many instructions a parent takes, beside those for its votes."""
        return 20 * dim * self.sweeps

    def saved_for_backward(self, new: Arena, sizes: Sizes, steps: Whole) -> Any:
        """Lays out `Tile.saved`, which includes the results `pose` and `activation`."""
        raise NotImplementedError

    def backward_scratch(self, new: Arena, sizes: Sizes, steps: Whole) -> Any:
        """Lays out `Tile.grad`, which has the results' `pose` and `activation` too."""
        raise NotImplementedError

    def block_sums(self, new: Arena, sizes: Sizes) -> Any:
        """Lays out `Bundle.sums`, which a sweep adds to."""
        raise NotImplementedError

    def forward(self, wave: Wave) -> None:
        raise NotImplementedError

    def backward(self, wave: Wave) -> None:
        """Goes from the results' gradients to what `vote_gradients` needs."""
        raise NotImplementedError

    def vote_gradients(self, bundle: Bundle, grad_activation: Array) -> None:
        """Fills `bundle.gradients()`, and adds to the children's `grad_activation`."""
        raise NotImplementedError
