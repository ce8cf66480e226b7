"""The errors that a user can fix, as opposed to bugs."""

from collections.abc import Sequence
from typing import Any


class InputError(ValueError):
    """The data, settings or folder given cannot be used; the message says why."""


class Diverged(InputError):
    """Training gave no epoch with a finite loss and validation score."""


def listed(names: Sequence[Any], most: int = 20) -> str:
    """Users' names for a message: quoted, and not too many or too long."""
    shown = ", ".join(repr(str(name)[:80]) for name in names[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown
