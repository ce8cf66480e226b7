"""What the weightless layers that take any capsules share."""

from typing import Any

from keras_caps.backend import Tensor
from keras_caps.layers import capsules
from keras_caps.layers.base import CapsuleLayer


class Head(CapsuleLayer):
    def build(self, input_shape: Any) -> None:
        self._shapes(input_shape)

    def _shapes(self, input_shape: Any) -> tuple[capsules.Shape, capsules.Shape]:
        return capsules.check_capsules(self, input_shape, None)

    def _read(self, inputs: Any, mask: Any) -> tuple[Tensor, Tensor]:
        self._shapes(capsules.shapes_of(inputs))
        return capsules.read_capsules(inputs, mask, self._wide_dtype)
