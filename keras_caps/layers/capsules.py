"""Reads a layer's input as capsules: checks their shapes and applies their mask."""

from typing import Any

from keras import ops

from keras_caps.ops.backend import Tensor
from keras_caps.ops.checks import shapes_agree

Shape = tuple[Any, ...]

_GRID_AXES = ("", "steps, ", "rows, columns, ")


def _is_shape(value: Any) -> bool:
    return not any(isinstance(item, tuple | list) for item in value)


def capsule_shapes(layer: Any, input_shape: Any) -> tuple[Shape, Shape]:
    """The shapes of the pose and of the activation, which a lone pose implies."""
    if not isinstance(input_shape, dict):
        if _is_shape(input_shape):
            return tuple(input_shape), tuple(input_shape)[:-1]
        if len(input_shape) == 2 and all(map(_is_shape, input_shape)):
            return tuple(input_shape[0]), tuple(input_shape[1])
    raise ValueError(
        f"{type(layer).__name__} expects capsules as `(pose, activation)`, or a lone "
        f"pose. Received: input_shape={input_shape}"
    )


def holds_votes(pose: Shape, activation: Shape) -> bool:
    return len(pose) == 4 and len(activation) == 2


def _advice(given_rank: int, grid_rank: int | None) -> str:
    if given_rank == 2 and not grid_rank:
        return " To turn a feature vector into capsules, put `PrimaryCapsule` between."
    if given_rank > 3 and grid_rank == 0:
        return (
            " For convolutional capsules, put `FlattenCapsules` between, or wrap a "
            "routing layer in `ClassCapsule`."
        )
    if grid_rank and given_rank == grid_rank + 2:
        return f" For a feature map, put `PrimaryConvCapsule{grid_rank}D` between."
    return ""


def check_capsules(
    layer: Any, input_shape: Any, grid_rank: int | None
) -> tuple[Shape, Shape]:
    """Checks for capsules with `grid_rank` spatial axes, or with None any number."""
    pose, activation = capsule_shapes(layer, input_shape)
    name = type(layer).__name__
    grid = "..., " if grid_rank is None else _GRID_AXES[grid_rank]
    if len(pose) < 3 or grid_rank not in (None, len(pose) - 3):
        raise ValueError(
            f"{name} expects poses of shape [batch, {grid}capsules, dim]."
            f"{_advice(len(pose), grid_rank)} Received: pose.shape={pose}"
        )
    if not shapes_agree(pose[:-1], activation):
        raise ValueError(
            f"{name} expects an activation of shape [batch, {grid}capsules], to match "
            f"the pose. Received: pose.shape={pose}, activation.shape={activation}"
        )
    if not isinstance(pose[-1], int) or 0 in pose[1:]:
        raise ValueError(
            f"{name} expects at least one capsule, and a known `dim`. "
            f"Received: pose.shape={pose}"
        )
    return pose, activation


def check_unchanged(layer: Any, axes: str, built: Shape, given: Shape) -> None:
    if not shapes_agree(built, given):
        raise ValueError(
            f"{type(layer).__name__} was built for [{axes}] = {list(built)}, and "
            f"expects the same again. Received: {list(given)}"
        )


def shapes_of(inputs: Any) -> Any:
    def shape(x: Tensor) -> Shape:
        return tuple(x.shape)

    return (
        list(map(shape, inputs)) if isinstance(inputs, tuple | list) else shape(inputs)
    )


def joint_mask(mask: Any) -> Tensor | None:
    """One mask from the pose's and the activation's, either of which may be None."""
    masks = mask if isinstance(mask, tuple | list) else [mask]
    # Keras gives a mask one axis less than its tensor, so the pose's is the finer.
    return next((ops.cast(m, "bool") for m in masks if m is not None), None)


def zero_where_masked(x: Tensor, mask: Tensor | None) -> Tensor:
    """Replaces rather than multiplies, since padding may hold NaN."""
    if mask is None:
        return x
    for _ in range(len(x.shape) - len(mask.shape)):
        mask = mask[..., None]
    return ops.where(mask, x, ops.zeros_like(x))


def read_capsules(inputs: Any, mask: Any, dtype: str) -> tuple[Tensor, Tensor]:
    """`(pose, activation)`, in which a masked capsule is all zero."""
    if isinstance(inputs, tuple | list):
        pose, activation = (ops.cast(x, dtype) for x in inputs)
    else:
        pose = ops.cast(inputs, dtype)
        activation = ops.ones_like(pose[..., 0])
    mask = joint_mask(mask)
    if holds_votes(pose.shape, activation.shape) and mask is not None:
        if len(mask.shape) == 3:
            mask = ops.any(mask, axis=1)
        votes_mask = mask[:, None] if len(mask.shape) == 2 else mask
        return zero_where_masked(pose, votes_mask), zero_where_masked(activation, mask)
    return zero_where_masked(pose, mask), zero_where_masked(activation, mask)


def known_types(layer: Any, pose: Shape) -> Shape:
    if not isinstance(pose[-2], int):
        raise ValueError(
            f"{type(layer).__name__} expects a known number of capsule types. "
            f"Received: pose.shape={pose}"
        )
    return pose
