"""What a routing algorithm is, and what it is given."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.ops.axes import to_rows
from keras_caps.ops.geometry import Geometry, Grid, Window
from keras_caps.ops.transforms import Linear


@dataclasses.dataclass(frozen=True)
class Wiring:
    """How to read the tensors `(pose, activation, *weights)` that every path takes.

    With no `transform`, the first holds votes, `[batch, *windows, parents, ...]`.
    """

    transform: Linear | None = None
    geometry: Geometry = Geometry()
    weight_count: int = 0

    def split(self, tensors: Sequence[Any]) -> tuple[tuple, tuple]:
        """The transform's weights, and what follows them."""
        return tuple(tensors[: self.weight_count]), tuple(tensors[self.weight_count :])


class Children:
    """What a routing makes its parents from. Nothing is computed until it is read.

    In a convolution, `batch` counts every window of every example. A masked child has
    activation 0. A routing layer makes this object: do not make one yourself.
    """

    def __init__(self, wiring: Wiring, *tensors: Tensor) -> None:
        # Votes may be followed by the poses that they were made from.
        self._wiring, self._tensors = wiring, tensors

    @property
    def _peers(self) -> Any:
        window, shape = self._wiring.geometry, ops.shape(self._tensors[1])[1:-1]
        if not isinstance(window, Window):
            return None
        return window.peers(
            window.output_grid(shape) if self._wiring.transform else shape
        )

    @property
    def pose(self) -> Tensor | None:
        """`[batch, children, child_dim]`, or None if the layer was handed votes."""
        poses = self._tensors[:1] if self._wiring.transform else self._tensors[2:]
        return self._wiring.geometry.rows(poses[0]) if poses else None

    @functools.cached_property
    def activation(self) -> Tensor:
        """`[batch, children]`."""
        activation = self._tensors[1]
        if self._wiring.transform is None:
            return to_rows(activation, 1)
        return ops.squeeze(
            self._wiring.geometry.rows(ops.expand_dims(activation, -1)), -1
        )

    @functools.cached_property
    def votes(self) -> Tensor:
        """`[batch, parents, children, dim]`."""
        (pose, activation, *weights), transform = self._tensors, self._wiring.transform
        if transform is None:
            return to_rows(pose, 3)
        return self._wiring.geometry.votes(
            lambda x, a: (transform.votes(x, tuple(weights)), a), pose, activation
        )[0]

    @property
    def _parents(self) -> Any:
        """Their number, without making the votes."""
        if transform := self._wiring.transform:
            return transform.vote_shape([x.shape for x in self._tensors[2:]])[0]
        return ops.shape(self._tensors[0])[-3]

    @property
    def weighted_votes(self) -> Tensor:
        """The votes, each times its child's activation."""
        (pose, activation, *weights), wiring = self._tensors, self._wiring
        is_shifted = isinstance(wiring.geometry, Grid) and wiring.geometry.entries
        if wiring.transform and wiring.transform.is_linear and not is_shifted:
            # Weighting the poses is cheaper, since there are fewer of them than votes.
            pose = pose * ops.expand_dims(activation, -1)
            return Children(wiring, pose, activation, *weights).votes
        return self.votes * ops.expand_dims(ops.expand_dims(self.activation, 1), -1)

    def softmax(self, logits: Tensor | None) -> Tensor:
        """Couplings `[batch, parents, children]` that sum to 1 for each child.

        In a convolution the sum is over all the windows that hold the child.
        None stands for logits that are all equal.
        """
        peers = self._peers
        if logits is None:
            (batch, children), parents = ops.shape(self.activation), self._parents
            even = ops.ones_like(self.activation) / ops.cast(
                parents, self.activation.dtype
            )
            if peers:
                ones = ops.transpose(ops.ones_like(even))
                even = even / ops.transpose(peers(ones, "sum"))
            return ops.broadcast_to(
                ops.expand_dims(even, 1), (batch, parents, children)
            )
        if peers is None:
            return ops.softmax(logits, axis=1)

        # Each window sums first. Windows then exchange one number per child.
        own = ops.transpose(ops.logsumexp(logits, axis=1))
        top = peers(ops.stop_gradient(own), "max")
        shared = top + ops.log(peers(ops.exp(own - top), "sum"))
        return ops.exp(logits - ops.expand_dims(ops.transpose(shared), 1))


class Algorithm:
    """The maths of a routing: a frozen dataclass of its constants, with no weights.

    Only `reference` is required. The library's own add two faster paths, whose form may
    change: `portable(votes, *tensors)` on `ops.votes.Votes`, and `kernels()`, which
    gives an `ops.fused.kernels.Kernels`.

    Attributes:
        needs: What the faster paths read, which decides how the votes may be held.
            With `"sums"` they only pool the votes by their agreement with a query, so
            a linear transform's votes are never made. With `"children"` they also
            weigh each child or read its pose, which takes a built-in transform. With
            `"votes"` they read every vote.
        suits_accelerators: Whether `portable`, which is tuned for a CPU, also costs a
            GPU less than `batch_first` does, by `benchmarks/gpu_counts.py`.
    """

    portable: Any = None
    kernels: Any = None
    needs: ClassVar[Literal["sums", "children", "votes"]] = "votes"
    suits_accelerators: ClassVar[bool] = False

    @property
    def compiles_well(self) -> bool:
        """Whether `jit_compile="auto"` may compile the portable path."""
        # XLA slows down the products that weigh each child.
        return self.needs != "children"

    def kernel_is_slower(self, children: int, dim: int) -> bool:
        """Whether the portable path is known to be the faster at these sizes."""
        return False

    def batch_first(self, children: Children, *tensors: Tensor) -> Tensors:
        """The portable path for exports, for accelerators and for the smallest batches.

        It is the reference, unless that does not convert or has no finite gradient.
        """
        return self.reference(children, *tensors)

    def reference(self, children: Children, *tensors: Tensor) -> Tensors:
        """The paper's formulas, in `keras.ops`.

        Args:
            children: The votes and activations.
            *tensors: What the layer passed to `run`, such as its weights.

        Returns:
            The pose `[batch, parents, dim]`, the activation `[batch, parents]` and, if
            it has them, the couplings `[batch, parents, children]`.
        """
        raise NotImplementedError
