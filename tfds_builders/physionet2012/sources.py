"""Finds or downloads the challenge's files."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from tfds_builders.download import download
from tfds_builders.errors import DataError
from tfds_builders.reading import files
from tfds_builders.reading.files import File
from tfds_builders.reading.table import has_column

BASE_URL = "https://physionet.org/files/challenge-2012/1.0.0/"
CHECKSUMS = {
    "set-a.tar.gz": "8cb250f179cd0952b4b9ebcf8954b63d70383131670fac1cfee13deaa13ca920",
    "set-b.tar.gz": "b1637a2a423a8e76f8f087896cfc5fdf28f88519e1f4e874fbda69b2a64dac30",
    "set-c.tar.gz": "a4a56b95bcee4d50a3874fe298bf2998f2ed0dd98a676579573dc10419329ee1",
    "Outcomes-a.txt": (
        "2613ea60ccda29f87571a7d6b09ad130858a8ccd66325bd073365925026883c2"
    ),
    "Outcomes-b.txt": (
        "1305f29734da374a809483229a99f33a9230aa8d4fa74b1a2d6ad788136423d5"
    ),
    "Outcomes-c.txt": (
        "0b32dcb7753c0f18f2f5fde498a28618b8879c5e527ce0dae8ad120dd7e205c9"
    ),
}
_SETS = "abc"


@dataclasses.dataclass(frozen=True)
class Sources:
    folder: Path
    outcomes: list[Path]
    records: list[Path]  # Archives, and single record files.


def _holds_challenge(folder: Path) -> bool:
    return any(f"outcomes-{name}" in files.tables_in(folder) for name in _SETS)


def download_all(folder: Path) -> Path:
    advice = "Fetch the challenge's six files yourself, and give their folder (--data)."
    for name, checksum in CHECKSUMS.items():
        download(BASE_URL + name, checksum, folder / name, advice=advice)
    return folder


def are_under(folder: Path) -> bool:
    return folder.is_dir() and bool(files.nearest_folders(folder, _holds_challenge))


def locate(given: Path) -> Sources:
    given = files.existing_folder(given)
    found = files.nearest_folders(given, _holds_challenge) or [given]
    folder = files.only_folder(found, "PhysioNet 2012")
    tables = files.tables_in(folder)
    outcomes, records = [], []
    for name in _SETS:
        if f"outcomes-{name}" not in tables:
            raise DataError(f"{folder} has no Outcomes-{name}.txt.")
        outcomes.append(files.one_copy(tables[f"outcomes-{name}"]))
        records += _record_set(folder, f"set-{name}")
    return Sources(folder, outcomes, records)


def _record_set(folder: Path, name: str) -> list[Path]:
    entries = files.entries(folder)
    for path in entries:
        if path.name.lower() == name and path.is_dir() and (found := records_in(path)):
            return found
    for path in entries:
        if files.archive_stem(path) == name:
            return [path]
    raise DataError(f"{folder} has neither {name}.tar.gz nor records in {name}/.")


def _is_record(file: File) -> bool:
    # A numbered file must be a record, so that a damaged one is not passed over.
    stem = files.table_stem(file.path) or ""
    return stem.isdigit() or has_column(file, "Parameter")


def records_in(folder: Path) -> list[Path]:
    """Gives the record files under `folder`, and archives not unpacked beside them."""
    found = []
    for level in files.levels(folder):
        for parent in level:
            for copies in files.tables_in(parent).values():
                if _is_record(File(copies[0])):
                    found.append(files.one_copy(copies))
            entries = files.entries(parent)
            seen = {path.name.lower() for path in entries if path.is_dir()}
            for path in entries:
                if (stem := files.archive_stem(path)) and stem not in seen:
                    seen.add(stem)
                    found.append(path)
    return found


def record_files(paths: Sequence[Path]) -> Iterator[File]:
    for path in paths:
        if files.archive_stem(path):
            yield from filter(_is_record, files.members(path))
        else:
            yield File(path)
