"""What a cohort's columns of labels are: yes or no, one of some classes, or numbers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_caps.experiments.runs.errors import InputError
from keras_caps.models.pooled_quantiles import SMALLEST_GROUP, pooled_quantiles

CLASS, NUMBER = "class", "number"
_KNOTS = 101


class LabelKinds:
    """Finds the columns of each kind.

    A label of classes has a yes-or-no column `label=class` for each. A number has one
    column, with NaN for unknown, and a network learns its rank from 0 to 1. So every
    output is trained alike, whatever a number's unit and however skewed it is.

    Args:
        names: The columns' names.
        kinds: Maps a label to `"class"` or `"number"`. The others are yes or no.
    """

    def __init__(
        self, names: Sequence[str], kinds: Mapping[str, str] | None = None
    ) -> None:
        self.names, self.kinds = list(names), dict(kinds or {})
        self.is_number = np.array([self.kinds.get(n) == NUMBER for n in names], bool)
        self.classes = {
            label: [i for i, name in enumerate(names) if name.startswith(f"{label}=")]
            for label, kind in self.kinds.items()
            if kind == CLASS
        }
        for label, kind in self.kinds.items():
            is_number = kind == NUMBER and label in names
            if not is_number and len(self.classes.get(label, ())) < 2:
                raise InputError(
                    "`kinds` must map a label's name to 'number', or to 'class' where "
                    "two or more labels are named like 'name=a' and 'name=b'. "
                    f"Received: {label!r}: {kind!r}"
                )

    @property
    def columns(self) -> dict[str, list[int]]:
        """Those of each label, as a table of labels names it."""
        in_classes = {i for columns in self.classes.values() for i in columns}
        alone = {name: [i] for i, name in enumerate(self.names) if i not in in_classes}
        return alone | self.classes

    @property
    def risks(self) -> list[int]:
        """The columns that a model gives a probability for."""
        return np.flatnonzero(~self.is_number).tolist()

    @property
    def numbers(self) -> list[int]:
        return np.flatnonzero(self.is_number).tolist()

    def is_known(self, labels: np.ndarray) -> np.ndarray:
        return np.where(self.is_number, ~np.isnan(labels), labels >= 0)

    def without_numbers(self, labels: np.ndarray) -> np.ndarray:
        """The labels with every number unknown."""
        return np.where(self.is_number, np.float32(-1), labels)

    def outputs(
        self,
        train_labels: np.ndarray,
        patients: np.ndarray | None = None,
        smallest_group: int = SMALLEST_GROUP,
    ) -> dict[str, Any]:
        """How a network's scores become predictions, as `decoded` takes it.

        Each value in it is a mean over `smallest_group` of the stays' `patients`.
        """
        patients = np.arange(len(train_labels)) if patients is None else patients
        scales = []
        for column in self.numbers:
            is_known = ~np.isnan(train_labels[:, column])
            values, levels = train_labels[is_known, column], np.linspace(0, 1, _KNOTS)
            knots = pooled_quantiles(values, patients[is_known], levels, smallest_group)
            if not len(knots):
                values = knots = np.zeros(1)
            values = np.sort(values)
            # Tied values share the middle of their ranks.
            ranks = values.searchsorted(knots) + values.searchsorted(knots, "right")
            ranks = ranks / (2 * len(values))
            scales.append(
                {"column": column, "ranks": ranks.tolist(), "values": knots.tolist()}
            )
        return {"classes": list(self.classes.values()), "numbers": scales}


def as_targets(labels: np.ndarray, outputs: Mapping[str, Any]) -> np.ndarray:
    """What a network is trained towards: from 0 to 1, or -1 for unknown."""
    targets = labels.copy() if outputs["numbers"] else labels
    for scale in outputs["numbers"]:
        ranks = np.interp(labels[:, scale["column"]], scale["values"], scale["ranks"])
        targets[:, scale["column"]] = np.nan_to_num(ranks, nan=-1)
    return targets
