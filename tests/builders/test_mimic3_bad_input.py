"""Bad input stops with a message that names the file, the place and the cause."""

import gzip
import shutil

import pandas as pd
import pytest

from tests.builders import made_up
from tests.builders.forms import FORMS, with_times
from tests.builders.helpers import edit_table, read_text_table, refused, set_cell
from tfds_builders.icu.databases import MIMIC3
from tfds_builders.mimic3_phenotyping import prepare
from tfds_builders.reading import delimited, table

DEFINITIONS = "hcup_ccs_2015_definitions.yaml"
LOGIN_PAGE = "\n<!DOCTYPE html>\n<html><body>Sign in</body></html>"


@pytest.fixture
def folder(simulated, tmp_path):
    return shutil.copytree(simulated, tmp_path / "tables")


def test_missing_or_wrong_folder(tmp_path):
    with refused(tmp_path / "nowhere", "does not exist"):
        prepare(tmp_path / "nowhere")
    with refused(tmp_path, "holds neither"):
        prepare(tmp_path)
    (tmp_path / "mimic.zip").touch()
    with refused("mimic.zip is a file", "Unpack"):
        prepare(tmp_path / "mimic.zip")


def test_unknown_config(folder):
    with refused("benchmark or clean", "'tidy'"):
        prepare(folder, config="tidy")


@pytest.mark.parametrize("name", MIMIC3.columns)
def test_missing_column_rows_or_table(folder, name):
    path, column = folder / f"{name}.csv", MIMIC3.columns[name][-1]
    rows = read_text_table(path)
    rows.drop(columns=column).to_csv(path, index=False)
    with refused(path, f"has no column {column}"):
        prepare(folder)
    rows[:0].to_csv(path, index=False)
    with refused(path, "no rows"):
        prepare(folder)
    path.unlink()
    with refused(folder, f"has no table {name}"):
        prepare(folder)


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"", "is empty"),
        (LOGIN_PAGE.encode(), "is an HTML page"),
        (gzip.compress(LOGIN_PAGE.encode()), "is an HTML page"),
        (b"PK\x03\x04 a workbook", "Save it as CSV"),
        (b"PAR1 and no more", "truncated or damaged"),
        (b"1,2,F,2100-01-01\n", "header line missing"),
        (b"SUBJECT_ID,DOB,dob\n1,2,3\n", "the column DOB twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_file_that_is_no_table(folder, content, cause):
    (folder / "PATIENTS.csv").write_bytes(content)
    with refused("PATIENTS.csv", cause):
        prepare(folder)


@pytest.mark.parametrize("cut", [4, 5000])
def test_truncated_archive(folder, cut):
    FORMS["gzipped"](folder / "CHARTEVENTS.csv")
    path = folder / "CHARTEVENTS.csv.gz"
    path.write_bytes(path.read_bytes()[:-cut])
    with refused(path, "truncated"):
        prepare(folder)


def test_truncated_plain_file(folder):
    path = folder / "CHARTEVENTS.csv"
    lines = path.read_text().splitlines()
    path.write_text("\n".join([*lines[:500], lines[500][:30]]))
    with refused(path, "line 501", "expected 15 fields", "truncated"):
        prepare(folder)


def test_half_unpacked_copy_beside_its_archive(folder):
    path = folder / "CHARTEVENTS.csv"
    FORMS["gzipped_and_unpacked"](path)
    edit_table(path, lambda rows: rows[:100])
    with refused(path, "CHARTEVENTS.csv.gz", "two copies"):
        prepare(folder)


@pytest.mark.parametrize(
    "name, column, value, cause",
    [
        ("CHARTEVENTS", "CHARTTIME", "last Tuesday", "date is unreadable"),
        ("CHARTEVENTS", "CHARTTIME", "2150-02-30 10:00:00", "date is unreadable"),
        ("CHARTEVENTS", "CHARTTIME", "2150-02-03 10:00:00-05", "time zone"),
        ("CHARTEVENTS", "ITEMID", "pulse rate", "whole number"),
        ("CHARTEVENTS", "HADM_ID", "1.01E+05", "whole number"),
        ("LABEVENTS", "SUBJECT_ID", "4321.5", "whole number"),
        ("PATIENTS", "DOB", "NULL", "empty"),
        ("PATIENTS", "DOB", "3/25/51", "lost its century"),
        ("PATIENTS", "SUBJECT_ID", "000001", "earlier line"),
        ("ICUSTAYS", "INTIME", "91234.56", "date is unreadable"),
        ("ICUSTAYS", "LOS", "three days", "plain number"),
        ("ICUSTAYS", "LOS", "-2.25", "negative"),
        ("ICUSTAYS", "LOS", "987654321", "limit of 1,000 days"),
        ("DIAGNOSES_ICD", "ICD9_CODE", "389.0", "decimal point"),
    ],
)
def test_bad_cell_is_placed_and_not_quoted(folder, name, column, value, cause):
    set_cell(folder / f"{name}.csv", column, 1, value)
    with refused(f"{name}.csv, line 3, column {column}", cause) as caught:
        prepare(folder)
    assert value not in str(caught.value).replace(str(folder), "")


def test_line_numbers_count_blank_lines_and_line_breaks(folder, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 5_000)
    path = folder / "LABEVENTS.csv"
    set_cell(path, "CHARTTIME", 200, "unreadable")
    FORMS["commas_and_line_breaks_in_quotes"](path)
    path.write_text("\n\n" + path.read_text())
    with refused(f"line {2 + 1 + 3 * 200 + 1},"):
        prepare(folder)


def test_parquet_names_the_row(folder):
    set_cell(folder / "ICUSTAYS.csv", "LOS", 4, "-1")
    FORMS["parquet"](folder / "ICUSTAYS.csv")
    with refused("ICUSTAYS.parquet, row 5, column LOS"):
        prepare(folder)


def test_unclosed_quote_does_not_swallow_rows(database):
    path = database.write() / "CHARTEVENTS.csv"
    path.write_text(path.read_text().replace(",70,", ',"70,', 2))
    with refused(path, "line 2", "quote is not closed"):
        prepare(database.folder)


def test_ambiguous_day_and_month(database):
    path = database.write() / "CHARTEVENTS.csv"
    edit_table(path, lambda rows: rows.assign(CHARTTIME="03/04/2150 08:30"))
    with refused(path, "CHARTTIME", "ambiguous", "day or the month"):
        prepare(database.folder)


def test_day_and_month_in_both_orders(database):
    path = database.write() / "PATIENTS.csv"
    edit_table(path, lambda r: r.assign(DOB=["1/25/2100", "25/1/2100", "1/2/2100"]))
    with refused(path, "line 3", "unreadable"):
        prepare(database.folder)


@pytest.mark.parametrize(
    "name, pattern, cause",
    [
        ("ICUSTAYS", "%m/%d/%Y %H:%M", "lost their seconds"),
        ("CHARTEVENTS", "%Y-%m-%d", "lost their time of day"),
    ],
)
def test_times_cut_short(folder, name, pattern, cause):
    path = folder / f"{name}.csv"
    with_times(path, pattern).to_csv(path, index=False)
    with refused(path, cause):
        prepare(folder)


def test_rounded_lengths(folder):
    path = folder / "ICUSTAYS.csv"
    edit_table(path, lambda rows: rows.assign(LOS=rows.LOS.astype(float).round(2)))
    with refused(path, "LOS", "rounded"):
        prepare(folder)


@pytest.mark.parametrize("name", ["DIAGNOSES_ICD", "D_ICD_DIAGNOSES"])
def test_codes_without_leading_zeros(database, name):
    path = database.write() / f"{name}.csv"
    edit_table(path, lambda r: r.assign(ICD9_CODE=r.ICD9_CODE.str.lstrip("0")))
    with refused(path, "line 2", "lost their leading zeros"):
        prepare(database.folder)


def test_table_cut_at_a_spreadsheets_last_row(folder, monkeypatch):
    path = folder / "CHARTEVENTS.csv"
    monkeypatch.setattr(table, "SPREADSHEET_ROWS", len(read_text_table(path)))
    with refused(path, "spreadsheet", "cut off"):
        prepare(folder)


def test_line_beyond_the_limit(folder):
    with (folder / "LABEVENTS.csv").open("a") as stream:
        stream.write("9" * (20 << 20))
    with refused("LABEVENTS.csv, line", "limit of 1 MiB"):
        prepare(folder)


def test_missing_part_of_a_table(folder):
    (folder / "LABEVENTS.csv").rename(folder / "labevents-000000000001.csv")
    with refused("lacks part 000000000000 of LABEVENTS"):
        prepare(folder)


def test_two_databases_under_one_folder(folder):
    shutil.copytree(folder, folder.with_name("other"))
    with refused("other", "tables", "Name the one"):
        prepare(folder.parent)


def test_mimic_iv(tmp_path):
    (tmp_path / "icu").mkdir()
    (tmp_path / "icu" / "icustays.csv").write_text(
        "subject_id,hadm_id,stay_id\n1,2,3\n"
    )
    with refused("icustays.csv", "is MIMIC-IV"):
        prepare(tmp_path)


def test_tables_of_different_databases(folder):
    edit_table(folder / "ADMISSIONS.csv", lambda rows: rows.assign(HADM_ID="5"))
    with refused("No stay of", "14 removed: not in ADMISSIONS"):
        prepare(folder)


@pytest.mark.filterwarnings("ignore:No row of")
def test_no_event_of_the_cohort(folder):
    for name in ("CHARTEVENTS", "LABEVENTS"):
        edit_table(folder / f"{name}.csv", lambda rows: rows.assign(ITEMID="1"))
    with refused(
        "train split would have no stays", "CHARTEVENTS.csv", "no usable event"
    ):
        prepare(folder)


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("testset.csv", "77777,1\n", "matches no patient"),
        ("valset.csv", "77777,1\n", "matches no patient"),
        ("testset.csv", "1,0\n2,yes\n", "line 2, column FLAG"),
        ("testset.csv", "stay,label\n", "lines of 2 numbers"),
        ("valset.csv", LOGIN_PAGE, "HTML page"),
        (DEFINITIONS, LOGIN_PAGE, "HTML page"),
        (DEFINITIONS, "a: [1\nb: 2", "not valid YAML"),
        (DEFINITIONS, "Shock: 3", "no list of `codes`"),
        (DEFINITIONS, "Shock: {codes: [], use_in_benchmark: true}", "25 groups"),
    ],
)
def test_bad_resource_file(folder, name, content, cause):
    (folder / name).write_text(content)
    with refused(name, cause):
        prepare(folder)


def test_split_list_that_flags_nobody(folder):
    (folder / "testset.csv").write_text("1,0\n")
    with refused("test split would have no stays", "testset.csv"):
        prepare(folder)


class TestBenchmarkFolder:
    @pytest.fixture
    def folder(self, tmp_path):
        return made_up.write_benchmark_folder(tmp_path)

    def test_missing_stay_file(self, folder):
        (folder / "train" / "2_episode1_timeseries.csv").unlink()
        with refused("train_listfile.csv, line 3, column stay", "has a file"):
            prepare(folder)

    def test_missing_test_folder(self, folder):
        shutil.rmtree(folder / "test")
        with refused("no folder test/"):
            prepare(folder)

    def test_stay_in_two_splits(self, folder):
        shutil.copy(folder / "train" / "listfile.csv", folder / "train_listfile.csv")
        with refused("listfile.csv, line", "another split"):
            prepare(folder)

    def test_another_tasks_list(self, folder):
        pd.DataFrame({"stay": ["a"], "y_true": [1]}).to_csv(
            folder / "test_listfile.csv"
        )
        with refused("test_listfile.csv has no column period_length"):
            prepare(folder)

    def test_stay_beyond_the_limit(self, folder):
        set_cell(folder / "val_listfile.csv", "period_length", 0, "1e12")
        with refused("val_listfile.csv, line 2", "limit of 1,000 days"):
            prepare(folder)

    def test_clean_needs_raw_tables(self, folder):
        with refused("clean config needs the raw tables"):
            prepare(folder, config="clean")
