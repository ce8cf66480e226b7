"""A damaged dataset and a full disk each end a job with one line."""

import errno
import os
import re
from pathlib import Path

import pytest

from keras_caps.experiments import InputError, load_cohort
from keras_caps.experiments.runs import training
from keras_caps.experiments.runs.run_folder import RunFolder
from tfds_builders import DataError
from tfds_builders.mimic3_phenotyping import prepare_simulated


@pytest.mark.filterwarnings("ignore:The benchmark's rules leave out")
def test_a_damaged_dataset_names_the_folder_to_delete(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    folder = Path(prepare_simulated(stays=30).data_dir)
    # One row before the steps has each variable's latest earlier value.
    assert max(map(len, load_cohort(stays=30, steps=4).train.series)) == 1 + 4
    (path,) = folder.glob("*train.tfrecord*")
    whole = path.read_bytes()
    changed = whole[:100] + bytes([whole[100] ^ 1]) + whole[101:]
    # The builder sees a wrong size at once; a wrong byte shows only in reading.
    for content, error in (whole[: len(whole) // 2], DataError), (changed, InputError):
        path.write_bytes(content)
        with pytest.raises(error, match="is damaged") as raised:
            load_cohort(stays=30)
        assert str(folder) in str(raised.value)


def test_a_full_disk_under_tensorboards_log_is_named(tmp_path, monkeypatch, capfd):
    def write(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    writer = "tensorboard.summary.writer.record_writer.RecordWriter"
    monkeypatch.setattr(f"{writer}.write", write)
    message = f"No space left on device: '{tmp_path / 'tensorboard'}'"
    with (
        pytest.raises(OSError, match=re.escape(message)),
        RunFolder(tmp_path, {}) as run,
    ):
        training._log(run, {"epoch": 1, "loss": 0.5})
    assert "Traceback" not in capfd.readouterr().err
