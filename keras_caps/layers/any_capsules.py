"""What the layers that take capsules with any grid, or with none, share."""

from typing import Any

from keras_caps.backend import Tensor
from keras_caps.layers import capsules
from keras_caps.layers.base import CapsuleLayer


class AnyCapsulesLayer(CapsuleLayer):
    def build(self, input_shape: Any) -> None:
        self._shapes(input_shape)

    def _shapes(self, input_shape: Any) -> tuple[capsules.Shape, capsules.Shape]:
        return capsules.check_capsules(self, input_shape, None)

    def _read(self, inputs: Any, mask: Any) -> tuple[Tensor, Tensor]:
        self._shapes(capsules.shapes_of(inputs))
        return capsules.read_capsules(inputs, mask, self._wide_dtype)


class ActivationReader(AnyCapsulesLayer):
    """A layer that goes by the activations, and so has no use for a lone pose."""

    _was_stored_with_lone_pose = False

    def build_from_config(self, config: dict[str, Any]) -> None:
        # Up to release 0.2 a lone pose was accepted, and such models must still open.
        shapes = config.get("shapes_dict") or config
        shape = shapes.get("input_shape") or shapes.get("inputs_shape")
        self._was_stored_with_lone_pose = capsules.is_lone(shape)
        super().build_from_config(config)

    def _shapes(self, input_shape: Any) -> tuple[capsules.Shape, capsules.Shape]:
        shapes = super()._shapes(input_shape)
        if capsules.is_lone(input_shape) and not self._was_stored_with_lone_pose:
            raise ValueError(
                f"{type(self).__name__} expects `(pose, activation)`, since a lone "
                "tensor has no activations. For squashed vectors, whose length is the "
                "activation, put `CapsulesFromVectors` before it. "
                f"Received: input_shape={input_shape}"
            )
        return shapes
