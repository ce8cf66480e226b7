"""A search's trials as a table, and as a picture."""

import math
from pathlib import Path

import pandas as pd
from matplotlib import ticker
from matplotlib.figure import Figure

from keras_caps.tuning.files import stored_trials

_OWN_COLUMNS = ["trial", "status", "score"]


def read_trials(folder: Path) -> pd.DataFrame:
    """The trials that have ended, best first, from a KerasTuner project folder."""
    rows = []
    for trial in stored_trials(folder):
        if trial["status"] in ("COMPLETED", "FAILED"):
            score = trial["score"] if trial["status"] == "COMPLETED" else math.nan
            values = {
                name.removeprefix("tuner/"): value
                for name, value in trial["hyperparameters"]["values"].items()
                if name == "tuner/epochs" or not name.startswith("tuner/")
            }
            own = trial["trial_id"], trial["status"].lower(), score
            rows.append(dict(zip(_OWN_COLUMNS, own, strict=True)) | values)
    table = pd.DataFrame(rows, columns=None if rows else _OWN_COLUMNS)
    return table.sort_values("score", ascending=False, kind="stable")


def format_trials(trials: pd.DataFrame) -> str:
    return trials.to_string(index=False, na_rep="", float_format="{:.4g}".format)


def plot_trials(trials: pd.DataFrame, objective: str, path: Path) -> None:
    """The score against each hyperparameter, with the winner in orange."""
    scored = trials.dropna(subset="score").dropna(axis="columns", how="all")
    names = scored.columns.drop(_OWN_COLUMNS)
    rows = math.ceil(len(names) / 4)
    figure = Figure(figsize=(12, 2.5 * rows), layout="constrained")
    panels = figure.subplots(rows, 4, sharey=True, squeeze=False).ravel()
    for axes, name in zip(panels, names, strict=False):
        used = scored.dropna(subset=name)
        colours = ["C1" if index == scored.index[0] else "C0" for index in used.index]
        axes.scatter(used[name], used.score, c=colours, alpha=0.8)
        if name in ("learning_rate", "temperature", "temperature_start"):
            axes.set_xscale("log")
            axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 3)))
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter(ticker.NullFormatter())
        if name == "routing":
            axes.tick_params(axis="x", labelrotation=20)
        axes.set_xlabel(name)
        axes.margins(x=0.15)
    for axes in panels[len(names) :]:
        axes.remove()
    figure.supylabel(objective)
    figure.savefig(path, dpi=90)
