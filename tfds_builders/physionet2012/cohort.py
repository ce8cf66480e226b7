"""Joins the records to their outcomes, as labelled examples or as new stays."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from tfds_builders.account import SPLITS, Account
from tfds_builders.errors import DataError
from tfds_builders.physionet2012 import records, sources
from tfds_builders.physionet2012.records import Record
from tfds_builders.physionet2012.split import horn_split
from tfds_builders.physionet2012.variables import MASKS
from tfds_builders.reading import files
from tfds_builders.reading.table import Table
from tfds_builders.sourced import Examples, refuse_empty_splits


class Outcome(NamedTuple):
    file: Path
    days: int  # Negative if unknown.
    died: bool


def _read_outcomes(paths: Sequence[Path]) -> dict[int, Outcome]:
    outcomes: dict[int, Outcome] = {}
    for path in paths:
        columns = ["RecordID", "Length_of_stay", "In-hospital_death"]
        rows = Table(files.File(path), columns).read()
        ids = rows.ids("RecordID")
        rows.refuse_repeats(ids, "RecordID")
        rows.refuse(np.isin(ids, list(outcomes)), "RecordID", "another set has it too")
        days = rows.ids("Length_of_stay", optional=True).tolist()
        died = rows.flags("In-hospital_death").tolist()
        for stay, *outcome in zip(ids.tolist(), days, died, strict=True):
            outcomes[stay] = Outcome(path, *outcome)
    return outcomes


def _read_records(
    paths: Sequence[Path], account: Account, total: int | None = None
) -> dict[str, Record]:
    """Names each record by its RecordID or, if it has none, by its file."""
    named: dict[str, Record] = {}
    found = sources.record_files(paths)
    with tqdm(
        found, "Reading records", total, leave=False, delay=1, disable=None
    ) as progress:
        for file in progress:
            record = records.read_record(file, account)
            stem = files.table_stem(file.path) or file.path.name
            name = stem if record.id is None else str(record.id)
            if name in named:
                raise DataError(f"{file} has the same RecordID as {named[name].file}.")
            named[name] = record
    for cause in (records.UNREADABLE, records.UNKNOWN_PARAMETER, records.TOO_LATE):
        if count := account.events[cause]:
            account.warn(f"{count:,} of the records' rows were {cause}.")
    return named


def _labels(record: Record, outcome: Outcome) -> tuple[np.ndarray, np.ndarray]:
    """Gives the four labels of Che et al., and which of them are known."""
    unit = record.icu_type
    labels = [outcome.died, 0 <= outcome.days < 3, unit in (1, 2), unit in (2, 4)]
    known = [True, outcome.days >= 0, unit is not None, unit is not None]
    return np.array(labels, np.float32), np.array(known)


def _refuse_unmatched(named: dict[str, Record], outcomes: dict[int, Outcome]) -> None:
    if lost := [row for stay, row in outcomes.items() if str(stay) not in named]:
        raise DataError(
            f"{lost[0].file} lists stays that have no record file ({len(lost):,} in "
            "all). The set is incomplete: download or unpack it again."
        )
    if extra := sorted(named.keys() - set(map(str, outcomes))):
        raise DataError(
            f"{named[extra[0]].file} has no line in the outcome files "
            f"({len(extra):,} such records in all)."
        )


def labelled_examples(found: sources.Sources, account: Account) -> dict[str, Examples]:
    outcomes = _read_outcomes(found.outcomes)
    named = _read_records(found.records, account, len(outcomes))
    _refuse_unmatched(named, outcomes)
    ids = np.array(sorted(outcomes))
    empty = {int(name) for name, record in named.items() if record.is_empty}
    died = np.array([outcomes[stay].died for stay in ids], int)
    split = horn_split(ids, died, empty, account)
    account.stays.update(
        {"read": len(ids), "removed: no observation": len(empty), "kept": len(split)}
    )
    refuse_empty_splits(
        dict.fromkeys(split.values(), 1),
        f"Too many records in {found.folder} are empty.",
    )

    def examples(wanted: str) -> Examples:
        for stay in (stay for stay, name in split.items() if name == wanted):
            name, series = str(stay), named[str(stay)].series
            labels, known = _labels(named[name], outcomes[stay])
            account.add_example(wanted, series[:, MASKS], labels, known)
            yield (
                name,
                {"name": name, "series": series, "labels": labels, "known": known},
            )

    return {name: examples(name) for name in SPLITS}


def new_stays(path: Path, account: Account) -> Iterator[tuple[str, np.ndarray]]:
    paths = sources.records_in(path) if path.is_dir() else [path]
    named = _read_records(paths, account)
    if not named:
        raise DataError(
            f"{path} holds no PhysioNet 2012 record: a table with the columns Time, "
            "Parameter and Value."
        )
    if empty := sum(record.is_empty for record in named.values()):
        account.warn(
            f"{path}: records with no observation, whose scores rest on age, sex, "
            f"height and weight alone: {empty:,}."
        )
    return ((name, named[name].series) for name in sorted(named))
