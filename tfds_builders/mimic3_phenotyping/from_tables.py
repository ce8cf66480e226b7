"""Examples, or unlabelled stays, from MIMIC-III's raw tables."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from tfds_builders.account import SPLITS, Account
from tfds_builders.hourly import last_steps
from tfds_builders.mimic3_phenotyping import cohort, resources
from tfds_builders.mimic3_phenotyping.channels import Channels
from tfds_builders.mimic3_phenotyping.event_store import EventStore
from tfds_builders.mimic3_phenotyping.events import read_events
from tfds_builders.mimic3_phenotyping.labels import read_labels
from tfds_builders.mimic3_phenotyping.sources import RawTables
from tfds_builders.sourced import refuse_empty_splits

_NO_OBSERVATION = "removed: no observation"
_OUTSIDE = "dropped: not during a stay that is kept"

# A stay's name, series and labels.
Stays = Iterator[tuple[str, np.ndarray, np.ndarray]]


def _with_length(stays: pd.DataFrame, account: Account) -> pd.DataFrame:
    return cohort.keep(stays, stays.days > 0, "no length of stay", account)


def _series(
    store: EventStore, stays: pd.DataFrame, channels: Channels, account: Account
) -> Iterator[tuple[int, np.ndarray]]:
    # The benchmark passes the length through a list file, with six decimals.
    hours = {stay: float(f"{24 * days:.6f}") for stay, days in stays.days.items()}
    account.stays[_NO_OBSERVATION] += len(stays)
    for stay, observations in store.observations(stays.index.to_numpy(), account):
        account.stays.update({_NO_OBSERVATION: -1, "kept": 1})
        yield stay, channels.series(observations, hours[stay])
    _count_remaining_events(account)


def _count_remaining_events(account: Account) -> None:
    """Whatever is neither kept nor dropped for a reason lies outside every stay."""
    events = account.events
    kept = events.pop("kept", 0)
    events.pop(_OUTSIDE, None)
    dropped = events.total() - events["read"]
    events.update({_OUTSIDE: events["read"] - dropped - kept, "kept": kept})


def labelled_stays(
    tables: RawTables, paths: dict[str, Path], channels: Channels, account: Account
) -> dict[str, Stays]:
    # Whatever can fail quickly comes before the long pass over the events.
    tables.check_headers()
    label_of = resources.read_definitions(paths[resources.DEFINITIONS])
    stays = cohort.read_cohort(tables, account)
    labels, diagnosed = read_labels(
        tables, stays, label_of, account, clean=channels.clean
    )
    usable = _with_length(stays, account)
    usable = cohort.keep(usable, diagnosed[usable.index], "no diagnosis", account)
    if usable.empty:
        raise cohort.nothing_left(tables, account)
    lists = paths[resources.TEST_LIST], paths[resources.VALIDATION_LIST]
    flags = [resources.flagged(path, usable.subject.to_numpy()) for path in lists]
    split = np.select(flags, ["test", "validation"], "train")
    refuse_empty_splits(
        dict.fromkeys(split, 1),
        f"The tables hold too few of the patients of {lists[0]} and {lists[1]}.",
    )
    store = read_events(tables, stays, channels, account)
    names = stays["name"].tolist()

    def stays_of(wanted: str) -> Stays:
        count = 0
        for stay, series in _series(store, usable[split == wanted], channels, account):
            count += 1
            yield names[stay], series, labels[stay]
        refuse_empty_splits(
            {**dict.fromkeys(SPLITS, 1), wanted: count},
            f"{tables.paths['CHARTEVENTS'][0]} has no usable event during any of them.",
        )

    return {name: stays_of(name) for name in SPLITS}


def new_stays(
    tables: RawTables, channels: Channels, account: Account, steps: int | None
) -> list[tuple[str, np.ndarray]]:
    tables.check_headers()
    stays = cohort.read_cohort(tables, account)
    store = read_events(tables, stays, channels, account)
    whole = _series(store, _with_length(stays, account), channels, account)
    series = {stay: last_steps(one, steps) for stay, one in whole}
    if not series:
        raise cohort.nothing_left(tables, account)
    if len(series) < account.stays["read"]:
        listed = tables["ICUSTAYS"].read().ids("ICUSTAY_ID")
        lost = np.setdiff1d(listed, stays.icustay[list(series)]).tolist()
        shown = ", ".join(map(str, lost[:20])) + (", ..." if len(lost) > 20 else "")
        account.warn(
            f"The benchmark's rules leave out some stays of {tables.folder}: "
            f"{cohort.summary(account)}. Left out, by ICUSTAY_ID: {shown}."
        )
    return [(stays["name"][stay], series[stay]) for stay in sorted(series)]
