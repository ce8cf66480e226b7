"""Reads a layer's input as capsules: checks their shapes and applies their mask."""

import functools
from collections.abc import Iterable
from typing import Any

from keras import ops

from keras_caps.backend import Tensor
from keras_caps.ops.axes import with_rank
from keras_caps.ops.checks import shapes_agree

Shape = tuple[Any, ...]

GRID_AXES = ("", "steps, ", "rows, columns, ", "planes, rows, columns, ")


def is_lone(input_shape: Any) -> bool:
    """Whether this is the shape of one tensor, and not of several."""
    return isinstance(input_shape, Iterable) and not (
        isinstance(input_shape, dict)
        or any(isinstance(item, tuple | list | dict) for item in input_shape)
    )


def capsule_shapes(layer: Any, input_shape: Any) -> tuple[Shape, Shape]:
    """The shapes of the pose and of the activation, which a lone pose implies.

    The couplings that a routing may return after them are passed over.
    """
    if is_lone(input_shape):
        return tuple(input_shape), tuple(input_shape)[:-1]
    if all(map(is_lone, input_shape)) and not isinstance(input_shape, dict):
        shapes = list(map(tuple, input_shape))
        if len(shapes) == 2 or (
            len(shapes) == 3 and shapes_agree(shapes[2][:-1], shapes[1])
        ):
            return shapes[0], shapes[1]
    raise ValueError(
        f"{type(layer).__name__} expects capsules as `(pose, activation)`, with or "
        "without a routing's couplings after them, or a lone pose. "
        f"Received: input_shape={input_shape}"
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
    grid = "..., " if grid_rank is None else GRID_AXES[grid_rank]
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
    if isinstance(inputs, dict):
        return {name: shapes_of(x) for name, x in inputs.items()}
    if isinstance(inputs, tuple | list):
        return list(map(shapes_of, inputs))
    return tuple(inputs.shape)


def _masks(mask: Any) -> list[Tensor]:
    """Those of the pose and of the activation, as far as there are any."""
    masks = mask[:2] if isinstance(mask, tuple | list) else [mask]
    return [ops.cast(m, "bool") for m in masks if m is not None]


def joint_mask(mask: Any) -> Tensor | None:
    """One mask from the pose's and the activation's, either of which may be None."""
    if not (masks := _masks(mask)):
        return None
    rank = max(len(m.shape) for m in masks)
    return functools.reduce(ops.logical_and, [with_rank(m, rank) for m in masks])


def check_mask(mask: Tensor | None, shape: Shape) -> None:
    """A mask has the first axes of `shape`, or all of them. A size of 1 broadcasts."""
    if mask is None:
        return
    given = tuple(None if isinstance(n, int) and n == 1 else n for n in mask.shape)
    if not shapes_agree(given, tuple(shape)[: len(given)]):
        raise ValueError(
            f"Expected a mask of shape {tuple(shape)}, or of its first axes. "
            f"Received: mask.shape={tuple(mask.shape)}"
        )


def zero_where_masked(x: Tensor, mask: Tensor | None) -> Tensor:
    """Replaces rather than multiplies, since padding may hold NaN."""
    if mask is None:
        return x
    return ops.where(with_rank(mask, len(x.shape)), x, ops.zeros_like(x))


def read_capsules(inputs: Any, mask: Any, dtype: str) -> tuple[Tensor, Tensor]:
    """`(pose, activation)`, in which a masked capsule is all zero."""
    if isinstance(inputs, tuple | list):
        pose, activation = (ops.cast(x, dtype) for x in inputs[:2])
    else:
        pose = ops.cast(inputs, dtype)
        activation = ops.ones(ops.shape(pose)[:-1], dtype)
    if holds_votes(pose.shape, activation.shape):
        # A mask of the votes has an axis for the parents.
        mask = joint_mask(
            [ops.any(m, axis=1) if len(m.shape) == 3 else m for m in _masks(mask)]
        )
        check_mask(mask, activation.shape)
        votes_mask = None if mask is None else ops.expand_dims(mask, 1)
        return zero_where_masked(pose, votes_mask), zero_where_masked(activation, mask)
    for one in _masks(mask):
        check_mask(one, activation.shape)
    mask = joint_mask(mask)
    return zero_where_masked(pose, mask), zero_where_masked(activation, mask)


def known_types(layer: Any, pose: Shape) -> Shape:
    if not isinstance(pose[-2], int):
        raise ValueError(
            f"{type(layer).__name__} expects a known number of capsule types. "
            f"Received: pose.shape={pose}"
        )
    return pose
