import json

import keras
import numpy as np
import pytest

from keras_caps.experiments import InputError
from keras_caps.experiments.runs.run_folder import RunFolder


def run(path, settings, *, killed=False, **options):
    try:
        with RunFolder(path, settings, **options) as folder:
            folder.write_json("metrics.json", {"auc": np.float32("nan")})
            if killed:
                raise KeyboardInterrupt
    except KeyboardInterrupt:
        pass
    return json.loads((path / "run.json").read_text())


def test_records_settings_and_versions_as_strict_json(tmp_path):
    record = run(tmp_path, {"seed": np.int64(1), "data": tmp_path})
    assert record["settings"] == {
        "seed": 1,
        "data": str(tmp_path),
        "precision": "float32",
    }
    assert record["versions"]["keras"] == keras.__version__
    assert record["finished"]
    assert json.loads((tmp_path / "metrics.json").read_text()) == {"auc": None}


def test_unfinished_run_resumes_only_with_its_settings(tmp_path):
    assert not run(tmp_path, {"seed": 1}, killed=True)["finished"]
    with pytest.raises(InputError, match="seed was 1 and is now 2"):
        run(tmp_path, {"seed": 2})
    assert run(tmp_path, {"seed": 1})["finished"]


def test_run_does_not_resume_in_another_precision(tmp_path, monkeypatch):
    run(tmp_path, {}, killed=True)
    mixed = keras.DTypePolicy("mixed_float16")
    monkeypatch.setattr(keras.config, "dtype_policy", lambda: mixed)
    with pytest.raises(InputError, match="precision was 'float32'"):
        run(tmp_path, {})


def test_run_that_wrote_nothing_stands_in_nobodys_way(tmp_path):
    with pytest.raises(OSError), RunFolder(tmp_path, {"seed": 1}):
        raise OSError
    assert run(tmp_path, {"seed": 2})["settings"] == {"seed": 2, "precision": "float32"}


def test_finished_run_is_refused_unless_reused(tmp_path):
    run(tmp_path, {})
    with pytest.raises(InputError, match="finished run.*--overwrite"):
        run(tmp_path, {})
    with RunFolder(tmp_path, {}, reuse=True) as folder:
        assert folder.finished


def test_overwriting_deletes_only_our_files(tmp_path):
    with RunFolder(tmp_path, {}) as folder:
        run(folder.claim("kept"), {})
        run(folder.claim("gone"), {})
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "kept" / "notes.txt").write_text("mine")
    with RunFolder(tmp_path, {"seed": 2}, overwrite=True):
        left = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*")}
    assert left == {"run.json", "notes.txt", "kept", "kept/notes.txt"}


@pytest.mark.parametrize("name", ["metrics.json", "run.json"])
def test_users_file_of_the_same_name_is_never_replaced(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match=name):
        run(tmp_path, {}, overwrite=True, outputs=("metrics.json",))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]


def test_failed_write_keeps_the_earlier_file(tmp_path):
    with RunFolder(tmp_path, {}) as folder:
        folder.write_json("a.json", 1)
        with pytest.raises(OSError), folder.writing("a.json") as path:
            path.write_text("half")
            raise OSError("disk full")
    assert (tmp_path / "a.json").read_text() == "1\n"
    assert {path.name for path in tmp_path.iterdir()} == {"a.json", "run.json"}


def test_two_runs_cannot_share_a_folder(tmp_path):
    with RunFolder(tmp_path, {}), pytest.raises(InputError, match="Another run"):
        run(tmp_path, {}, overwrite=True)
