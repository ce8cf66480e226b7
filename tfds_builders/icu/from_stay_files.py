"""Examples, or unlabelled stays, from the benchmark's list files and stay files."""

import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm

from tfds_builders.account import SPLITS, Account
from tfds_builders.errors import DataError
from tfds_builders.hourly import Crop
from tfds_builders.icu import resources
from tfds_builders.icu import variables as v
from tfds_builders.icu.benchmarks import MORTALITY, MORTALITY_HOURS, Benchmark
from tfds_builders.icu.channels import (
    EPSILON,
    MAX_STAY_DAYS,
    TOO_LONG,
    Channels,
    Observations,
)
from tfds_builders.icu.databases import MIMIC4
from tfds_builders.icu.from_tables import Stays
from tfds_builders.icu.sources import subfolder
from tfds_builders.icu.values import (
    Dropped,
    stay_file_value,
    warn_of_blanked_none,
)
from tfds_builders.reading import files
from tfds_builders.reading.files import File
from tfds_builders.reading.rows import Rows
from tfds_builders.reading.table import Table, has_column
from tfds_builders.sourced import refuse_empty_splits

_OUTSIDE = "dropped: not during the stay"
# The newer charting system, the one that writes `None`, does not number its answers.
_NEW_MOTOR_ANSWERS = {a for a in v.MOTOR_RESPONSE.categories if not a[0].isdigit()}
_BLANKS_THAT_TELL = 10
_MAX_STAY_FILE_BYTES = 32 << 20


class _StayReader:
    def __init__(self, channels: Channels, account: Account) -> None:
        self._channels, self._account = channels, account
        self._blank_eye_openings = 0
        self._saw_none = False
        self._value = [
            functools.lru_cache(1 << 16)(
                functools.partial(stay_file_value, variable, channels=channels)
            )
            for variable in v.VARIABLES
        ]

    def series(self, path: Path, length: float | None) -> np.ndarray:
        """Reads a stay of `length` hours or, without one, up to its last line."""
        table = Table(File(path), ["Hours", *v.VARIABLE_NAMES])
        rows = table.read(max_bytes=_MAX_STAY_FILE_BYTES)
        hours = rows.numbers("Hours")
        if length is None:
            rows.refuse(hours > 24 * MAX_STAY_DAYS, "Hours", TOO_LONG)
            length = float(hours.max())
        values = self._values(rows)
        row, variable = np.nonzero(~np.isnan(values))
        inside = (hours[row] > -EPSILON) & (hours[row] <= length + EPSILON)
        if not inside.any():
            raise DataError(f"{path} has no usable value during the stay.")
        self._account.events.update({_OUTSIDE: (~inside).sum(), "kept": inside.sum()})
        row, variable = row[inside], variable[inside]
        value = values[row, variable]
        # The value breaks ties, so that the order of the lines never matters.
        order = np.lexsort((value, hours[row]))
        observations = Observations(hours[row][order], variable[order], value[order])
        return self._channels.series(observations, length)

    def _values(self, rows: Rows) -> np.ndarray:
        values = np.full((len(rows), len(v.VARIABLES)), np.nan)
        cells = {}
        for name in v.VARIABLE_NAMES:
            written = rows.trimmed(name)
            rows.refuse_mixed_marks(name, written)
            cells[name] = rows.with_decimal_points(written).to_pylist()
        events = self._account.events
        for index, texts in enumerate(cells.values()):
            events["read"] += len(texts) - texts.count("")
            for row, text in enumerate(texts):
                if not text:
                    continue
                if isinstance(value := self._value[index](text), Dropped):
                    events[value.value] += 1
                else:
                    values[row, index] = value
        self._saw_none |= "None" in cells[v.EYE_OPENING.name]
        is_blank = np.isnan(values[:, v.VARIABLES.index(v.EYE_OPENING)])
        self._blank_eye_openings += sum(
            cells[v.MOTOR_RESPONSE.name][row] in _NEW_MOTOR_ANSWERS
            for row in np.flatnonzero(is_blank)
        )
        return values

    def warn(self, where: Path) -> None:
        if self._blank_eye_openings >= _BLANKS_THAT_TELL and not self._saw_none:
            warn_of_blanked_none(where, self._account)


def _names(rows: Rows) -> list[str]:
    names = rows.trimmed("stay").to_pylist()
    rows.refuse_repeats(np.array(list(map(_stem, names))), "stay")
    return names


def _lengths(rows: Rows) -> list[float]:
    """Gives the hours of a list file's stays."""
    hours = rows.numbers("period_length")
    rows.refuse(hours <= 0, "period_length", "the length is not positive")
    rows.refuse(hours > 24 * MAX_STAY_DAYS, "period_length", TOO_LONG)
    return hours.tolist()


def _stem(name: str) -> str:
    return files.table_stem(Path(name)) or name.lower()


@dataclasses.dataclass(frozen=True)
class BenchmarkFolder:
    """The list files by split. Without a validation list, train's holds both."""

    folder: Path
    lists: dict[str, Path]
    stay_files: dict[str, Path]

    @classmethod
    def find(cls, folder: Path) -> "BenchmarkFolder":
        beside = files.tables_in(folder)
        lists = {}
        stay_files: dict[str, Path] = {}
        for part in ("train", "test"):
            if (inner := subfolder(folder, part)) is None:
                raise DataError(f"{folder} has no folder {part}/ of stay files.")
            tables = files.tables_in(inner)
            own, whole = beside.get(f"{part}_listfile"), tables.pop("listfile", None)
            if part == "train" and not (own and "val_listfile" in beside):
                own = None
            elif part == "train":
                lists["validation"] = files.one_copy(beside["val_listfile"])
            if not (copies := own or whole):
                raise DataError(
                    f"{inner} has no listfile.csv, and {folder} lacks one of "
                    "train_listfile.csv, val_listfile.csv and test_listfile.csv."
                )
            lists[part] = files.one_copy(copies)
            stay_files |= {stem: files.one_copy(c) for stem, c in tables.items()}
        return cls(folder, lists, stay_files)


@dataclasses.dataclass(frozen=True)
class _Listed:
    name: str
    path: Path
    hours: float
    labels: np.ndarray


def _read_list(
    path: Path, found: BenchmarkFolder, benchmark: Benchmark, seen: set[str]
) -> list[_Listed]:
    task = benchmark.task
    columns = ["stay", *benchmark.database.listed, *task.label_columns]
    if task.hours is None:
        columns.insert(1, "period_length")
    rows = Table(File(path), columns).read()
    names = _names(rows)
    hours = [task.hours] * len(names) if task.hours else _lengths(rows)
    stems = list(map(_stem, names))
    absent = np.array([stem not in found.stay_files for stem in stems])
    rows.refuse(absent, "stay", "neither train/ nor test/ has a file of that name")
    rows.refuse(np.isin(stems, list(seen)), "stay", "another split has this stay too")
    seen.update(stems)
    labels = np.stack([rows.flags(name) for name in task.label_columns], axis=1)
    paths = [found.stay_files[stem] for stem in stems]
    return list(map(_Listed, names, paths, hours, labels.astype(np.float32)))


def _split_off_validation(listed: dict[str, list[_Listed]], path: Path) -> None:
    prefixes = [stay.name.partition("_")[0] for stay in listed["train"]]
    subjects = np.array([int(p) if p.isdecimal() else -1 for p in prefixes])
    stays = list(zip(listed["train"], resources.flagged(path, subjects), strict=True))
    listed["train"] = [stay for stay, held_out in stays if not held_out]
    listed["validation"] = [stay for stay, held_out in stays if held_out]
    sizes = {split: len(stays) for split, stays in listed.items()}
    refuse_empty_splits(sizes, f"The folder holds too few of the patients of {path}.")


def labelled_stays(
    found: BenchmarkFolder,
    paths: dict[str, Path],
    benchmark: Benchmark,
    account: Account,
) -> dict[str, Stays]:
    seen: set[str] = set()
    listed = {
        split: _read_list(p, found, benchmark, seen) for split, p in found.lists.items()
    }
    database, test_list = benchmark.database, File(found.lists["test"])
    if database is not MIMIC4 and has_column(test_list, *MIMIC4.listed):
        account.warn(
            f"{test_list} has the column stay_id, so these stays are probably of "
            f"MIMIC-IV, whose dataset is {MIMIC4.prefix}_{benchmark.task.name}."
        )
    if "validation" not in listed:
        _split_off_validation(listed, paths[database.validation_list])
    unlisted = len(found.stay_files) - len(seen)
    account.stays.update(
        {"read": len(found.stay_files), "removed: in no list file": unlisted}
    )
    account.stays["kept"] = len(seen)
    reader = _StayReader(benchmark.channels, account)

    def stays_of(split: str) -> Stays:
        for stay in listed[split]:
            yield stay.name, reader.series(stay.path, stay.hours), stay.labels
        if split == SPLITS[-1]:
            reader.warn(found.folder)

    return {split: stays_of(split) for split in SPLITS}


def _is_stay_file(stem: str, path: Path) -> bool:
    # One that is named like a stay must be one, so that damage is not passed over.
    if stem.endswith("listfile"):
        return False
    return stem.endswith("timeseries") or has_column(File(path), "Hours")


def stay_files_under(folder: Path) -> Iterator[Path]:
    for level in files.levels(folder):
        for parent in level:
            for stem, copies in files.tables_in(parent).items():
                if _is_stay_file(stem, copies[0]):
                    yield files.one_copy(copies)


def _listed_lengths(folder: Path) -> dict[str, float]:
    """Reads the list files in `folder` and, for train/ and test/, above it."""
    is_part = folder.name.lower() in ("train", "test")
    lengths: dict[str, float] = {}
    for parent in [folder.parent, folder] if is_part else [folder]:
        for stem, copies in files.tables_in(parent).items():
            if not stem.endswith("listfile"):
                continue
            file = File(files.one_copy(copies))
            if has_column(file, *MORTALITY.label_columns):
                names = _names(Table(file, ["stay"]).read())
                hours = [MORTALITY_HOURS] * len(names)
            else:
                rows = Table(file, ["stay", "period_length"]).read()
                names, hours = _names(rows), _lengths(rows)
            lengths.update(zip(map(_stem, names), hours, strict=True))
    return lengths


def _stay_name(path: Path) -> str:
    """Gives the benchmark's name for one of its files, however it was saved."""
    stem = _stem(path.name)
    return f"{stem}.csv" if stem.endswith("_timeseries") else path.name


def new_stays(
    paths: list[Path],
    where: Path,
    benchmark: Benchmark,
    account: Account,
    crop: Crop,
) -> list[tuple[str, np.ndarray]]:
    reader = _StayReader(benchmark.channels, account)
    lengths, window = functools.cache(_listed_lengths), benchmark.task.hours
    names = list(map(_stay_name, paths))
    if len(set(names)) < len(names):
        names = [path.relative_to(where).as_posix() for path in paths]
    stays, short = [], []
    with tqdm(paths, "Reading stays", leave=False, delay=1, disable=None) as progress:
        for name, path in zip(names, progress, strict=True):
            length = lengths(path.parent.absolute()).get(_stem(path.name))
            if window and length and length < window - EPSILON:
                short.append(name)
            else:
                series = reader.series(path, window or length)
                stays.append((name, crop(series)))
    if short:
        message = (
            f"{where}: by the list files, {len(short):,} stay(s) are shorter than "
            f"{window:g} hours, such as {short[0]}."
        )
        if not stays:
            raise DataError(message)
        account.warn(f"{message} They are left out.")
    reader.warn(where)
    return stays
