"""Argument checks that the ops and the layers share."""

import math
import numbers
from collections.abc import Collection, Sequence
from typing import Any

Shape = Sequence[int | None]


def is_number(value: Any) -> bool:
    return (
        isinstance(value, numbers.Real)
        and not isinstance(value, bool)
        and math.isfinite(value)
    )


def positive_int(name: str, value: Any) -> int:
    if not (is_number(value) and isinstance(value, numbers.Integral)) or value < 1:
        raise ValueError(
            f"Expected `{name}` to be a positive integer. Received: {name}={value!r}"
        )
    return int(value)


def positive_number(name: str, value: Any) -> float:
    if not is_number(value) or value <= 0:
        raise ValueError(
            f"Expected `{name}` to be a positive number. Received: {name}={value!r}"
        )
    return float(value)


def one_of(name: str, value: Any, choices: Collection[Any]) -> Any:
    if value not in tuple(choices):
        raise ValueError(
            f"Expected `{name}` to be one of {tuple(choices)}. "
            f"Received: {name}={value!r}"
        )
    return value


def shapes_agree(first: Shape, second: Shape) -> bool:
    """Whether the shapes can be equal. Only a plain integer is a known size."""
    return len(first) == len(second) and all(
        a == b
        for a, b in zip(first, second, strict=True)
        if isinstance(a, int) and isinstance(b, int)
    )


def check_votes(votes: Shape, activation: Shape | None = None) -> None:
    if len(votes) < 3 or 0 in tuple(votes)[-3:]:
        raise ValueError(
            "Expected votes of shape [..., parents, children, dim], with at least "
            f"one of each. Received: votes.shape={tuple(votes)}"
        )
    *leading, _, children, _ = votes
    if activation is not None and not shapes_agree([*leading, children], activation):
        raise ValueError(
            "Expected an activation of shape [..., children] for votes of shape "
            f"[..., parents, children, dim]. Received: votes.shape={tuple(votes)}, "
            f"activation.shape={tuple(activation)}"
        )
