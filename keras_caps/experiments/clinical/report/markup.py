"""The parts of an HTML page that needs no other file, and fits a screen and paper."""

import base64
import html
from collections.abc import Iterable

import numpy as np
import pandas as pd

# Beside the row's name, what fits on A4 or Letter paper.
_MOST_COLUMNS = 6
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1a1a1a; background: white;
       max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
p, ul { max-width: 50rem }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ccc }
h2, h3, h4 { break-after: avoid }
img { max-width: 100%; max-height: 50rem }
table { border-collapse: collapse; margin: 1rem 0; font-size: 14px;
        font-variant-numeric: tabular-nums }
th, td { padding: .3rem .6rem; text-align: left; vertical-align: top;
         border-bottom: 1px solid #e3e3e3; overflow-wrap: break-word }
th { border-bottom: 2px solid #999; vertical-align: bottom }
tr, img { break-inside: avoid }
.long { overflow-wrap: anywhere; min-width: 6em }
small { color: #555; white-space: nowrap }
.warning { background: #fff4d6; border-left: 4px solid #c98a00; padding: .6rem 1rem }
@page { margin: 15mm }
@media print {
  body { font-size: 10pt; margin: 0; padding: 0 }
  table { font-size: 8.5pt }
  th, td { padding: .15rem .35rem }
  h2 { margin-top: 1.2rem }
  img { max-height: 200mm; zoom: .7 }
}
"""
# A word up to this long is never broken.
_LONG_WORD = 13


class Estimate(str):
    """A figure and then its interval in brackets, which stays on one line."""


def document(title: str, parts: Iterable[str]) -> str:
    title = html.escape(title)
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{title}</title>\n<style>{_STYLE}</style>\n<h1>{title}</h1>\n"
        + "\n".join(parts)
        + "\n</html>\n"
    )


def text(words: str, tag: str = "p") -> str:
    return f"<{tag}>{html.escape(words)}</{tag.split()[0]}>"


def warning(words: str) -> str:
    return text(words, "p class=warning")


def image(png: bytes, description: str) -> str:
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return f'<img alt="{html.escape(description)}" src="{source}">'


def table(frame: pd.DataFrame, keys: int = 1) -> str:
    """A wide frame becomes several tables, which repeat its first `keys` columns."""
    others = np.arange(keys, frame.shape[1])
    count = max(1, -(-len(others) // (_MOST_COLUMNS + 1 - keys)))
    tables = []
    for columns in np.array_split(others, count):
        part = frame.iloc[:, [*range(keys), *columns]]
        head = "".join(_cell(name, "th") for name in part.columns)
        rows = part.itertuples(index=False, name=None)
        body = "\n".join(f"<tr>{''.join(map(_cell, row))}</tr>" for row in rows)
        tables.append(f"<table><thead><tr>{head}</tr></thead>\n{body}</table>")
    return "\n".join(tables)


def _cell(cell: object, tag: str = "td") -> str:
    if isinstance(cell, Estimate):
        value, _, interval = html.escape(cell).partition(" ")
        return f"<{tag}>{value} <small>{interval}</small></{tag}>"
    words = "undefined" if pd.isna(cell) else str(cell)
    is_long = max(map(len, words.split()), default=0) > _LONG_WORD
    return text(words, f"{tag} class=long" if is_long else tag)


def estimate(value: float, low: float, high: float, form: str) -> str:
    if np.isnan(value) or np.isnan(low):
        return "undefined"
    return Estimate(f"{value:{form}} ({low:{form}}, {high:{form}})")


def estimates(frame: pd.DataFrame, form: str) -> pd.Series:
    cells = [estimate(row.value, row.low, row.high, form) for row in frame.itertuples()]
    return pd.Series(cells, frame.index, object)


def grid(frame: pd.DataFrame, rows: list[str], columns: str) -> pd.DataFrame:
    """The column `cell` by `rows` and `columns`, each in order of first appearance."""
    found: dict[tuple[str, ...], dict[str, str]] = {}
    for *key, column, cell in frame[[*rows, columns, "cell"]].to_numpy(object):
        found.setdefault(tuple(key), {})[column] = cell
    names = list(frame[columns].unique())
    cells = [[*key, *(row.get(n, "") for n in names)] for key, row in found.items()]
    return pd.DataFrame(cells, None, [*map(str.capitalize, rows), *names], object)
