"""Datasets that version 1.0.0 prepared from made-up rows must go on opening.

A change to the features or to what they hold needs a new `VERSION`, and a new copy
beside these.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds

import tfds_builders
from tests.builders import made_up
from tests.builders.helpers import examples
from tfds_builders import format_account
from tfds_builders.icu.benchmarks import BENCHMARKS

STORED = Path(__file__).parent / "stored"


@pytest.mark.filterwarnings("ignore:The outcome files list")
@pytest.mark.parametrize("dataset", [*BENCHMARKS, "physionet2012"])
def test_stored_copy_is_what_is_built_today(dataset, challenge, tmp_path):
    package, source = getattr(tfds_builders, dataset), challenge
    if dataset in BENCHMARKS:
        prefix, task = dataset.split("_")
        kind = made_up.Database if prefix == "mimic3" else made_up.Database4
        source = kind(tmp_path / "tables", task).write()
    built = package.prepare(source)
    expected = examples(built)
    stored = STORED / f"{built.name}-{built.version}"
    shutil.rmtree(built.data_dir)
    shutil.copytree(stored, built.data_dir)
    reused = package.prepare(source)
    assert reused.was_reused
    for opened in (reused, tfds.builder_from_directory(stored)):
        np.testing.assert_equal(examples(opened), expected)
        metadata = opened.info.metadata
        assert metadata["channel_names"] == built.info.metadata["channel_names"]
        assert "from made-up" in format_account(metadata["account"])
