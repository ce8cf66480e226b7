"""A whole search: the trials, the leaderboard, and the winner's one test."""

import contextlib
import io
import os
import shutil
import sys
from typing import Any

import keras

from keras_caps.experiments.runs.errors import InputError
from keras_caps.experiments.runs.run_folder import RunFolder
from keras_caps.tuning.hypermodels import TaskHyperModel
from keras_caps.tuning.leaderboard import format_trials, plot_trials, read_trials
from keras_caps.tuning.processes import run_search
from keras_caps.tuning.worker import Job

_OUTPUTS = (
    "model.keras",
    "settings.json",
    "metrics.json",
    "leaderboard.csv",
    "trials.png",
)
# KerasTuner's files in its project folder, and the processes' logs.
_TUNER_FILES = ("trial_*", "oracle.json", "chief.*", "tuner[0-9]*.*")


def search(
    hypermodel: TaskHyperModel,
    out: str | os.PathLike[str],
    *,
    data: str,
    tuner: str,
    max_trials: int,
    workers: int = 1,
    seed: int = 0,
    overwrite: bool = False,
) -> str:
    """Runs or resumes a search in `out`, and returns the report to print.

    `data` names the dataset, so that a search is never resumed on another.
    """
    policy = keras.config.dtype_policy().name
    chosen = {"tuner": tuner, "max_trials": max_trials, "seed": seed}
    record = {"data": data} | chosen | hypermodel.fixed
    with RunFolder(out, record, outputs=_OUTPUTS, overwrite=overwrite) as run:
        folder = run.claim("tuner")
        folder.mkdir(exist_ok=True)
        for path in (
            p for name in _TUNER_FILES for p in folder.glob(name) if overwrite
        ):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        objective, shown = hypermodel.objective.name, set()

        def show_progress() -> None:
            for trial in read_trials(folder).sort_values("trial").itertuples():
                if trial.trial not in shown:
                    shown.add(trial.trial)
                    result = f"{objective} {trial.score:.4f}"
                    result = "failed" if trial.status == "failed" else result
                    print(f"Trial {len(shown)}/{max_trials}: {result}", file=sys.stderr)

        epochs = hypermodel.fixed["epochs"]
        job = Job(hypermodel, tuner, max_trials, epochs, seed, folder, policy)
        run_search(job, workers, show_progress)
        metrics = _save_winner(job, run)

    lines = [format_trials(read_trials(folder)), "", f"The winner, on {data}:"]
    lines += [
        f"  {name}: {'undefined' if value is None else format(value, '.4f')}"
        for name, value in metrics.items()
        if name.startswith(("val_", "test_"))
    ]
    settings = run.path / "settings.json"
    return "\n".join([*lines, f"To train it again, pass --settings {settings}"])


def _save_winner(job: Job, run: RunFolder) -> dict[str, Any]:
    trials, hypermodel = read_trials(job.folder), job.hypermodel
    with run.writing("leaderboard.csv") as path:
        trials.to_csv(path, index=False)
    if trials.score.isna().all():
        raise InputError(
            f"Every trial failed. The causes are in {job.folder}/trial_*/trial.json."
        )
    with run.writing("trials.png") as path:
        plot_trials(trials, hypermodel.objective.name, path)

    with contextlib.redirect_stdout(io.StringIO()):
        tuner = job.make_tuner()
    winner = tuner.oracle.get_best_trials(1)[0]
    model = tuner.load_model(winner)
    with run.writing("model.keras") as path:
        model.save(path)
    run.write_json("settings.json", hypermodel.settings(winner.hyperparameters))
    metrics = {"trial": winner.trial_id, hypermodel.objective.name: winner.score}
    metrics |= hypermodel._test(model)
    run.write_json("metrics.json", metrics)
    return metrics
