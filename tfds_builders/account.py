"""The account of a build: what was read, what was left out, and what came of it."""

import collections
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfds_builders.errors import DataWarning

SPLITS = ("train", "validation", "test")


class Account:
    """Counts that the readers add to. It holds nothing about any one patient."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.rows: collections.Counter[str] = collections.Counter()
        self.stays: collections.Counter[str] = collections.Counter()
        self.events: collections.Counter[str] = collections.Counter()
        self.published: dict[str, dict[str, int]] = {}
        self.splits: collections.Counter[str] = collections.Counter()
        self._positive: dict[str, Any] = dict.fromkeys(SPLITS, 0)
        self._known: dict[str, Any] = dict.fromkeys(SPLITS, 0)
        self._steps = 0
        self._steps_observed: Any = 0
        self._stays_observed: Any = 0

    def warn(self, message: str) -> None:
        self.warnings.append(message)
        warnings.warn(message, DataWarning, stacklevel=2)

    def add_example(
        self, split: str, masks: np.ndarray, labels: np.ndarray, known: np.ndarray
    ) -> None:
        """Counts one stay; `masks` is `[steps, variables]`."""
        self.splits[split] += 1
        self._positive[split] += labels * known
        self._known[split] += known.astype(int)
        observed = np.count_nonzero(masks, axis=0)
        self._steps += len(masks)
        self._steps_observed += observed
        self._stays_observed += (observed > 0).astype(int)

    def to_json(
        self, labels: Sequence[str], variables: Sequence[str]
    ) -> dict[str, Any]:
        def frequency(split: str, label: int) -> float | None:
            known = self._known[split][label] if self.splits[split] else 0
            return float(self._positive[split][label] / known) if known else None

        return {
            "notes": self.notes,
            "warnings": self.warnings,
            "rows": dict(self.rows),
            "stays": {name: int(count) for name, count in self.stays.items()},
            "events": {name: int(count) for name, count in self.events.items()},
            "splits": {split: self.splits[split] for split in SPLITS},
            "label_frequencies": {
                name: {split: frequency(split, index) for split in SPLITS}
                for index, name in enumerate(labels)
            },
            "observed": {
                name: {
                    "stays": float(self._stays_observed[index] / self.splits.total()),
                    "hours": float(self._steps_observed[index] / self._steps),
                }
                for index, name in enumerate(variables)
            },
            "published": self.published,
        }


_TITLES = {
    "rows": "Rows read",
    "stays": "Stays",
    "events": "Events",
    "splits": "Splits",
    "label_frequencies": "Label frequencies",
    "observed": "Observed in this share of",
    "published": "Against the published counts",
}
_NAME_WIDTH = 54


def _line(name: str, cells: Sequence[float | str | None]) -> str:
    def show(cell: float | str | None) -> str:
        if isinstance(cell, float):
            return f"{cell:.1%}"
        return f"{cell:,}" if isinstance(cell, int) else cell or "-"

    if len(name) > _NAME_WIDTH:
        name = name[: _NAME_WIDTH - 3] + "..."
    return name.ljust(_NAME_WIDTH) + "".join(show(cell).rjust(12) for cell in cells)


def format_account(account: Mapping[str, Any]) -> str:
    """Lays out `builder.info.metadata["account"]` as text."""
    lines = list(account["notes"])
    for key, title in _TITLES.items():
        if not (section := account.get(key)):
            continue
        first = next(iter(section.values()))
        lines += ["", _line(title, list(first)) if isinstance(first, dict) else title]
        for name, row in section.items():
            cells = list(row.values()) if isinstance(row, dict) else [row]
            lines.append(_line(f"  {name}", cells))
    for warning in account["warnings"]:
        lines += ["", textwrap.fill(f"Warning: {warning}", 88, break_long_words=False)]
    return "\n".join(lines)
