import shutil

import numpy as np
import pandas as pd
import pytest
import tensorflow_datasets as tfds

from tests.builders.helpers import edit_table, examples, pack, refused, set_cell
from tests.builders.made_up import write_record
from tfds_builders import DataWarning, download, read_stays
from tfds_builders.account import Account
from tfds_builders.physionet2012 import prepare, sources, split
from tfds_builders.physionet2012.variables import CHANNEL_NAMES

pytestmark = pytest.mark.filterwarnings("ignore:The outcome files list")
EMPTY = [140501, 140936, 141264, 142731, 142998, 143656]
EMPTY += [145611, 147514, 150309, 150649, 155655, 156254]


def series_of(tmp_path, lines, **descriptors):
    path = write_record(tmp_path / "7.txt", 7, lines, **descriptors)
    [(name, series)] = read_stays(path, "physionet2012")
    assert name == "7" and series.shape == (48, 80)
    return pd.DataFrame(series, columns=CHANNEL_NAMES)


def test_hours_are_averaged_and_carried_forward(tmp_path):
    lines = ["01:00,HR,70", "01:59,HR,8e+01", "03:10,HR,-1", "48:00,HR,100"]
    series = series_of(tmp_path, [*lines, "02:00,Urine,30", "02:30:00,Urine,50"])
    assert series.HR.tolist() == [86] + [75] * 46 + [100]
    assert np.flatnonzero(series["mask->HR"]).tolist() == [1, 47]
    assert series.Urine[2] == 80


def test_descriptors(tmp_path):
    series = series_of(tmp_path, ["05:00,Weight,75"], Age=81, Gender=-1, Height=1.8)
    assert series.iloc[:, -6:].drop_duplicates().values.tolist() == [
        [81, -1, 170, 70, 0, 1]
    ]
    assert series.Weight[[0, 4, 5]].tolist() == [70, 70, 75]


def test_icu_type_is_no_input(tmp_path):
    lines = ["01:00,HR,70"]
    one, other = (series_of(tmp_path, lines, icu_type=unit) for unit in (1, 4))
    pd.testing.assert_frame_equal(one, other)


def test_dropped_rows_are_warned_of(tmp_path):
    with pytest.warns(DataWarning) as caught:
        series = series_of(tmp_path, ["01:00,HR,fast", "01:00,Pulse,70", "49:00,HR,70"])
    assert not series["mask->HR"].any()
    text = " ".join(str(warning.message) for warning in caught)
    assert "not a plain number" in text and "unknown parameter" in text
    assert "after hour 48" in text


def test_labels_and_metadata(challenge):
    with pytest.warns(DataWarning, match="30 stays.*not Horn et al.'s"):
        builder = prepare(challenge)
    got = examples(builder)
    assert sorted(got) == [str(stay) for stay in range(1001, 1030)]
    assert got["1001"]["labels"].tolist() == [0, 0, 1, 1]
    assert got["1001"]["known"].tolist() == [True, False, True, True]
    assert got["1020"]["labels"].tolist() == [1, 1, 1, 0]
    assert got["1011"]["labels"].tolist() == [1, 0, 0, 1]
    assert got["1006"]["labels"].tolist() == [0, 0, 0, 0] and got["1006"]["known"].all()
    metadata, series = builder.info.metadata, got["1006"]["series"]
    assert series[0, metadata["demographics"]["age"]] == 60
    assert series[0, metadata["demographics"]["sex"]] == 1
    assert series[:, metadata["continuous"]["HR"][1]].sum() == 7
    assert len(metadata["continuous"]) == 36 and len(metadata["mask_channels"]) == 39


def test_download(challenge, server, monkeypatch, tmp_path):
    for name in "abc":
        pack(challenge / f"set-{name}", server.folder / f"set-{name}.tar.gz")
        shutil.copy(challenge / f"Outcomes-{name}.txt", server.folder)
    with refused("set-a.tar.gz", "checksum", "--data"):
        prepare(data_dir=tmp_path / "tfds")
    checksums = {
        p.name: download.sha256(p.read_bytes()) for p in server.folder.iterdir()
    }
    monkeypatch.setattr(sources, "CHECKSUMS", checksums)
    assert (
        len(tfds.load("physionet2012", split="all", data_dir=tmp_path / "tfds")) == 29
    )
    assert prepare(data_dir=tmp_path / "tfds").was_reused
    assert len(server.requests) == 1 + 6


def test_manual_dir_is_used_without_a_download(challenge, server, tmp_path):
    shutil.copytree(challenge, tmp_path / "downloads" / "manual")
    assert len(tfds.load("physionet2012", split="all", data_dir=tmp_path)) == 29
    assert server.requests == []


@pytest.mark.parametrize(
    "gone, message",
    [
        ("Outcomes-b.txt", "has no Outcomes-b.txt"),
        ("set-c", "neither set-c.tar.gz nor"),
        ("set-a/1004.txt", "Outcomes-a.txt lists stays that have no record file (1 "),
    ],
)
def test_missing_file(challenge, tmp_path, gone, message):
    shutil.move(challenge / gone, tmp_path / "moved")
    with refused(message):
        prepare(challenge)


@pytest.mark.parametrize(
    "name, column, row, value, message",
    [
        ("Outcomes-a.txt", "In-hospital_death", 2, "2", "line 4, column In-hospital_"),
        ("Outcomes-b.txt", "RecordID", 0, "1001", "another set"),
        ("set-a/1004.txt", "Time", 8, "noon", "line 10, column Time"),
        ("set-a/1004.txt", "Value", 2, "sixty", "line 4, column Value"),
        ("set-a/1004.txt", "Value", 0, "1.004", "line 2, column Value"),
        ("set-a/1004.txt", "Value", 0, "1003", "the same RecordID"),
        ("set-a/1004.txt", "Parameter", 2, "RecordID", "more than one RecordID"),
    ],
)
def test_bad_cell(challenge, name, column, row, value, message):
    set_cell(challenge / name, column, row, value)
    with refused(name, message):
        prepare(challenge)


def test_record_without_an_outcome(challenge):
    edit_table(challenge / "Outcomes-c.txt", lambda rows: rows[:-1])
    with refused("1029.txt has no line in the outcome files"):
        prepare(challenge)


def test_truncated_archive_or_login_page(challenge):
    archive = pack(challenge / "set-a", challenge / "set-a.tar.gz")
    shutil.rmtree(challenge / "set-a")
    whole = archive.read_bytes()
    for content, cause in {
        whole[:900]: "truncated",
        whole[:-4]: "truncated",
        b"<html>Sign in": "HTML page",
    }.items():
        archive.write_bytes(content)
        with refused(archive, cause):
            prepare(challenge)


def test_split_that_should_be_horns_and_is_not():
    ids = np.arange(12_000)
    with refused("does not match the checksum"):
        split.horn_split(ids, ids % 2, [], Account())


def test_recipe_gives_the_published_split(shared):
    folder = shared("physionet-2012")
    outcomes = pd.concat(map(pd.read_csv, sorted(folder.glob("Outcomes-*"))))
    ids, died = outcomes[["RecordID", "In-hospital_death"]].to_numpy().T
    expected = pd.read_csv(folder / "split.csv", index_col=0).split.to_dict()
    assert split.horn_split(ids, died, EMPTY, Account()) == expected


@pytest.mark.slow
def test_real_challenge(shared):
    stays = examples(prepare(shared("physionet-2012")))
    counts = {
        "train": (7671, [1093, 121, 2731, 3782], 100),
        "validation": (1917, [273, 21, 684, 955], 29),
        "test": (2400, [341, 39, 878, 1199], 28),
    }
    for name, expected in counts.items():
        part = [stay for stay in stays.values() if stay["split"] == name]
        positives = sum(stay["labels"] for stay in part).tolist()
        assert (len(part), positives, sum(~s["known"][1] for s in part)) == expected
    series = np.array([stay["series"] for stay in stays.values()])
    assert np.isfinite(series).all() and series.any(axis=2).all()
