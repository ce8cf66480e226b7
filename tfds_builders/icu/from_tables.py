"""Examples, or unlabelled stays, from a database's raw tables."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from tfds_builders.account import SPLITS, Account
from tfds_builders.hourly import Crop
from tfds_builders.icu import cohort, deaths, resources
from tfds_builders.icu.benchmarks import Benchmark, Task
from tfds_builders.icu.channels import EPSILON
from tfds_builders.icu.definitions import read_groups
from tfds_builders.icu.diagnoses import Groups, read_labels
from tfds_builders.icu.event_store import EventStore
from tfds_builders.icu.events import read_events
from tfds_builders.icu.sources import RawTables
from tfds_builders.sourced import refuse_empty_splits

_NO_OBSERVATION = "removed: no observation"

# A stay's name, series and labels.
Stays = Iterator[tuple[str, np.ndarray, np.ndarray]]


def _read_cohort(tables: RawTables, task: Task, account: Account) -> pd.DataFrame:
    """Gives the cohort stays, with the `hours` of each that the task may see."""
    stays = cohort.read_cohort(tables, account)
    return stays.assign(hours=task.hours or 24 * stays.days)


def _long_enough(stays: pd.DataFrame, task: Task, account: Account) -> pd.DataFrame:
    stays = cohort.keep(stays, stays.days > 0, "no length of stay", account)
    if task.hours is None:
        return stays
    lasted = 24 * stays.days >= task.hours - EPSILON
    return cohort.keep(stays, lasted, f"shorter than {task.hours:g} hours", account)


def _labelled(
    tables: RawTables,
    paths: dict[str, Path],
    stays: pd.DataFrame,
    benchmark: Benchmark,
    account: Account,
) -> tuple[pd.DataFrame, np.ndarray]:
    """Gives the stays that can be examples, and the labels of all `stays`."""
    task, clean = benchmark.task, benchmark.clean
    groups = Groups({})
    if definitions := paths.get(tables.database.definitions):
        groups = read_groups(definitions, paths.get(resources.ICD10_GROUPS))
    labels, diagnosed = read_labels(tables, stays, groups, account, clean=clean)
    usable = _long_enough(stays, task, account)
    # The benchmark asks this of every task's stays.
    usable = cohort.keep(usable, diagnosed[usable.index], "no diagnosis", account)
    if task.hours is None:
        return usable, labels
    if clean:
        died, is_early = deaths.died_by_the_flag(tables, stays, task.hours)
        cause = f"died by hour {task.hours:g}"
        usable = cohort.keep(usable, ~is_early[usable.index], cause, account)
    else:
        died = deaths.died_by_the_dates(tables, stays)
    return usable, died[:, None].astype(np.float32)


def _series(
    store: EventStore, stays: pd.DataFrame, benchmark: Benchmark, account: Account
) -> Iterator[tuple[int, np.ndarray]]:
    # The benchmark passes the length through a list file, with six decimals.
    hours = {stay: float(f"{length:.6f}") for stay, length in stays.hours.items()}
    account.stays[_NO_OBSERVATION] += len(stays)
    for stay, observations in store.observations(stays.index.to_numpy(), account):
        account.stays.update({_NO_OBSERVATION: -1, "kept": 1})
        yield stay, benchmark.channels.series(observations, hours[stay])
    _count_remaining_events(benchmark.task, account)


def _count_remaining_events(task: Task, account: Account) -> None:
    """Whatever is neither kept nor dropped for a reason lies outside every stay."""
    part = f"by hour {task.hours:g} of" if task.hours else "during"
    events, outside = account.events, f"dropped: not {part} a stay that is kept"
    kept = events.pop("kept", 0)
    events.pop(outside, None)
    dropped = events.total() - events["read"]
    events.update({outside: events["read"] - dropped - kept, "kept": kept})


def labelled_stays(
    tables: RawTables, paths: dict[str, Path], benchmark: Benchmark, account: Account
) -> dict[str, Stays]:
    # Whatever can fail quickly comes before the long pass over the events.
    tables.check_headers()
    stays = _read_cohort(tables, benchmark.task, account)
    usable, labels = _labelled(tables, paths, stays, benchmark, account)
    if usable.empty:
        raise cohort.nothing_left(tables, account)
    lists = paths[tables.database.test_list], paths[tables.database.validation_list]
    flags = [resources.flagged(path, usable.subject.to_numpy()) for path in lists]
    split = np.select(flags, ["test", "validation"], "train")
    refuse_empty_splits(
        dict.fromkeys(split, 1),
        f"The tables hold too few of the patients of {lists[0]} and {lists[1]}.",
    )
    store = read_events(tables, stays, benchmark.channels, account)
    names = stays["name"].tolist()

    def stays_of(wanted: str) -> Stays:
        count = 0
        for stay, series in _series(store, usable[split == wanted], benchmark, account):
            count += 1
            yield names[stay], series, labels[stay]
        refuse_empty_splits(
            {**dict.fromkeys(SPLITS, 1), wanted: count},
            f"{tables.paths['CHARTEVENTS'][0]} has no usable event during any of them.",
        )

    return {name: stays_of(name) for name in SPLITS}


def new_stays(
    tables: RawTables, benchmark: Benchmark, account: Account, crop: Crop
) -> list[tuple[str, np.ndarray]]:
    tables.check_headers()
    stays = _read_cohort(tables, benchmark.task, account)
    store = read_events(tables, stays, benchmark.channels, account)
    usable = _long_enough(stays, benchmark.task, account)
    whole = _series(store, usable, benchmark, account)
    series = {stay: crop(one) for stay, one in whole}
    if not series:
        raise cohort.nothing_left(tables, account)
    if len(series) < account.stays["read"]:
        stay_id = tables.database.spell(tables.database.stay_id)
        listed = tables["ICUSTAYS"].read().ids(stay_id)
        lost = np.setdiff1d(listed, stays.icustay[list(series)]).tolist()
        shown = ", ".join(map(str, lost[:20])) + (", ..." if len(lost) > 20 else "")
        account.warn(
            f"The benchmark's rules leave out some stays of {tables.folder}: "
            f"{cohort.summary(account)}. Left out, by {stay_id}: {shown}."
        )
    return [(stays["name"][stay], series[stay]) for stay in sorted(series)]
