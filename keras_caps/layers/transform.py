"""What the built-in transforms share."""

from collections.abc import Callable, Sequence
from typing import Any

from keras import ops

from keras_caps.backend import Tensors
from keras_caps.layers import capsules
from keras_caps.layers.base import CapsuleLayer, normal
from keras_caps.ops import checks
from keras_caps.ops.transforms import Linear


class Transform(CapsuleLayer):
    """Weights with the children as first axis, and a pure function that uses them."""

    _arguments: tuple[str, ...] = ("num_capsules", "capsule_dim", "shared")
    _maths: type[Linear]

    def __init__(
        self,
        num_capsules: int,
        capsule_dim: int,
        *,
        shared: bool = False,
        kernel_initializer: Any = None,
        kernel_regularizer: Any = None,
        kernel_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_capsules = checks.positive_int("num_capsules", num_capsules)
        self.capsule_dim = checks.positive_int("capsule_dim", capsule_dim)
        self.shared = checks.one_of("shared", shared, (True, False))
        self._set_weight_options(
            "kernel", kernel_initializer, kernel_regularizer, kernel_constraint
        )
        # The routing layer that owns this one may want larger or smaller votes.
        self._gain = 1.0
        # A convolution may want one offset's matrices repeated at its other offsets.
        self._repeats = 1
        # A routing may want a residual transform to start with a bias of this scale.
        self._shared_bias = 0.0

    def build(self, input_shape: Any) -> None:
        (_, children, child_dim), _ = capsules.check_capsules(self, input_shape, 0)
        if not self.shared and not isinstance(children, int):
            raise ValueError(
                f"{type(self).__name__} expects a known number of children, unless it "
                "is shared between them: pass `shared=True`, or to a routing layer "
                f"`share_transform=True`. Received: input_shape={input_shape}"
            )
        self._built_for = (None if self.shared else children, child_dim)
        self._build(1 if self.shared else children, child_dim)

    def _build(self, children: int, child_dim: int) -> None:
        raise NotImplementedError

    def _starting(self, rows: int) -> Callable:
        """The default initialiser of matrices with so many rows."""
        draw = normal(self._gain**2 / rows)
        if self.shared or self._repeats == 1:
            return draw
        return lambda shape, dtype: ops.tile(
            draw((shape[0] // self._repeats, *shape[1:]), dtype),
            (self._repeats, 1, 1, 1),
        )

    def _own_weights(self) -> Sequence[Any]:
        return (self.kernel,)

    def _weights_for(self, children: int | None, child_dim: int) -> Tensors:
        """The weights as `_maths` takes them, if these are the sizes they are for."""
        capsules.check_unchanged(
            self, "children, dim", self._built_for, (children, child_dim)
        )
        return tuple(map(self._wide, self._own_weights()))

    def call(self, inputs: Any, mask: Any = None) -> Tensors:
        capsules.check_capsules(self, capsules.shapes_of(inputs), 0)
        pose, activation = capsules.read_capsules(inputs, mask, self._wide_dtype)
        votes = self._maths().votes(pose, self._weights_for(*pose.shape[1:]))
        return self._as_capsules(votes, activation)

    def compute_output_shape(self, input_shape: Any) -> tuple:
        (batch, children, _), _ = capsules.check_capsules(self, input_shape, 0)
        return (batch, self.num_capsules, children, self.capsule_dim), (batch, children)
