"""Any ordinary form of the files gives what the plain files give."""

import shutil

import numpy as np
import pytest

from tests.builders import made_up
from tests.builders.forms import FORMS, with_times
from tests.builders.helpers import assert_same_stays, pack, read_text_table, stored
from tfds_builders import DataError, mimic3_phenotyping, physionet2012, read_stays
from tfds_builders.reading import delimited

pytestmark = pytest.mark.filterwarnings(
    "ignore:The outcome files list", "ignore:.*records with no observation"
)
MIMIC = "mimic3_phenotyping"


@pytest.fixture
def tables(simulated, tmp_path):
    return shutil.copytree(simulated, tmp_path / "données ICU" / "mimic iii" / "1.4")


@pytest.fixture(scope="module")
def plain_tables(simulated):
    return stored(mimic3_phenotyping.prepare(simulated))


@pytest.fixture(scope="module")
def plain_challenge(tmp_path_factory):
    folder = made_up.write_challenge(tmp_path_factory.mktemp("challenge"))
    return stored(physionet2012.prepare(folder)), read_stays(folder, "physionet2012")


@pytest.fixture(scope="module")
def plain_benchmark(tmp_path_factory):
    folder = made_up.write_benchmark_folder(tmp_path_factory.mktemp("benchmark"))
    return stored(mimic3_phenotyping.prepare(folder)), read_stays(folder, MIMIC)


@pytest.mark.parametrize("form", FORMS)
def test_raw_tables(tables, plain_tables, form, monkeypatch):
    # Small blocks, so that their edges fall inside lines and quotes.
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 100_003)
    for path in list(tables.glob("[A-Z]*.csv")):
        FORMS[form](path)
    assert stored(mimic3_phenotyping.prepare(tables.parents[1])) == plain_tables


@pytest.mark.parametrize("form", FORMS)
def test_physionet_files(challenge, plain_challenge, form):
    for path in [*challenge.glob("*.txt"), *challenge.glob("set-a/*.txt")]:
        FORMS[form](path)
    assert stored(physionet2012.prepare(challenge.parent)) == plain_challenge[0]
    assert_same_stays(
        read_stays(challenge / "set-a", "physionet2012"), plain_challenge[1][:10]
    )


@pytest.mark.parametrize("form", FORMS)
def test_benchmark_folder(tmp_path, plain_benchmark, form):
    folder = made_up.write_benchmark_folder(tmp_path / "data" / "phenotyping")
    for path in list(folder.rglob("*.csv")):
        FORMS[form](path)
    assert stored(mimic3_phenotyping.prepare(tmp_path)) == plain_benchmark[0]
    assert_same_stays(read_stays(folder, MIMIC), plain_benchmark[1])


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_another_encoding_is_read_once_it_is_named(tables, plain_tables, encoding):
    for path in tables.glob("[A-Z]*.csv"):
        path.write_text(f"Données\n{path.read_text()}", encoding)
    with pytest.raises(DataError, match="is not UTF-8 text.*`encoding`"):
        mimic3_phenotyping.prepare(tables)
    assert stored(mimic3_phenotyping.prepare(tables, encoding=encoding)) == plain_tables
    assert len(read_stays(tables, MIMIC, encoding=encoding)) >= 14


def test_event_table_in_numbered_parts(tables, plain_tables):
    events = read_text_table(tables / "CHARTEVENTS.csv")
    (tables / "CHARTEVENTS.csv").unlink()
    for part in range(3):
        events[part::3].to_csv(tables / f"chartevents-{part:012}.csv", index=False)
    assert stored(mimic3_phenotyping.prepare(tables)) == plain_tables


def test_spreadsheet_that_drops_seconds_only_where_there_are_none(tables, plain_tables):
    for name, pattern in {
        "CHARTEVENTS": "%d/%m/%Y %H:%M",
        "PATIENTS": "%d-%b-%Y",
    }.items():
        path = tables / f"{name}.csv"
        with_times(path, pattern).to_csv(path, index=False)
    assert stored(mimic3_phenotyping.prepare(tables)) == plain_tables


def test_padded_cells(tables, plain_tables):
    for name in ("ICUSTAYS", "LABEVENTS"):
        path = tables / f"{name}.csv"
        path.write_text(path.read_text().replace("Warm,", "Warm").replace(",", ", "))
    assert stored(mimic3_phenotyping.prepare(tables)) == plain_tables


def test_split_lists_from_a_spreadsheet(tables, plain_tables):
    path = tables / "testset.csv"
    text = "subject_id;flag\n" + path.read_text().replace(",", ";")
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert stored(mimic3_phenotyping.prepare(tables)) == plain_tables


def test_split_list_from_numpy(tables, plain_tables):
    path = tables / "valset.csv"
    np.savetxt(path, np.loadtxt(path, delimiter=","), delimiter=",")
    assert stored(mimic3_phenotyping.prepare(tables)) == plain_tables


def test_physionet_archives(challenge, plain_challenge):
    (challenge / "set-a" / "._1001.txt").write_bytes(b"\0\5\26\7")
    pack(challenge / "set-a", challenge / "set-a.tar.gz")
    shutil.make_archive(challenge / "SET-B", "zip", challenge, "set-b")
    pack(challenge / "set-c", challenge / "set-c.tar.gz")  # Also left unpacked.
    for name in "ab":
        shutil.rmtree(challenge / f"set-{name}")
    assert stored(physionet2012.prepare(challenge)) == plain_challenge[0]
    assert_same_stays(read_stays(challenge, "physionet2012"), plain_challenge[1])
    assert_same_stays(
        read_stays(challenge / "SET-B.zip", "physionet2012"), plain_challenge[1][10:20]
    )
