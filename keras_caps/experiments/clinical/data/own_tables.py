"""Reads a user's events and labels into stays, and accounts for those left out."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from keras_caps.experiments.clinical.data import meds, table_files, unusual_stays
from keras_caps.experiments.clinical.data.event_sieve import Sieve
from keras_caps.experiments.clinical.data.event_tables import EventTable
from keras_caps.experiments.clinical.data.label_tables import LabelTable
from keras_caps.experiments.clinical.data.table_stays import (
    FIRST_READING,
    READING,
    TableStays,
    read_stays,
)
from keras_caps.experiments.runs.errors import InputError, listed


@dataclasses.dataclass(frozen=True)
class OwnStays:
    """`account` counts what was left out, by cause, in words fit for a report."""

    table: EventTable
    stays: TableStays
    account: dict[str, int]

    @property
    def ids(self) -> list[str]:
        return list(self.stays.names)


def for_training(
    events: Any,
    labels: LabelTable,
    step: float,
    window: float | None,
    drop_unmatched: bool,
) -> tuple[OwnStays, dict[str, Any]]:
    """The stays, and what a model needs to read others alike."""
    table = table_files.event_table(events)
    sieve = Sieve(table, ids=labels.ids, until=labels.until, window=window)
    account = _survey(table, sieve, labels, None, drop_unmatched)
    stays = read_stays(table, step)
    unusual_stays.warn_of_like_names(stays.variables)
    source = {
        "variables": stays.variables,
        "step": step,
        "reading": READING,
        "usual": unusual_stays.usual_times(table, stays),
    }
    further = {
        "categories": table.categories(),
        "window": window,
        "prediction_time": labels.until is not None,
    }
    return OwnStays(table, stays, account), source | {
        key: value for key, value in further.items() if value
    }


def as_tables(
    events: Any, labels: Any, about: Mapping[str, Any]
) -> tuple[Any, Any, dict[str, int]]:
    """Turns a MEDS folder into the tables for a model, with what that left out."""
    if not (table_files.is_path(events) and Path(events, "data").expanduser().is_dir()):
        return events, labels, {}
    source = about.get("source", {})
    found = meds.read_meds(
        events,
        labels,
        history=source.get("history", meds.HISTORY_HOURS),
        variables=_variables(source),
        splits=False,
    )
    # MEDS names a label by its file, which another site may have called otherwise.
    task = dict.fromkeys(found.labels.columns[3:], source.get("task"))
    return (
        found.events,
        found.labels.rename(columns=task if "task" in source else {}),
        found.account,
    )


def _variables(source: Mapping[str, Any]) -> list[str]:
    if "variables" not in source:
        raise InputError(
            "This model was not trained from a table of events, so it cannot read one."
        )
    return list(source["variables"])


def for_model(
    events: Any,
    labels: LabelTable | None,
    source: Mapping[str, Any],
    steps: int,
    *,
    drop_unknown: bool = False,
) -> OwnStays:
    """The stays as the model with this `source` and window of `steps` reads them."""
    variables, reading = _variables(source), source.get("reading", FIRST_READING)
    if reading > READING:
        raise InputError("This model was trained by a later version of keras-caps.")
    until = labels.until if labels else None
    if source.get("prediction_time") and until is None:
        warnings.warn(
            "The model was trained with a prediction time, and none is given here, so "
            "it reads every event. Give labels with a column prediction_time, unless "
            "the later events are left out already.",
            stacklevel=2,
        )
    table = table_files.event_table(events)
    sieve = Sieve(
        table,
        ids=labels.ids if labels else None,
        until=until,
        window=source.get("window"),
        known=set(variables),
        droppable=None if drop_unknown else source.get("categories", ()),
    )
    account = _survey(table, sieve, labels, variables, drop_unmatched=True)
    stays = read_stays(
        table, source["step"], variables=variables, reading=reading, steps=steps
    )
    unusual_stays.warn_of_unusual_table(table, stays, source.get("usual"), steps)
    return OwnStays(table, stays, account)


def _survey(
    table: EventTable,
    sieve: Sieve,
    labels: LabelTable | None,
    known: Sequence[str] | None,
    drop_unmatched: bool,
) -> dict[str, int]:
    table.survey(known)
    names = np.array(list(table.stays.of_name), object)
    unlabelled = sorted(names[list(sieve.unwanted)])
    emptied = sorted(names[[i for i in sieve.emptied if not table.has_values[i]]])
    found = {*names[table.has_values], *emptied}
    eventless = sorted(set(labels.ids) - found) if labels else []
    _refuse_respelled(unlabelled, eventless)
    if labels and not labels.is_whole:
        unlabelled = []
        if eventless:
            raise InputError(f"The events have no stay {eventless[0]!r}.")
    unmatched = {
        "events and no row of labels": unlabelled,
        "labels and no events": eventless,
    }
    for what, ids in unmatched.items():
        if ids and not (drop_unmatched and found):
            raise InputError(f"{len(ids)} id(s) have {what}, such as {ids[0]!r}.")

    account = {}
    causes = unmatched | {"no usable event by the time of prediction": emptied}
    for what, ids in causes.items():
        if ids:
            account[f"Stays with {what}"] = len(ids)
            message = f"Left out {len(ids):,} stay(s) with {what}: {listed(ids, 5)}."
            warnings.warn(message, stacklevel=2)
    variables = list(table.variables.of_name)
    if unknown := sorted(variables[number] for number in sieve.unknown):
        message = f"Left out {listed(unknown)}, which the model was not trained on."
        warnings.warn(message, stacklevel=2)
    if not table.has_values.any():
        raise InputError("No stay has a usable event by the time of prediction.")
    counts = {
        "Events after the time of prediction": sieve.late_events,
        "Events without a value": table.without_value,
        "Variables and categories that the model was not trained on": len(unknown),
    }
    return account | {what: count for what, count in counts.items() if count}


def _refuse_respelled(of_events: Sequence[str], of_labels: Sequence[str]) -> None:
    """A spreadsheet turns 007 into 7, which must not pass for two other stays."""
    keys = [
        pd.Series(ids, [name.casefold().lstrip("0") for name in ids], object)
        for ids in (of_events, of_labels)
    ]
    if len(both := keys[0].index.intersection(keys[1].index)):
        event, label = (ids[[both[0]]].iloc[0] for ids in keys)
        raise InputError(
            f"{len(both):,} id(s) are written differently in the two tables, such as "
            f"{event!r} in the events and {label!r} in the labels. Save ids as text."
        )
