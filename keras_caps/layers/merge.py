"""What the layers that join several sets of capsules share."""

import functools
from typing import Any

from keras import ops

from keras_caps.backend import Tensors
from keras_caps.layers import capsules, grid_masks
from keras_caps.layers.base import CapsuleLayer
from keras_caps.ops import checks


class Merge(CapsuleLayer):
    # Whether the sets may hold different numbers of capsules.
    _any_counts: bool

    def build(self, input_shape: Any) -> None:
        self._pose_shapes(input_shape)

    def _pose_shapes(self, input_shape: Any) -> list[capsules.Shape]:
        name = type(self).__name__
        is_one_set = capsules.is_lone(input_shape) or isinstance(input_shape, dict)
        if not is_one_set and all(map(capsules.is_lone, input_shape)):
            # Tensors of different ranks are a pose and its activation.
            is_one_set = len({*map(len, input_shape)}) > 1
        if is_one_set or len(input_shape) < 2:
            raise ValueError(
                f"{name} expects a list of two or more sets of capsules. "
                f"Received: input_shape={input_shape}"
            )
        poses = [capsules.check_capsules(self, one, None)[0] for one in input_shape]
        self._check_poses(poses)
        return poses

    def _check_poses(self, poses: list[capsules.Shape]) -> None:
        name = type(self).__name__
        fixed = [(*x[:-2], x[-1]) if self._any_counts else x for x in poses]
        if not all(checks.shapes_agree(x, y) for x in fixed for y in fixed):
            but = " but for the number of capsules" * self._any_counts
            raise ValueError(
                f"{name} expects poses of one shape{but}. Received: poses of {poses}"
            )

    def _read(self, inputs: Any, mask: Any) -> list[Tensors]:
        self._pose_shapes(capsules.shapes_of(inputs))
        masks = [None] * len(inputs) if mask is None else mask
        return [
            capsules.read_capsules(*one, self._wide_dtype)
            for one in zip(inputs, masks, strict=True)
        ]

    def compute_output_shape(self, input_shape: Any) -> tuple:
        axes = list(zip(*self._pose_shapes(input_shape), strict=True))
        shape = [next((n for n in sizes if n is not None), None) for sizes in axes]
        if self._any_counts:
            shape[-2] = None if None in axes[-2] else sum(axes[-2])
        return tuple(shape), tuple(shape[:-1])

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        """A position is padding if it is so in every set."""
        masks = previous_mask or [None] * len(inputs)
        each = [grid_masks.positions(*one) for one in zip(inputs, masks, strict=True)]
        if any(present is None for present in each):
            return None
        return grid_masks.of_capsules(functools.reduce(ops.logical_or, each))
