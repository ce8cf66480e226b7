"""The forms in which users have tables. Each function rewrites one file in place."""

import csv
import functools
import gzip

import pandas as pd

from tests.builders.helpers import read_text_table

TIMES = ("DOB", "INTIME", "OUTTIME", "CHARTTIME")
TIMES += ("DOD", "ADMITTIME", "DISCHTIME", "DEATHTIME")
FORMS = {}


def form(function):
    FORMS[function.__name__] = function
    return function


def _save(path, table=None, **options):
    table = read_text_table(path) if table is None else table
    table.to_csv(path, **{"index": False, **options})


def _each(table, wanted, change):
    for column in table:
        if wanted(column.upper()):
            table[column] = [change(cell) if cell else "" for cell in table[column]]
    return table


def with_times(path, pattern):
    @functools.cache
    def change(cell):
        return pd.Timestamp(cell).strftime(pattern)

    return _each(read_text_table(path), TIMES.__contains__, change)


def _typed(path):
    """Reads as pandas does, with the two precautions that the docs ask for."""
    text = dict.fromkeys(["ICD9_CODE", "icd9_code", "icd_code"], str)
    return pd.read_csv(
        path,
        dtype=text,
        keep_default_na=False,
        na_values=[""],
        low_memory=False,
    )


@form
def gzipped(path):
    path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes(), 1))
    path.unlink()


@form
def gzipped_and_unpacked(path):
    path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes(), 1))


@form
def unpacked_by_a_browser(path):
    path.rename(path.with_name(f"{path.name}.gz"))


@form
def other_letter_case(path):
    _save(path, read_text_table(path).rename(columns=str.swapcase))
    path.rename(path.with_name(path.name.swapcase()))


@form
def columns_reordered_and_added(path):
    _save(path, read_text_table(path).iloc[:, ::-1].assign(NOTE="x"))


@form
def rows_shuffled(path):
    _save(path, read_text_table(path).sample(frac=1, random_state=0))


@form
def all_quoted(path):
    _save(path, quoting=csv.QUOTE_ALL)


@form
def spaces_around_names(path):
    _save(path, read_text_table(path).rename(columns=" {} ".format))


@form
def commas_and_line_breaks_in_quotes(path):
    table = read_text_table(path)
    table.insert(1, "NOTE", 'one, "two"\nthree,\r\n4,5')
    _save(path, table)


@form
def bare_quotes_inside_fields(path):
    _save(path, read_text_table(path).assign(NOTE="INCHES"))
    path.write_text(path.read_text().replace("INCHES", "5'10\"", 1))


@form
def byte_order_mark_and_crlf(path):
    _save(path, encoding="utf-8-sig", lineterminator="\r\n")


@form
def carriage_returns_only(path):
    _save(path, lineterminator="\r")


@form
def blank_lines(path):
    path.write_text("\n" + path.read_text().replace("\n", "\n\n", 3) + "  \n\n")


@form
def no_final_newline(path):
    path.write_text(path.read_text().rstrip("\n"))


@form
def pandas_export(path):
    table = _typed(path)
    whole = [c for c in table if table[c].dtype == "int64"]
    _save(path, table.astype(dict.fromkeys(whole, float)), index=True)


@form
def postgres_export(path):
    _save(path, with_times(path, "%Y-%m-%d %H:%M:%S+00").rename(columns=str.lower))


@form
def bigquery_datetimes(path):
    _save(path, with_times(path, "%Y-%m-%dT%H:%M:%S"))


@form
def bigquery_timestamps(path):
    _save(path, with_times(path, "%Y-%m-%d %H:%M:%S UTC"))


@form
def parquet(path):
    table = _typed(path)
    for index, column in enumerate(c for c in table if c.upper() in TIMES):
        table[column] = pd.to_datetime(table[column], utc=index == 0)
    table.to_parquet(path.with_suffix(".parquet"))
    path.unlink()


@form
def american_spreadsheet(path):
    table = with_times(path, "%m/%d/%Y %I:%M:%S %p").assign(NOTE="37 °C")
    _save(path, table, encoding="cp1252", lineterminator="\r\n")
    with path.open("ab") as stream:
        stream.write(b"," * (table.shape[1] - 1) + b"\r\n")


@form
def european_spreadsheet(path):
    table = with_times(path, "%d.%m.%Y %H:%M:%S").replace(
        r"^(-?\d*)\.(\d+)$", r"\1,\2", regex=True
    )
    path.write_text("sep=;\n" + table.to_csv(index=False, sep=";"))


@form
def tabs_with_a_title(path):
    text = read_text_table(path).to_csv(index=False, sep="\t")
    path.write_text(f"Exported table\n\n{text}")
