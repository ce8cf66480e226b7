"""Opening a dataset that has been prepared before."""

import shutil
from pathlib import Path

import pytest
import tensorflow_datasets as tfds

from tests.builders.helpers import edit_table, refused
from tfds_builders import DataWarning, read_stays, shapes
from tfds_builders.mimic3_phenotyping import prepare, prepare_simulated, simulate

NAME = "mimic3_phenotyping"


def load(data_dir, **options):
    return tfds.load(NAME, data_dir=data_dir, download=False, with_info=True, **options)


def test_loading_without_a_download_finds_the_only_copy(tmp_path, capsys):
    with refused("no prepared copy", "download=True"):
        load(tmp_path)
    first = prepare_simulated(stays=30, data_dir=tmp_path)
    splits, info = load(tmp_path)
    assert "SIMULATED" in capsys.readouterr().err
    assert sum(1 for split in splits.values() for _ in split) == 30
    assert info.data_dir == first.data_dir

    source = simulate(tmp_path / "other", stays=20)
    second = prepare(source, data_dir=tmp_path)
    with refused(*sorted([first.data_dir, second.data_dir]), "builder_from_directory"):
        load(tmp_path)
    assert (
        load(tmp_path, builder_kwargs={"source": source})[1].data_dir == second.data_dir
    )


def cut(path):
    path.write_bytes(path.read_bytes()[:-1])


@pytest.mark.parametrize("name", [NAME, "shapes"])
def test_a_damaged_copy_is_named(tmp_path, monkeypatch, name):
    monkeypatch.setattr(shapes.builder, "SIZES", dict.fromkeys(shapes.builder.SIZES, 4))

    def build():
        if name == "shapes":
            return shapes.prepare(data_dir=tmp_path)
        return prepare_simulated(stays=30, data_dir=tmp_path)

    folder = Path(build().data_dir)
    for pattern, damage in [
        ("*train.tfrecord*", cut),
        ("*test.tfrecord*", Path.unlink),
        ("dataset_info.json", lambda path: path.write_text("{")),
        *([("metadata.json", cut), ("metadata.json", Path.unlink)] * (name == NAME)),
    ]:
        (path,) = folder.glob(pattern)
        whole = path.read_bytes()
        damage(path)
        with refused(folder, "is damaged", "Delete that folder"):
            build()
        path.write_bytes(whole)
    shutil.rmtree(folder)
    assert build().info.splits["train"].num_examples > 0


def test_new_stays_that_the_rules_leave_out_are_named(tmp_path):
    folder, moved = simulate(tmp_path / "new", stays=8), []

    def move_one(stays):
        stays.loc[3, "LAST_WARDID"] = "9999"
        moved.append(stays.loc[3, "ICUSTAY_ID"])
        return stays

    edit_table(folder / "ICUSTAYS.csv", move_one)
    with pytest.warns(DataWarning, match=rf"by ICUSTAY_ID: .*\b{moved[0]}\b"):
        read_stays(folder, NAME)
