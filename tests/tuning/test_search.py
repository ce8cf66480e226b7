"""Searches through the command's own processes."""

import json
import os
import signal
import sys

import keras
import pytest

from keras_caps.tuning import PhenotypingHyperModel, processes
from keras_caps.tuning import search as searching
from keras_caps.tuning.leaderboard import read_trials
from keras_caps_cli.main import main
from tests.images import write_idx
from tests.toy_stays import toy_cohort


def search(out, **options):
    def head(features, routing, *, sizes, **_):  # No worker can import it.
        return keras.layers.Dense(sizes["label_capsules"], name="mine")(features)

    small = {"steps": 6, "filters": 4, "features": 4, "epochs": 1}
    hypermodel = PhenotypingHyperModel(toy_cohort(), head=head, **small)
    return searching.search(hypermodel, out, data="toy", tuner="random", **options)


def on_each_tick(monkeypatch, action):
    """Calls `action(team)` whenever the search looks after its processes."""
    tend = processes._Team.tend

    def tend_and_act(team, crashes_left):
        action(team)
        return tend(team, crashes_left)

    monkeypatch.setattr(processes._Team, "tend", tend_and_act)


@pytest.mark.integration
def test_a_killed_search_resumes_and_a_trial_killed_twice_is_failed(
    tmp_path, monkeypatch
):
    folder = tmp_path / "tuner"

    def interrupt_in_second_trial(team):
        if (folder / "trial_1" / "trial.json").exists():
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        on_each_tick(patch, interrupt_in_second_trial)
        search(tmp_path, max_trials=3)
    weights = folder / "trial_0" / "checkpoint.weights.h5"
    first_written, killed = weights.stat().st_mtime_ns, []

    def kill_the_third_trial(team):
        due = folder / "trial_2" / ["trial.json", "killed", "never"][len(killed)]
        if due.exists():
            killed.append(os.kill(team.running["tuner0"].pid, signal.SIGKILL))

    on_each_tick(monkeypatch, kill_the_third_trial)
    search(tmp_path, max_trials=3)
    statuses = read_trials(folder).sort_values("trial").status
    assert list(statuses) == ["completed", "completed", "failed"]
    assert weights.stat().st_mtime_ns == first_written
    winner = keras.saving.load_model(tmp_path / "model.keras")
    assert winner.get_layer("core").get_layer("mine").built


@pytest.mark.slow
def test_a_chief_and_two_workers_and_then_the_winners_settings(tmp_path, monkeypatch):
    seen = set()

    def note(team):
        seen.update(team.running)
        assert team.environment("chief")["KERASTUNER_ORACLE_IP"] == "127.0.0.1"

    on_each_tick(monkeypatch, note)
    out, data = tmp_path / "search", ["--data", str(write_idx(tmp_path / "idx"))]
    flags = ["--task=images", "--workers=2", "--max-trials=3", "--epochs=1"]
    main(["tune", *flags, *data, "--out", str(out)])
    assert seen == {"chief", "tuner0", "tuner1"}
    trials = read_trials(out / "tuner")
    assert list(trials.status) == ["completed"] * 3
    assert keras.saving.load_model(out / "model.keras").output_shape == (None, 3)
    assert (out / "trials.png").stat().st_size

    again = tmp_path / "again"
    settings = ["--settings", str(out / "settings.json")]
    main(["image_classification", *settings, *data, "--out", str(again)])
    metrics = json.loads((again / "metrics.json").read_text())
    assert metrics["validation_accuracy"] == pytest.approx(trials.score.iloc[0])


@pytest.mark.parametrize("import_path", [[], [""]], ids=["command", "notebook"])
@pytest.mark.sampled("notebook")
@pytest.mark.integration
def test_a_worker_runs_no_file_of_the_current_folder(
    import_path, tmp_path, monkeypatch
):
    for name in "keras_tuner", "keras_caps", "json":
        (tmp_path / f"{name}.py").write_text("open('was-run', 'w')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*import_path, *sys.path])
    search("search", max_trials=1)
    assert not (tmp_path / "was-run").exists()


def test_each_worker_gets_a_gpu_of_its_own_and_the_chief_none(monkeypatch):
    monkeypatch.setattr(processes, "_gpus", lambda: ["3", "5"])
    team = processes._Team(None, 2)
    names = "chief", "tuner0", "tuner1"
    assert [team.environment(n)["CUDA_VISIBLE_DEVICES"] for n in names] == [
        "",
        "3",
        "5",
    ]
