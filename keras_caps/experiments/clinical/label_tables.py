"""Matches a table of labels to the stays of a table of events."""

from typing import Any

import numpy as np
import pandas as pd

from keras_caps.experiments.clinical import event_columns
from keras_caps.experiments.runs.errors import InputError


def labels_by_id(table: pd.DataFrame, ids: list[str]) -> tuple[pd.DataFrame, Any]:
    """The label columns in the order of `ids`, and the `split` column if any."""
    table = table.to_frame() if isinstance(table, pd.Series) else table
    special = {name: str(name).strip().lower() for name in table.columns}
    table = table.rename(
        columns={old: new for old, new in special.items() if new in ("id", "split")}
    )
    if "id" in table:
        table = table.set_index("id")
    elif table.index.name is None and isinstance(table.index, pd.RangeIndex):
        raise InputError("The labels need a column 'id', or the ids as their index.")
    names = map(event_columns.stay_name, np.asarray(table.index))
    table = table.set_axis(pd.Index(list(names)))
    for problem, found in {
        "have more than one row of labels": table.index[table.index.duplicated()],
        "have events and no row of labels": pd.Index(ids).difference(table.index),
        "have labels and no events": table.index.difference(ids),
    }.items():
        if len(found):
            raise InputError(f"{len(found)} id(s) {problem}, such as {found[0]!r}.")
    table = table.loc[ids]
    return table.drop(columns="split", errors="ignore"), table.get("split")
