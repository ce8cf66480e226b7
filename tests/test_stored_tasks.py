"""Unfinished runs and searches of the first release, which must all go on.

Run this file with that release on the path to write those that are missing.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from keras_caps import experiments
from keras_caps.tuning import PhenotypingHyperModel
from keras_caps.tuning.leaderboard import read_trials
from keras_caps.tuning.search import search
from tests.images import bar_splits, shape_splits
from tests.toy_stays import toy_cohort

STORED = Path(__file__).parent / "stored" / "runs"
TINY = {"epochs": 2, "batch_size": 16, "capsule_dim": 4, "iterations": 2}


def images(out):
    options = {"routing": "agglomerative", "temperature": 1, "temperature_start": 3}
    return experiments.train_image_classifier(
        bar_splits(), out, capsule_types=1, **options, **TINY
    )


def shapes(out):
    return experiments.train_grouping(shape_splits(32), out, primary_dim=4, **TINY)


def search_in(out, tuner):
    epochs, trials = {"random": (1, 2), "hyperband": (3, 4)}[tuner]
    fixed = {"steps": 6, "filters": 4, "features": 4, "epochs": epochs}
    hypermodel = PhenotypingHyperModel(toy_cohort(), **fixed)
    search(hypermodel, out, data="toy stays", tuner=tuner, max_trials=trials, seed=3)


def space_and_draws(out):
    folder = Path(out, "tuner")
    oracle = json.loads((folder / "oracle.json").read_text())
    trials = [json.loads(p.read_text()) for p in sorted(folder.glob("*/trial.json"))]
    draws = [trial["hyperparameters"]["values"] for trial in trials]
    return {"space": oracle["hyperparameters"]["space"], "draws": draws}


def ending(name):
    """What the release itself made of the stored folder."""
    return json.loads((STORED / f"{name}.json").read_text())


@pytest.mark.parametrize("train", [images, shapes])
def test_an_interrupted_run_ends_as_it_did_in_the_release(train, tmp_path):
    name = f"interrupted-{train.__name__}"
    first, second = train(shutil.copytree(STORED / name, tmp_path / "run"))["history"]
    assert first == ending(name)[0]
    assert second["loss"] == pytest.approx(ending(name)[1]["loss"], rel=1e-3)


@pytest.mark.parametrize(
    "tuner", ["random", pytest.param("hyperband", marks=pytest.mark.slow)]
)
@pytest.mark.usefixtures("without_workers", "untraced")
def test_a_search_runs_the_trials_that_it_had_left(tuner, tmp_path):
    out = shutil.copytree(STORED / f"unfinished-{tuner}", tmp_path / "search")
    before = read_trials(out / "tuner")
    search_in(out, tuner)
    after = read_trials(out / "tuner")
    assert list(after.status) == ["completed"] * (len(before) + 1)
    assert set(before.score) < set(after.score)
    assert space_and_draws(out) == ending(f"unfinished-{tuner}")


def _store(name, run, cut, outcome):
    if (STORED / name).exists():
        return
    with cut, contextlib.suppress(EOFError):
        run(STORED / name)
    for log in (STORED / name).glob("tuner/*.log"):
        log.unlink()
    with tempfile.TemporaryDirectory() as folder:
        result = run(shutil.copytree(STORED / name, folder, dirs_exist_ok=True))
        (STORED / f"{name}.json").write_text(json.dumps(outcome(result, folder)) + "\n")


def _stop_a_trial_early(job, *_):
    tuner = job.make_tuner()

    def stop():
        if len(tuner.oracle.trials) == job.max_trials - 1:
            raise EOFError

    tuner.pre_create_trial = stop
    tuner.search(verbose=0)


if __name__ == "__main__":
    for train in images, shapes:
        _store(
            f"interrupted-{train.__name__}",
            train,
            mock.patch("keras_caps.experiments.training._log", side_effect=EOFError),
            lambda metrics, _: metrics["history"],
        )
    for kind in "random", "hyperband":
        _store(
            f"unfinished-{kind}",
            lambda out, kind=kind: search_in(out, kind),
            mock.patch("keras_caps.tuning.search.run_search", _stop_a_trial_early),
            lambda _, folder: space_and_draws(folder),
        )
