"""How many threads the process can keep busy."""

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

_GROUPS, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable(*variables: str) -> int:
    """The number in the first of these variables that has one, or else the cores."""
    for value in (os.environ.get(name, "") for name in variables):
        if value.isdecimal() and int(value):
            return int(value)
    if hasattr(os, "sched_getaffinity"):
        return within_quota(len(os.sched_getaffinity(0)))
    return os.cpu_count() or 1


def within_quota(count: int) -> int:
    """A container sees all of the machine's cores, and may use only its quota."""
    return min([count, *_quotas()])


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _own_folders() -> Iterator[Path]:
    """Those of this process's control groups, and of the groups above them."""
    for line in _words(_OWN_GROUPS):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or "cpu" in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_GROUPS / controllers / x for x in (own, *own.parents))


@functools.cache
def _quotas() -> list[int]:
    quotas = []
    for folder in _own_folders():
        # Version 2 has one file of quota and period, and version 1 has two.
        names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
        words = [word for name in names for word in _words(folder / name)]
        if len(words) == 2 and all(word.isdecimal() for word in words):
            quotas.append(math.ceil(int(words[0]) / int(words[1])))
    return quotas
