"""Reads the files that sort ICD codes into diagnosis groups."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import yaml

from tfds_builders.errors import DataError
from tfds_builders.icu.diagnoses import Groups
from tfds_builders.icu.variables import LABEL_NAMES
from tfds_builders.reading import files
from tfds_builders.reading.files import File
from tfds_builders.reading.table import Table, has_column

_MAX_DEFINITIONS_BYTES = 4 << 20
_MAX_DEFINITIONS_DEPTH = 20
_MAX_DEFINITIONS_ALIASES = 100
# The columns of HCUP's own table, and those of an extract of it.
_HCUP_COLUMNS = "ICD-10-CM CODE", "CCS CATEGORY"
_EXTRACT_COLUMNS = "icd10_code", "ccs_id"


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
    file = File(path, encoding="utf-8")
    with file.open() as (stream, _):
        content = stream.read(_MAX_DEFINITIONS_BYTES + 1)
    files.refuse_web_page(file, content[:200])
    if len(content) > _MAX_DEFINITIONS_BYTES:
        raise files.beyond_limit(path, _MAX_DEFINITIONS_BYTES)
    try:
        # The base loader leaves scalars as text, so that 0031 is not read as octal.
        loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
        text = content.decode()
        _refuse_nesting(path, yaml.parse(text, loader))
        return yaml.load(text, loader)
    except UnicodeError:
        raise DataError(f"{path} is not UTF-8 text. Use the original file.") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        raise DataError(f"{path}{line}: this is not valid YAML.") from None


def read_groups(path: Path, icd10_path: Path | None = None) -> Groups:
    """Reads the benchmark's definitions and, if given, the full ICD-10 mapping."""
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
    if icd10_path is None:
        return Groups(label_of)
    ids = [str(groups[name].get("id")) for name in LABEL_NAMES]
    return Groups(label_of, _read_icd10(icd10_path, ids, path))


def _read_icd10(path: Path, ids: list[str], definitions: Path) -> dict[str, int | None]:
    """`ids` are the numbers that CCS gives the labels' groups."""
    file = File(path, encoding="utf-8")
    columns = _HCUP_COLUMNS if has_column(file, _HCUP_COLUMNS[0]) else _EXTRACT_COLUMNS
    rows = Table(file, columns).read()
    # HCUP puts single quotes around both.
    codes, groups = (pc.utf8_trim(rows.trimmed(c), "' ") for c in columns)
    numbers = rows.as_numbers(groups)
    rows.refuse(np.isnan(numbers), columns[1], "expected the number of a group")
    found = [f"{number:g}" for number in numbers]
    if lost := sorted(set(ids).difference(found)):
        raise DataError(
            f"{path} has no code of the group {LABEL_NAMES[ids.index(lost[0])]!r}, "
            f"whose `id` in {definitions} is {lost[0]}."
        )
    label = {number: index for index, number in enumerate(ids)}
    return dict(zip(codes.to_pylist(), map(label.get, found), strict=True))
