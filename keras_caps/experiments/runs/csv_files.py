"""Writes tables that are safe to open in a spreadsheet."""

import csv
import re
from pathlib import Path
from typing import Any

import pandas as pd

_FORMULA = re.compile(r"(?!-\d+\Z)(\s*[=+\-@]|[\t\r])")


def _as_text(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Writes the columns of `table`, with a `'` before text that could be a formula."""
    safe, text = table.rename(columns=_as_text), list(table.columns)
    for position, dtype in enumerate(table.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            safe.isetitem(position, table.iloc[:, position].map(_as_text))
            text += list(table.iloc[:, position])
    # The writer quotes only the line ending that it uses itself.
    has_return = any("\r" in cell for cell in text if isinstance(cell, str))
    safe.to_csv(
        path,
        index=False,
        float_format="%.6g",
        lineterminator="\n",
        quoting=csv.QUOTE_ALL if has_return else csv.QUOTE_MINIMAL,
    )
