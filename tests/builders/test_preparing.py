"""Where the MIMIC-III builder finds its files, and which prepared copy it serves."""

import os
import pickle
import resource
import shutil

import pytest
import tensorflow_datasets as tfds

from tests.builders import made_up
from tests.builders.helpers import examples, refused, set_cell, stored
from tfds_builders import DataWarning, download, format_account, sourced
from tfds_builders.icu import published, resources
from tfds_builders.icu.channels import Channels
from tfds_builders.mimic3_phenotyping import prepare

NAME = "mimic3_phenotyping"
FIRST = "1_episode1_timeseries.csv"


def first_heart_rate(builder):
    return examples(builder)[FIRST]["series"][0, 50]


def test_tfds_load_serves_each_manual_dir_its_own_data(database, simulated, tmp_path):
    def train_size(manual_dir=None):
        config = tfds.download.DownloadConfig(manual_dir=manual_dir)
        options = {"download_config": config} if manual_dir else None
        splits = tfds.load(NAME, data_dir=tmp_path, download_and_prepare_kwargs=options)
        return len(list(splits["train"]))

    assert train_size(database.write()) == 1
    assert train_size(simulated) > 1
    assert train_size(database.folder) == 1
    with refused("manual does not exist"):
        train_size()
    shutil.copytree(simulated, tmp_path / "downloads" / "manual")
    assert train_size() == train_size(simulated)


@pytest.mark.parametrize("hashed_bytes", [0, 1 << 20])
def test_changed_files_are_built_again(database, monkeypatch, hashed_bytes):
    monkeypatch.setattr(sourced, "_MAX_HASHED_BYTES", hashed_bytes)
    path = database.write() / "CHARTEVENTS.csv"
    assert not prepare(database.folder).was_reused
    assert prepare(database.folder).was_reused
    before = path.stat()
    set_cell(path, "VALUE", 0, "71")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert first_heart_rate(prepare(database.folder)) == 71
    (database.folder / "testset.csv").write_text("1,1\n")
    (database.folder / "valset.csv").write_text("2,1\n")
    assert examples(prepare(database.folder))[FIRST]["split"] == "test"


def test_data_dir_follows_the_environment(database, tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "elsewhere"))
    assert prepare(database.write()).data_dir.startswith(str(tmp_path / "elsewhere"))


def test_account_is_printed_and_stored(database, capsys):
    builder = prepare(database.write())
    text = format_account(prepare(database.folder).info.metadata["account"])
    assert "removed: under 18" in text and "published" not in text
    assert capsys.readouterr().out.count(text) == 1
    assert (builder.data_path / "account.txt").read_text() == text + "\n"


def test_prepared_copy_opens_without_its_source(database):
    builder = prepare(database.write())
    shutil.rmtree(database.folder)
    for opened in (
        tfds.builder_from_directory(builder.data_dir),
        pickle.loads(pickle.dumps(builder)),
    ):
        assert first_heart_rate(opened) == 70
        assert opened.info.metadata["continuous"]["Heart Rate"] == [50, 67]
        assert opened.info.metadata["mask_channels"] == list(range(59, 76))


def test_damaged_copy_is_named(database):
    builder = prepare(database.write())
    (builder.data_path / "dataset_info.json").write_text("{")
    with refused(builder.data_dir, "damaged", "Delete"):
        prepare(database.folder)


def test_full_database_is_compared_with_the_published_counts(database, monkeypatch):
    rows = {"ICUSTAYS": 3, "CHARTEVENTS": 4}
    counts = published.Counts("1.4", rows, {"phenotyping": (2, 1)})
    monkeypatch.setitem(published.COUNTS, "mimic3", [counts])
    with pytest.warns(DataWarning, match="published ones: CHARTEVENTS rows. Check"):
        _, account = database.build()
    assert account["published"]["CHARTEVENTS rows"] == {"here": 3, "published": 4}
    assert "Against the published counts" in format_account(account)


def test_interrupted_build_leaves_nothing_to_serve(database, tmp_path, monkeypatch):
    earlier = prepare(database.write(), data_dir=tmp_path)
    before = stored(earlier)
    set_cell(database.folder / "CHARTEVENTS.csv", "VALUE", 0, "71")
    calls, series = iter([True, False]), Channels.series

    def interrupted(*arguments):
        if not next(calls):
            raise KeyboardInterrupt
        return series(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Channels, "series", interrupted)
        prepare(database.folder, data_dir=tmp_path)
    assert len(list(tmp_path.rglob("*-train.tfrecord*"))) == 1
    assert stored(earlier) == before
    assert first_heart_rate(prepare(database.folder, data_dir=tmp_path)) == 71


def test_full_disk(simulated, tmp_path, capsys):
    # capsys keeps the progress bars out of files, which the limit would stop too.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4_000, limits[1]))
    try:
        with refused("could not be written to", tmp_path, "TFDS_DATA_DIR"):
            prepare(simulated, data_dir=tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.rglob("*.tfrecord*"))
    assert len(examples(prepare(simulated, data_dir=tmp_path))) == 14


def test_benchmark_folder_without_its_last_step_uses_valset(tmp_path):
    folder = made_up.write_benchmark_folder(tmp_path / "phenotyping")
    made_up.write_benchmark_folder(tmp_path / "in-hospital-mortality")
    expected = stored(prepare(folder))
    for path in folder.glob("*_listfile.csv"):
        path.unlink()
    (folder / "valset.csv").write_text("1,0\n3,1\n")
    assert stored(prepare(tmp_path)) == expected


class TestResources:
    @pytest.fixture
    def tables(self, database, server, monkeypatch):
        """Tables whose resource files are only on the server, laid out as a clone."""
        database.write()
        (server.folder / "commit").symlink_to(".")
        for name in ("testset.csv", "valset.csv", "hcup_ccs_2015_definitions.yaml"):
            inner = resources.ORIGINS[name].folder
            (server.folder / inner).mkdir(parents=True, exist_ok=True)
            served = shutil.move(database.folder / name, server.folder / inner / name)
            checksum = download.sha256(served.read_bytes())
            origin = resources.Origin("commit", inner, checksum)
            monkeypatch.setitem(resources.ORIGINS, name, origin)
        return database.folder

    def test_downloaded_once(self, tables, server, tmp_path):
        assert len(examples(prepare(tables, data_dir=tmp_path))) == 3
        assert prepare(tables, data_dir=tmp_path).was_reused
        assert len(server.requests) == 3

    def test_beside_the_tables_then_in_the_named_folder(self, tables, server):
        (tables / "testset.csv").write_text("1,1\n")
        (tables / "valset.csv").write_text("2,1\n")
        builder = prepare(tables, resources=server.folder)
        assert examples(builder)[FIRST]["split"] == "test"
        assert "testset.csv: differs" in builder.info.metadata["account"]["notes"][1]
        assert server.requests == []

    def test_missing_from_the_named_folder(self, tables, server, tmp_path):
        with refused("testset.csv is neither in", tmp_path):
            prepare(tables, resources=tmp_path)
        with refused("nowhere does not exist"):
            prepare(tables, resources=tmp_path / "nowhere")
        assert server.requests == []

    def test_failed_or_altered_download(self, tables, server, tmp_path):
        served = next(server.folder.rglob("valset.csv"))
        served.write_text("1,1\n")
        with refused("valset.csv", "checksum", "--resources"):
            prepare(tables, data_dir=tmp_path)
        served.unlink()
        with refused("valset.csv could not be downloaded", "404", "--resources"):
            prepare(tables, data_dir=tmp_path)
        assert not list(tmp_path.rglob("valset.csv"))
