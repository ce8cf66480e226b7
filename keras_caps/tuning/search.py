"""A whole search: the trials, the leaderboard, and the winner's one test."""

import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Any

from keras_caps.experiments.runs.errors import InputError
from keras_caps.experiments.runs.run_folder import FOLDER_MODE, RunFolder
from keras_caps.experiments.runs.run_record import read_record, resumed_settings
from keras_caps.experiments.runs.training import routing_path
from keras_caps.settings import AVERAGE
from keras_caps.tuning import files
from keras_caps.tuning.hypermodels import TaskHyperModel
from keras_caps.tuning.leaderboard import format_trials, plot_trials, read_trials
from keras_caps.tuning.processes import run_search
from keras_caps.tuning.tuner_internals import Trial
from keras_caps.tuning.worker import Job

_OUTPUTS = (
    "model.keras",
    "settings.json",
    "metrics.json",
    "leaderboard.csv",
    "trials.png",
)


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
    recorded = hypermodel.begin_search(resumed_settings(out, overwrite=overwrite))
    folder = Path(out, "tuner")
    epochs = (hypermodel.defaults | hypermodel.fixed)["epochs"]
    job = Job(hypermodel, tuner, max_trials, epochs, seed, folder)
    earlier = read_record(Path(out))
    was_search = bool(earlier and folder.name in earlier["files"])
    if not was_search and (foreign := files.written_by_search(folder)):
        raise InputError(
            f"{foreign[0]} was not written by this search, and would be lost. "
            "Move it, or choose another folder."
        )
    if tuner == "hyperband" and (overwrite or not was_search):
        job.make_oracle().check_it_halves()
    chosen = {"tuner": tuner, "max_trials": max_trials, "seed": seed}
    with RunFolder(
        out,
        {"data": data} | chosen | recorded,
        outputs=_OUTPUTS,
        overwrite=overwrite,
        defaults=hypermodel.defaults,
    ) as run:
        if overwrite:
            # A killed search has not listed its latest files in its record.
            files.erase_search(folder)
        run.claim(folder.name).mkdir(FOLDER_MODE, exist_ok=True)
        objective, shown = hypermodel.objective.name, set()

        def show_progress() -> None:
            for trial in read_trials(folder).sort_values("trial").itertuples():
                if trial.trial not in shown:
                    shown.add(trial.trial)
                    result = f"{objective} {trial.score:.4f}"
                    if trial.status == "failed":
                        result = "failed"
                    elif path := _routing_path(folder, trial.trial):
                        result += f", trained on the {path} path"
                    print(f"Trial {len(shown)}/{max_trials}: {result}", file=sys.stderr)

        try:
            run_search(job, workers, show_progress)
        finally:
            with contextlib.suppress(OSError):  # The disk may be full.
                run.own(files.written_by_search(folder))
        metrics = _save_winner(job, run)

    lines = [format_trials(read_trials(folder)), "", f"The winner, on {data}:"]
    lines += [
        f"  {name}: {'undefined' if value is None else format(value, '.4f')}"
        for name, value in metrics.items()
        if name.startswith(("val_", "test_"))
    ]
    if run.settings.get("hand_over") == AVERAGE:
        lines.append(
            "The test scores, and model.keras, are of its average with logistic "
            "regression and gradient-boosted trees. Each alone is in models/."
        )
    advice = f"To train it again, pass --settings {run.path / 'settings.json'}"
    return "\n".join([*lines, advice])


def _routing_path(folder: Path, trial: str) -> str | None:
    """The path that a trial's routing trained on, if the trial has a history."""
    path = folder / f"trial_{trial}" / files.HISTORY
    return routing_path(json.loads(path.read_bytes())) if path.exists() else None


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

    stored = job.folder / f"trial_{trials.trial.iloc[0]}"
    winner = Trial.load(str(stored / "trial.json"))
    model = hypermodel.build(winner.hyperparameters)
    try:
        model.load_weights(stored / "checkpoint.weights.h5")
    except (OSError, ValueError) as error:
        raise InputError(
            f"The winner's weights in {stored} are missing or damaged. Delete that "
            "folder, and the same command goes on without it."
        ) from error
    settings = hypermodel.settings(winner.hyperparameters)
    if model.compute_dtype != model.variable_dtype:
        settings["mixed_precision"] = True
    model = hypermodel.hand_over(model, run)
    with run.writing("model.keras") as path:
        model.save(path)
    run.write_json("settings.json", settings)
    metrics = {"trial": winner.trial_id, hypermodel.objective.name: winner.score}
    metrics["routing_path"] = _routing_path(job.folder, winner.trial_id)
    metrics |= hypermodel._test(model)
    run.write_json("metrics.json", metrics)
    return metrics
