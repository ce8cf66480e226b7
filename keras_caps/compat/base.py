"""What the stand-ins share."""

from typing import Any

from keras import ops

from keras_caps.backend import Tensor, Tensors
from keras_caps.layers import capsules
from keras_caps.layers.base import CapsuleLayer
from keras_caps.ops import Algorithm, Children, checks, select
from keras_caps.ops.algorithm import Wiring
from keras_caps.ops.routings.agglomerative import Agglomerative
from keras_caps.ops.transforms import Linear


class StandIn(CapsuleLayer):
    _arguments: tuple[str, ...] = ("num_capsule", "dim_capsule", "routings")
    share_weights = False

    def __init__(
        self, num_capsule: int, dim_capsule: int, routings: int, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.num_capsule = checks.positive_int("num_capsule", num_capsule)
        self.dim_capsule = checks.positive_int("dim_capsule", dim_capsule)
        self.routings = checks.positive_int("routings", routings)

    def _sizes(self, input_shape: Any) -> tuple[int, int]:
        """The children that have weights of their own, and their size."""
        if capsules.is_lone(input_shape) and len(input_shape) == 3:
            sizes = 1 if self.share_weights else input_shape[1], input_shape[2]
            if None not in sizes:
                return sizes
        raise ValueError(
            f"{type(self).__name__} expects one tensor of shape [batch, children, "
            "dim], with a known `dim` and, unless they share weights, a known number "
            f"of children. Received: input_shape={input_shape}"
        )

    def _route(
        self,
        algorithm: Algorithm,
        inputs: Tensor,
        mask: Tensor | None,
        training: bool | None,
        kernel: Tensor,
        *settings: Tensor,
    ) -> Tensors:
        """`kernel` is `[children, child_dim, parents, dim]`."""
        sizes = self._sizes(capsules.shapes_of(inputs))
        capsules.check_unchanged(self, "children, dim", kernel.shape[:2], sizes)
        given = capsules.read_capsules(inputs, mask, self._wide_dtype)
        children = Children(Wiring(Linear(), weight_count=1), *given, kernel)
        options = select.Options("auto", jit_compile="auto", training=bool(training))
        return select.run(algorithm, options, children, *settings)[0]

    def compute_output_shape(self, input_shape: Any) -> tuple:
        self._sizes(input_shape)
        return input_shape[0], self.num_capsule, self.dim_capsule


class TextStandIn(StandIn):
    """Its logits are agreements with unit vectors, and do not add up over the rounds.

    That is agglomerative routing at a temperature of 1, on votes left as they are.
    """

    _arguments = (*StandIn._arguments, "share_weights")

    def __init__(
        self,
        num_capsule: int,
        dim_capsule: int,
        routings: int = 3,
        *,
        share_weights: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_capsule, dim_capsule, routings, **kwargs)
        self.share_weights = checks.one_of(
            "share_weights", share_weights, (True, False)
        )

    def build(self, input_shape: Any) -> None:
        shape = *self._sizes(input_shape), self.num_capsule * self.dim_capsule
        self.W = self.add_weight(
            shape=shape,
            initializer="glorot_uniform",
            name="capsule_kernel",
            autocast=False,
        )

    def _parents(
        self, inputs: Tensor, mask: Tensor | None, training: bool | None
    ) -> Tensors:
        shape = *self.W.shape[:2], self.num_capsule, self.dim_capsule
        kernel = ops.reshape(self._wide(self.W), shape)
        temperatures = ops.ones((self.routings,), self._wide_dtype)
        algorithm = Agglomerative(self.routings)
        return self._route(algorithm, inputs, mask, training, kernel, temperatures)
