"""Notices a number whose point or comma may as well separate thousands."""

import functools
import threading
from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from tfds_builders.errors import DataError

_NAMES = {".": "point", ",": "comma"}


def two_readings(number: str) -> str:
    whole = number.replace(",", "").replace(".", "")
    return f"{number} may be {whole} or {float(number.replace(',', '.'))}"


def grouped(marks: str) -> str:
    """Gives the pattern of numbers such as 1.250, with one of `marks`."""
    return rf"^[+-]?[1-9]\d{{0,2}}[{marks}]\d{{3}}$"


class DecimalMarks:
    """Remembers the marks in a file's numbers, which threads read in blocks."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # By mark: where the first number with it is, and the first that is unclear.
        self._used: dict[str, Callable[[], str]] = {}
        self._unclear: dict[str, tuple[Callable[[], str], str]] = {}

    def check(self, file: object, text: pa.Array, place: Callable[[int], str]) -> None:
        def first(pattern: str) -> int:
            return pc.index(pc.match_substring_regex(text, pattern), True).as_py()

        for mark in _NAMES:
            if (row := first(rf"^[+-]?\d*[{mark}]\d+$")) < 0:
                continue
            unclear = first(grouped(mark))
            with self._lock:
                self._used.setdefault(mark, functools.partial(place, row))
                if unclear >= 0:
                    where = functools.partial(place, unclear)
                    self._unclear.setdefault(mark, (where, text[unclear].as_py()))
        for mark, other in (".,", ",."):
            if mark in self._unclear and other in self._used:
                found, number = self._unclear[mark]
                raise DataError(
                    f"{file}, {found()}: {two_readings(number)}, since the decimal "
                    f"marks are mixed: {self._used[other]()} has a decimal "
                    f"{_NAMES[other]}. Save the numbers with one decimal mark and no "
                    "thousands separator."
                )
