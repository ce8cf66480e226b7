"""A search loses nothing: not to a kill, a full disk or `--overwrite`."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from keras_caps.experiments import InputError
from keras_caps.experiments.runs import devices
from keras_caps.tuning.leaderboard import read_trials
from keras_caps_cli.main import main
from tests.images import write_idx
from tests.test_stored_tasks import STORED
from tests.tuning.test_search import on_each_tick, search


def weights_written(folder):
    done = read_trials(folder).trial
    paths = [folder / f"trial_{trial}" / "checkpoint.weights.h5" for trial in done]
    return {(path, path.stat().st_mtime_ns) for path in paths}


@pytest.mark.slow
def test_two_workers_survive_a_kill_of_each_and_of_the_chief(tmp_path, monkeypatch):
    folder, victims, before = tmp_path / "tuner", ["tuner0", "tuner1", "chief"], set()

    def kill_after_each_trial(team):
        if victims and len(read_trials(folder)) > len(before):
            before.update(weights_written(folder))
            os.kill(team.running[victims.pop(0)].pid, signal.SIGKILL)

    on_each_tick(monkeypatch, kill_after_each_trial)
    search(tmp_path, max_trials=6, workers=2)
    assert not victims
    assert list(read_trials(folder).status) == ["completed"] * 6
    assert before < weights_written(folder)


@pytest.mark.slow
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize(
    "workers, name", [(1, "checkpoint.weights.h5"), (2, ".partial.trial.json")]
)
def test_a_full_disk_is_named_and_the_search_goes_on(
    workers, name, tmp_path, monkeypatch
):
    folder = tmp_path / "tuner"
    full = folder / f"trial_{workers}" / name

    def fill(_):
        if not full.parent.exists():
            full.parent.mkdir()
            full.symlink_to("/dev/full")

    with monkeypatch.context() as patch, pytest.raises(InputError, match="is full"):
        on_each_tick(patch, fill)
        search(tmp_path, max_trials=workers + 1, workers=workers)
    full.unlink(missing_ok=True)
    before = weights_written(folder)
    search(tmp_path, max_trials=workers + 1, workers=3 - workers)
    assert list(read_trials(folder).status) == ["completed"] * (workers + 1)
    assert before and before < weights_written(folder)


@pytest.mark.slow
def test_a_short_winner_in_half_precision_trains_again_to_its_score(tmp_path):
    def command(*words):
        run = [sys.executable, "-m", "keras_caps_cli", *map(str, [*words, *data])]
        return subprocess.run(run, capture_output=True, text=True, check=True).stderr

    out, data = tmp_path / "search", ["--data", write_idx(tmp_path / "idx")]
    flags = (
        "--task=images --tuner=hyperband --max-trials=4 --epochs=3 --mixed-precision"
    )
    assert "trained on the " in command("tune", *flags.split(), "--out", out)
    assert list(read_trials(out / "tuner").sort_values("trial").epochs) == [3, 1, 1, 3]

    # Makes the winner a short trial, as it is when more epochs do not help.
    for name, change in {
        "tuner/trial_1/trial.json": {"score": 2.0},
        "run.json": {"finished": False},
    }.items():
        (out / name).write_text(
            json.dumps(json.loads((out / name).read_text()) | change)
        )
    command("tune", *flags.split(), "--out", out)
    settings = json.loads((out / "settings.json").read_text())
    assert (settings["epochs"], settings["mixed_precision"]) == (1, True)
    assert json.loads((out / "metrics.json").read_text())["routing_path"]

    again = tmp_path / "again"
    command("image_classification", "--settings", out / "settings.json", "--out", again)
    (found,) = json.loads((again / "metrics.json").read_text())["history"]
    (trained,) = json.loads((out / "tuner/trial_1/history.json").read_text())
    assert found["val_loss"] == pytest.approx(trained["val_loss"], rel=1e-6)


def test_overwrite_removes_only_what_the_search_wrote(tmp_path):
    out = shutil.copytree(STORED / "unfinished-hyperband", tmp_path / "search")
    mine = ["trial_notes.txt", "tuner0.txt", "tuner9.json", "chief.md", "trial_0/a.txt"]
    mine += ["trial_best/trial.json"]
    for path in (out / "tuner" / name for name in mine):
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    with (
        mock.patch("keras_caps.tuning.search.run_search", side_effect=EOFError),
        pytest.raises(EOFError),
    ):
        search(out, max_trials=1, overwrite=True)
    left = {path for path in (out / "tuner").rglob("*") if path.is_file()}
    assert left == {out / "tuner" / name for name in mine}


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_tuner_folder_of_the_users_own_is_left_alone(overwrite, tmp_path):
    shutil.copytree(STORED / "search" / "tuner", tmp_path / "tuner")
    with pytest.raises(InputError, match="was not written by this search"):
        search(tmp_path, max_trials=1, overwrite=overwrite)
    assert len(read_trials(tmp_path / "tuner")) == 1


def test_a_search_refuses_all_devices_with_the_reason(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["tune", "--all-devices"])
    assert "give --workers" in capsys.readouterr().err


@pytest.mark.parametrize(
    "backend, count", [("tensorflow", 2), ("jax", 0), ("torch", 3)]
)
def test_gpus_are_counted_by_the_backend_in_use(backend, count, monkeypatch):
    jax, torch = mock.Mock(), mock.Mock()
    jax.local_devices.return_value = [mock.Mock(platform="cpu")]
    torch.cuda.device_count.return_value = 3
    monkeypatch.setitem(sys.modules, "jax", jax)
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setattr("tensorflow.config.list_physical_devices", lambda _: [0, 1])
    monkeypatch.setattr("keras.backend.backend", lambda: backend)
    assert devices.gpu_count() == count
