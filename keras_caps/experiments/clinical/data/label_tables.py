"""A table of labels, and what else it says of each stay."""

import copy
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from keras_caps.experiments.clinical.data import event_columns, table_files
from keras_caps.experiments.clinical.data.label_cells import YES_NO, LabelCells
from keras_caps.experiments.clinical.data.label_kinds import CLASS, NUMBER, LabelKinds
from keras_caps.experiments.runs.errors import InputError, listed

IGNORE = "ignore"
_KINDS = (YES_NO, CLASS, NUMBER, IGNORE)
_SPECIAL = {
    name.replace("_", ""): name
    for name in ("id", "patient", "prediction_time", "split")
}
# What `facts` puts before a subgroup's column, whatever the user has called it.
SUBGROUP = "subgroup:"


class LabelTable:
    """Checks the ids, patients and prediction times of a data frame or file.

    Attributes:
        ids: The stays' ids as text.
        until: Their prediction times, if the table has them.
        is_whole: Whether it is meant to list all the stays of the events.
        facts: By id: `patient` and `split` if the table has them, and the subgroups.
    """

    def __init__(self, labels: Any, subgroups: Sequence[str] = ()) -> None:
        table = _by_id(labels)
        self.is_whole = True
        self.ids = table.index
        self.facts = pd.DataFrame(index=self.ids)
        self.until = None
        if "patient" in table:
            self.facts["patient"] = _names(table.pop("patient"), "patient")
        if "split" in table:
            splits = table.pop("split")
            self.facts["split"] = [str(split).strip().lower() for split in splits]
        if "prediction_time" in table:
            times = table.pop("prediction_time")
            self.until = event_columns.read_times(times, self._refuse_time)
            self._refuse_time(np.isnan(self.until.values), "it is empty")
        self._columns = table
        self._require(subgroups, "as a subgroup")
        for name in dict.fromkeys(subgroups):
            cells = LabelCells(table.pop(name))
            cells.distinct()
            self.facts[SUBGROUP + name] = cells.text()

    def only(self, stay: str) -> Self:
        if stay not in self.ids:
            raise InputError(f"The labels have no stay {stay!r}.")
        one, rows = copy.copy(self), self.ids == stay
        one.ids, one.is_whole = self.ids[rows], False
        if self.until is not None:
            one.until = self.until._replace(values=self.until.values[rows])
        return one

    def _refuse_time(self, wrong: np.ndarray, problem: str) -> None:
        if wrong.any():
            stay = self.ids[wrong.argmax()]
            raise InputError(f"The prediction_time of stay {stay!r}: {problem}.")

    def _require(self, names: Any, role: str) -> None:
        if absent := [name for name in names if name not in self._columns]:
            raise InputError(
                f"The labels have no column {listed(absent)} to read {role}. Their "
                f"columns are {listed(list(self._columns))}."
            )

    def labels(
        self, ids: Sequence[str], declared: Mapping[str, str]
    ) -> tuple[np.ndarray, LabelKinds]:
        """The labels of `ids`, each of its `declared` kind or else of the plain one."""
        self._require(declared, "as the kind given")
        if wrong := [kind for kind in declared.values() if kind not in _KINDS]:
            raise InputError(f"A kind must be one of {_KINDS}. Received: {wrong[0]!r}")
        columns: list[tuple[str, np.ndarray]] = []
        kinds = {}
        for name, column in self._columns.loc[ids].items():
            if declared.get(name) == IGNORE:
                continue
            cells = LabelCells(column)
            kind = kinds[name] = declared.get(name) or cells.kind()
            if kind == CLASS:
                if len(classes := cells.distinct()) < 2:
                    raise InputError(
                        f"The label {name!r} needs two or more classes. If it is no "
                        f"label, leave it out (--kinds {name}={IGNORE})."
                    )
                names = [f"{name}={one}" for one in classes]
                columns += zip(names, cells.one_hot(classes).T, strict=True)
            else:
                values = cells.numbers() if kind == NUMBER else cells.answers()
                columns.append((name, values))
        if not columns:
            raise InputError("The labels have no column to predict.")
        others = {name: kind for name, kind in kinds.items() if kind != YES_NO}
        labels = np.stack([values for _, values in columns], 1, dtype="float32")
        return labels, LabelKinds([name for name, _ in columns], others)

    def check_against(self, kinds: LabelKinds) -> None:
        wanted = kinds.columns
        absent = [name for name in wanted if name not in self._columns]
        if len(absent) == len(wanted):
            self._require(absent, "as the model's label")
        if absent:
            warnings.warn(f"The labels lack {listed(absent)}.", stacklevel=2)
        if unused := [name for name in self._columns if name not in wanted]:
            message = f"The model does not predict {listed(unused)}, which is left out."
            warnings.warn(message, stacklevel=2)

    def labels_as(self, ids: Sequence[str], kinds: LabelKinds) -> np.ndarray:
        """The labels of `ids` in a model's columns. One that is absent is unknown."""
        unknown = np.where(kinds.is_number, np.nan, -1).astype("float32")
        labels = np.tile(unknown, (len(ids), 1))
        for name, columns in kinds.columns.items():
            if name not in self._columns:
                continue
            cells = LabelCells(self._columns.loc[ids, name])
            if name in kinds.classes:
                classes = [kinds.names[i].removeprefix(f"{name}=") for i in columns]
                labels[:, columns] = cells.one_hot(classes)
            elif kinds.is_number[columns[0]]:
                labels[:, columns[0]] = cells.numbers()
            else:
                labels[:, columns[0]] = cells.answers()
        if not kinds.is_known(labels).any():
            raise InputError("None of the labels is known.")
        return labels


def _by_id(table: Any) -> pd.DataFrame:
    if table is None:
        raise InputError("A table of events needs a table of labels.")
    if table_files.is_path(table):
        table = table_files.label_frame(table)
    table = table.to_frame() if isinstance(table, pd.Series) else table
    table = table.rename(
        columns=lambda name: _SPECIAL.get(
            re.sub(r"[\s_-]", "", str(name).lower()), str(name)
        )
    )
    if len(twice := table.columns[table.columns.duplicated()]):
        raise InputError(f"The labels have the column {twice[0]!r} twice.")
    if "id" in table:
        table = table.set_index("id")
    elif table.index.name is None and isinstance(table.index, pd.RangeIndex):
        raise InputError("The labels need a column 'id', or the ids as their index.")
    ids = pd.Index(_names(table.index, "id"), dtype=object, name="id")
    if len(twice := ids[ids.duplicated()]):
        raise InputError(
            f"{len(twice)} id(s) have more than one row of labels, such as "
            f"{twice[0]!r}."
        )
    return table.set_axis(ids)


def _names(cells: Any, column: str) -> list[str]:
    names = []
    for row, cell in enumerate(np.asarray(cells), start=1):
        if event_columns.is_empty(cell) or event_columns.is_rounded(cell):
            raise InputError(
                f"In row {row} of the labels, the {column} is empty or has been "
                "rounded. Give every stay one, and read and save them as text."
            )
        names.append(event_columns.stay_name(cell))
    return names
