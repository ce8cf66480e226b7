"""Reading back what was built, and editing files."""

import re
import tarfile

import numpy as np
import pandas as pd
import pytest
import tensorflow_datasets as tfds

from tfds_builders import DataError


def examples(builder):
    """Gives {name: features}, with the split among the features."""
    return {
        example["name"].decode(): {**example, "split": split}
        for split in builder.info.splits
        for example in tfds.as_numpy(builder.as_dataset(split=split))
    }


def stored(builder):
    """Gives the bytes of the records, which is quicker to compare than `examples`."""
    shards = sorted(builder.data_path.glob("*.tfrecord*"))
    assert len(shards) >= 3
    return {shard.name: _records(shard) for shard in shards}


def _records(shard):
    import tensorflow as tf

    records = tf.compat.v1.io.tf_record_iterator(str(shard))
    parsed = map(tf.train.Example.FromString, records)
    return [example.SerializeToString(deterministic=True) for example in parsed]


def assert_same_stays(got, expected):
    got, expected = dict(got), dict(expected)
    assert got.keys() == expected.keys() and expected
    for name, series in expected.items():
        assert got[name].dtype == np.float32
        np.testing.assert_array_equal(got[name], series, err_msg=name)


def refused(*parts):
    """Expects a DataError whose message has `parts` in that order."""
    return pytest.raises(DataError, match=".*".join(map(re.escape, map(str, parts))))


def read_text_table(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def edit_table(path, edit):
    edit(read_text_table(path)).to_csv(path, index=False)


def set_cell(path, column, row, value):
    table = read_text_table(path)
    table.loc[row, column] = value
    table.to_csv(path, index=False)


def pack(folder, archive):
    with tarfile.open(archive, "w:gz") as packed:
        packed.add(folder, folder.name)
    return archive
