"""Datasets that version 1.0.0 prepared from made-up rows must go on opening.

A change to the features or to what they hold needs a new `VERSION`, and a new copy
beside these.
"""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds

import tfds_builders
from tests.builders import made_up
from tests.builders.helpers import examples
from tfds_builders import format_account
from tfds_builders.icu.benchmarks import BENCHMARKS, CONFIGS
from tfds_builders.shapes import drawing

STORED = Path(__file__).parent / "stored"


@pytest.mark.filterwarnings("ignore:The outcome files list")
@pytest.mark.parametrize(
    ("dataset", "config"),
    [*itertools.product(BENCHMARKS, CONFIGS), ("physionet2012", None)],
)
def test_stored_copy_is_what_is_built_today(dataset, config, challenge, tmp_path):
    package, source = getattr(tfds_builders, dataset), challenge
    options = {"config": config} if config else {}
    if dataset in BENCHMARKS:
        prefix, task = dataset.split("_")
        kind = made_up.Database if prefix == "mimic3" else made_up.Database4
        source = kind(tmp_path / "tables", task).write()
    built = package.prepare(source, **options)
    expected = examples(built)
    stored = STORED / f"{built.name}{'-clean' * (config == 'clean')}-{built.version}"
    shutil.rmtree(built.data_dir)
    shutil.copytree(stored, built.data_dir)
    reused = package.prepare(source, **options)
    assert reused.was_reused
    for opened in (reused, tfds.builder_from_directory(stored)):
        np.testing.assert_equal(examples(opened), expected)
        metadata = opened.info.metadata
        assert metadata["channel_names"] == built.info.metadata["channel_names"]
        assert "from made-up" in format_account(metadata["account"])


def test_stored_shapes_are_those_drawn_today(tmp_path):
    shutil.copytree(STORED / "shapes-1.0.0", tmp_path / "shapes" / "1.0.0")
    opened = tfds_builders.shapes.prepare(data_dir=tmp_path)
    drawn = drawing.draw_splits(0, {"test": 2, "validation": 2, "train": 3})
    for split, pairs in drawn.items():
        found = opened.as_dataset(split).as_numpy_iterator()
        assert {(x["image"].tobytes(), x["groups"].tobytes()) for x in found} == {
            (image.tobytes(), groups.tobytes()) for image, groups in pairs
        }


def test_prepared_records_are_readable_by_their_owner_alone(database):
    copy = Path(tfds_builders.mimic3_phenotyping.prepare(database.write()).data_dir)
    for path in [copy.parent, copy, *copy.iterdir()]:
        assert not path.stat().st_mode & 0o077, path
