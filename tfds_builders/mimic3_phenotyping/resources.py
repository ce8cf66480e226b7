"""The benchmark's split lists and diagnosis groups: finding and reading them."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import yaml

from tfds_builders.account import Account
from tfds_builders.download import download, sha256
from tfds_builders.errors import DataError
from tfds_builders.mimic3_phenotyping.variables import LABEL_NAMES
from tfds_builders.reading import files
from tfds_builders.reading.files import File
from tfds_builders.reading.table import Table

TEST_LIST = "testset.csv"
VALIDATION_LIST = "valset.csv"
DEFINITIONS = "hcup_ccs_2015_definitions.yaml"

BASE_URL = (
    "https://raw.githubusercontent.com/YerevaNN/mimic3-benchmarks/"
    "ea0314c7cbd369f62e2237ace6f683740f867e3a/"
)
FOLDERS = {
    TEST_LIST: "mimic3benchmark/resources",
    VALIDATION_LIST: "mimic3models/resources",
    DEFINITIONS: "mimic3benchmark/resources",
}
CHECKSUMS = {
    TEST_LIST: "206d879065dd7ae245e8d8b2bddf962b300f1c21c0351dc7b2ceaf9c308b243a",
    VALIDATION_LIST: "e4d70f15f5926b8512ee3542b427333cc7f8bf2109d98ee6568eaee54f650430",
    DEFINITIONS: "da07cd47f16e60bf5ec146d0018e799ec8b66c2fdb96152c2467a90a3f22a70c",
}
_MAX_DEFINITIONS_BYTES = 4 << 20
_MAX_DEFINITIONS_DEPTH = 20
_MAX_DEFINITIONS_ALIASES = 100


def _find(name: str, folder: Path) -> Path | None:
    if not folder.is_dir():
        return None
    if stem := files.table_stem(Path(name)):
        copies = files.tables_in(folder).get(stem)
        return files.one_copy(copies) if copies else None
    named = (name, f"{name}.gz")
    return next((p for p in files.entries(folder) if p.name.lower() in named), None)


def locate(
    names: Sequence[str], beside: Sequence[Path], named: Path | None, downloads: Path
) -> dict[str, Path]:
    """Looks `beside` the tables, then in the `named` folder or, without one, online."""
    named = named and files.existing_folder(named)
    paths = {}
    for name in names:
        # The named folder may be a clone of the benchmark's repository.
        folders = [*beside, *([named, named / FOLDERS[name]] if named else [])]
        path = next(filter(None, (_find(name, folder) for folder in folders)), None)
        if path is None and named:
            raise DataError(f"{name} is neither in {named} nor in {beside[0]}.")
        paths[name] = path or download(
            f"{BASE_URL}{FOLDERS[name]}/{name}",
            CHECKSUMS[name],
            downloads / name,
            advice="Put it beside the tables, or name its folder (--resources).",
        )
    return paths


def note_origin(paths: dict[str, Path], account: Account) -> None:
    for name, path in paths.items():
        is_official = sha256(path.read_bytes()) == CHECKSUMS[name]
        verdict = (
            "the benchmark's own" if is_official else "differs from the benchmark's"
        )
        account.notes.append(f"{path}: {verdict}")


def flagged(path: Path, subjects: np.ndarray) -> np.ndarray:
    """Tells which of `subjects` a split list flags."""
    rows = Table(File(path), ["SUBJECT_ID", "FLAG"], has_header=False).read()
    listed = rows.ids("SUBJECT_ID")
    rows.refuse_repeats(listed, "SUBJECT_ID")
    if not np.isin(subjects, listed).any():
        raise DataError(
            f"The split list {path} matches no patient. It must come from the same "
            "database as the tables, with their SUBJECT_IDs unchanged."
        )
    return np.isin(subjects, listed[rows.flags("FLAG")])


def _refuse_nesting(path: Path, events: Iterable[yaml.Event]) -> None:
    # The loader recurses in C, and an alias repeats a list of any size.
    depth = aliases = 0
    for event in events:
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        aliases += isinstance(event, yaml.AliasEvent)
        if depth > _MAX_DEFINITIONS_DEPTH or aliases > _MAX_DEFINITIONS_ALIASES:
            raise DataError(
                f"{path} is beyond the limit of {_MAX_DEFINITIONS_DEPTH} levels of "
                f"nesting and {_MAX_DEFINITIONS_ALIASES} aliases."
            )


def _load_yaml(path: Path) -> object:
    with File(path).open() as (stream, _):
        content = stream.read(_MAX_DEFINITIONS_BYTES + 1)
    files.refuse_web_page(File(path), content[:200])
    if len(content) > _MAX_DEFINITIONS_BYTES:
        raise files.beyond_limit(path, _MAX_DEFINITIONS_BYTES)
    try:
        # The base loader leaves scalars as text, so that 0031 is not read as octal.
        loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
        text = content.decode(errors="replace")
        _refuse_nesting(path, yaml.parse(text, loader))
        return yaml.load(text, loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        raise DataError(f"{path}{line}: this is not valid YAML.") from None


def read_definitions(path: Path) -> dict[str, int | None]:
    """Gives each ICD-9 code's label, or None if its group is not a label."""
    groups = _load_yaml(path)
    if not isinstance(groups, dict):
        raise DataError(f"{path} does not map diagnosis groups to their codes.")
    used = set()
    label_of: dict[str, int | None] = {}
    for name, group in groups.items():
        codes = group.get("codes") if isinstance(group, dict) else None
        if not isinstance(codes, list) or not all(isinstance(c, str) for c in codes):
            raise DataError(f"{path}: the group {name!r} has no list of `codes`.")
        if str(group.get("use_in_benchmark")).lower() in ("true", "yes", "on"):
            used.add(name)
        label = LABEL_NAMES.index(name) if name in LABEL_NAMES else None
        label_of.update(dict.fromkeys((code.strip() for code in codes), label))
    if differing := sorted(used.symmetric_difference(LABEL_NAMES)):
        raise DataError(
            f"{path}: `use_in_benchmark` must mark the benchmark's 25 groups and no "
            f"others, and it differs for {differing[0]!r}."
        )
    return label_of
