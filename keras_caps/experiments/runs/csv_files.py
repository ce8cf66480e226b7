"""Writes tables that are safe to open in a spreadsheet."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

_FORMULA = re.compile(r"(?!-\d+\Z)(\s*[=+\-@]|[\t\r])")


def _as_text(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Writes the columns of `table`, with a `'` before text that could be a formula."""
    safe = table.map(_as_text).rename(columns=_as_text)
    safe.to_csv(path, index=False, float_format="%.6g", lineterminator="\n")
