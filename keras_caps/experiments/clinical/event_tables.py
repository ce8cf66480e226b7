"""Turns a table of `id, time, variable, value` into regular series with masks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from keras_caps.experiments.runs.errors import InputError

COLUMNS = ("id", "time", "variable", "value")
# Over two years of hours. Beyond it, the times are not in the unit expected.
MAX_STEPS = 20_000


def checked_events(table: pd.DataFrame) -> pd.DataFrame:
    """The four columns, with ids as text, times as hours and no empty values.

    Errors name a row by its index, under the index's name if it has one.
    """
    names = [str(name).strip().lower() for name in table.columns]
    for column in COLUMNS:
        if names.count(column) != 1:
            raise InputError(
                f"The events need exactly one column {column!r}, and have "
                f"{names.count(column)}. The columns needed are {', '.join(COLUMNS)}."
            )
    events = table.iloc[:, [names.index(column) for column in COLUMNS]]
    events = events.set_axis(list(COLUMNS), axis=1)
    events = events[events["value"].notna().to_numpy()]
    if events.empty:
        raise InputError("The events table has no values.")
    for column in COLUMNS[:3]:
        _refuse(events[column].isna(), f"the {column} is empty")

    ids = _ids(events["id"])
    value = pd.to_numeric(events["value"], errors="coerce").astype(float)
    _refuse(
        ~(value.abs() <= np.finfo("float32").max),
        "the value is not a finite number. Give each category a variable of its own",
    )
    variable = events["variable"].astype(str).str.strip()
    time = _hours(events["time"], ids)
    return events.assign(id=ids, time=time, variable=variable, value=value)


def series_by_id(
    events: pd.DataFrame, variables: Sequence[str], step: float
) -> dict[str, np.ndarray]:
    """Each stay of checked events as `[steps, values + masks]`, in order of id.

    A stay runs from its first event to its last. Values in one step are averaged
    and carried forward; before its first one a variable is 0.
    """
    if not 0 < step < np.inf:
        raise InputError(f"`step` must be above 0 hours. Received: step={step}")
    channel = pd.Index(variables).get_indexer(events["variable"])
    _refuse(
        pd.Series(channel < 0, events.index),
        f"the variable is none of those the model knows ({', '.join(variables)})",
    )
    # The allowance keeps 0.3 / 0.1 in step 3.
    events = events.assign(row=np.floor(events["time"] / step + 1e-9), channel=channel)
    means = events.groupby(["id", "row", "channel"])["value"].mean().reset_index()
    stays = {}
    for name, stay in means.groupby("id"):
        rows = stay["row"].to_numpy() - stay["row"].min()
        if rows.max() >= MAX_STEPS:
            raise InputError(
                f"A stay spans {rows.max() + 1:.0f} steps of {step:g} h, and the limit "
                f"is {MAX_STEPS}. Are the times in hours?"
            )
        values = np.full((int(rows.max()) + 1, len(variables)), np.nan, "float32")
        values[rows.astype(int), stay["channel"]] = stay["value"]
        carried = pd.DataFrame(values).ffill().fillna(0).to_numpy()
        stays[str(name)] = np.hstack([carried, ~np.isnan(values)], dtype="float32")
    return stays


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
    table = table.set_axis(pd.Index(_ids(table.index.to_series())))
    for problem, found in {
        "have more than one row of labels": table.index[table.index.duplicated()],
        "have events and no row of labels": pd.Index(ids).difference(table.index),
        "have labels and no events": table.index.difference(ids),
    }.items():
        if len(found):
            raise InputError(f"{len(found)} id(s) {problem}, such as {found[0]!r}.")
    table = table.loc[ids]
    return table.drop(columns="split", errors="ignore"), table.get("split")


def _ids(column: pd.Series) -> pd.Series:
    # A column that once held a gap has whole numbers written as 123.0.
    return column.astype(str).str.strip().str.replace(r"^(\d+)\.0$", r"\1", regex=True)


def _hours(time: pd.Series, ids: pd.Series) -> pd.Series:
    if not (types.is_datetime64_any_dtype(time) or types.is_timedelta64_dtype(time)):
        hours = pd.to_numeric(time, errors="coerce").astype(float)
        problem = "the time is neither hours nor a timestamp like 2024-01-31 13:00"
        # Only year-first timestamps, since 01/02/2024 can be read in two ways.
        if not time.iloc[:1].astype(str).str.match(r"\s*\d{4}-\d\d-").all():
            _refuse(~np.isfinite(hours), problem)
            return hours
        text = time.astype(str).str.strip().str.replace(r" UTC$", "Z", regex=True)
        time = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True)
        _refuse(time.isna(), problem)
    if types.is_datetime64_any_dtype(time):
        time = time - time.groupby(ids.to_numpy()).transform("min")
    return time.dt.total_seconds() / 3600


def _refuse(wrong: pd.Series, problem: str) -> None:
    if wrong.any():
        place = f"{wrong.index.name or 'row'} {wrong.index[wrong.to_numpy()][0]}"
        others = f" (and {wrong.sum() - 1} more)" if wrong.sum() > 1 else ""
        raise InputError(f"In {place}{others} of the events, {problem}.")
