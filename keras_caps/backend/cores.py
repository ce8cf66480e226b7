"""How many threads a framework takes when nobody has told it."""

import os


def usable(*variables: str) -> int:
    """The number in the first of these variables that has one, or the cores."""
    for value in (os.environ.get(name, "") for name in variables):
        if value.isdecimal() and int(value):
            return int(value)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
