"""The study's figures, drawn from its tables alone."""

import functools
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from keras_caps.experiments.clinical.data.cohort import Cohort
from keras_caps.experiments.clinical.report.figures import as_png, short
from keras_caps.models.summaries import SUMMARIES

# Okabe and Ito's colours, with a marker each for those who print in grey.
_LOOKS = {
    "spectral": ("#0072B2", "o"),
    "em": ("#D55E00", "s"),
    "gru": ("#009E73", "^"),
    "conv": ("#000000", "v"),
    "logistic": ("#999999", "D"),
    "no-skip": ("#56B4E9", "P"),
    "spread": ("#CC79A7", "X"),
    "dynamic": ("#E69F00", "<"),
    "agglomerative": ("#8C6D31", ">"),
}


def draw_all(tables: dict[str, pd.DataFrame], cohort: Cohort) -> dict[str, bytes]:
    """Each figure that has data, by name, as PNG."""
    drawings: dict[str, tuple[str, Any]] = {
        "convergence": ("curves", _convergence),
        "sweep": ("sweep", _sweep),
        "reliability": ("reliability", _reliability),
        "poses": ("pose_correlations", lambda t: _poses(t, cohort.primary_label)),
    }
    return {
        name: as_png(
            functools.partial(draw, tables[source]), cohort.name, cohort.simulated
        )
        for name, (source, draw) in drawings.items()
        if not tables[source].empty
    }


def _line(axes: Any, model: Any, x: Any, y: Any, band: Any = None) -> None:
    colour, marker = _LOOKS.get(model, (None, "*"))
    axes.plot(x, y, color=colour, marker=marker, label=model, linewidth=1.3)
    if band is not None:
        axes.fill_between(x, *band, color=colour, alpha=0.12, linewidth=0)
    axes.grid(True, alpha=0.25)


def _convergence(curves: pd.DataFrame) -> Figure:
    figure = Figure((11, 8.4))
    measures = {
        "training_loss": "Training loss",
        "test_loss": "Test loss",
        "micro_auroc": "Test micro AUROC",
    }
    clocks = {
        "batches": "Batches",
        "seconds": "Wall seconds of training",
        "cpu_seconds": "CPU seconds of training",
    }
    grid = figure.subplots(len(clocks), len(measures), sharey="col")
    for row, (clock, x_label) in zip(grid, clocks.items(), strict=True):
        for axes, (measure, y_label) in zip(row, measures.items(), strict=True):
            for model, curve in curves.groupby("model", sort=False):
                y, sd = curve[measure], curve[f"{measure}_sd"]
                _line(axes, model, curve[clock], y, (y - sd, y + sd))
            axes.set(xlabel=x_label, ylabel=y_label, xlim=(0, None))
    grid[0, 0].legend()
    return figure


def _sweep(sweep: pd.DataFrame) -> Figure:
    figure = Figure((6, 3.8))
    axes = figure.subplots()
    for model, rows in sweep.groupby("model"):
        x = np.log10(rows["learning_rate"])
        _line(axes, model, x, rows["value"], (rows["low"], rows["high"]))
    rates = sweep["learning_rate"].unique()
    axes.set_xticks(np.log10(rates), [f"{rate:g}" for rate in rates])
    axes.set(xlabel="Learning rate", ylabel="Validation loss")
    axes.legend()
    return figure


def _reliability(reliability: pd.DataFrame) -> Figure:
    targets = reliability.groupby("target", sort=False)
    figure = Figure((4.8 * len(targets), 4.8))
    panels = figure.subplots(1, len(targets), squeeze=False)[0]
    for axes, (target, rows) in zip(panels, targets, strict=True):
        top = rows[["predicted", "observed"]].to_numpy().max()
        axes.plot([0, top], [0, top], color="#777", linestyle=":")
        for model, bins in rows.groupby("model", sort=False):
            _line(axes, model, bins["predicted"], bins["observed"])
        axes.set(title=short(target), xlabel="Predicted risk", ylabel="Observed share")
    panels[0].legend()
    return figure


def _poses(table: pd.DataFrame, primary_label: str | None) -> Figure:
    capsules, variables = list(table["capsule"].unique()), table["variable"].unique()
    shape = (len(capsules), -1, len(variables), len(SUMMARIES))
    correlation = table["correlation"].to_numpy(float).reshape(shape)
    significant = table["significant"].to_numpy(float).reshape(shape)
    tests = np.isfinite(correlation).sum(axis=(1, 3))
    share = significant.sum(axis=(1, 3)) / np.where(tests > 0, tests, np.nan)
    shown = capsules.index(primary_label) if primary_label else 0

    heights = 3, 0.4 + 0.2 * len(capsules)
    figure = Figure((12, sum(heights) + 2.2))
    upper, lower = figure.subplots(2, 1, sharex=True, height_ratios=heights)
    cells = correlation[shown].reshape(correlation.shape[1], -1)
    limit = np.abs(np.nan_to_num(cells)).max() or 1

    def heat_map(axes: Any, values: np.ndarray, label: str, **style: Any) -> None:
        extent = (0, len(variables), len(values) - 0.5, -0.5)
        image = axes.imshow(
            values, aspect="auto", interpolation="nearest", extent=extent, **style
        )
        axes.set_facecolor("#bbb")
        for edge in range(1, len(variables)):
            axes.axvline(edge, color="white", linewidth=1)
        figure.colorbar(image, axes.inset_axes((1.01, 0, 0.015, 1)), label=label)

    heat_map(upper, cells, "Spearman", cmap="RdBu_r", vmin=-limit, vmax=limit)
    upper.set(title=f"The capsule of {short(capsules[shown])}", ylabel="Pose dimension")
    upper.yaxis.get_major_locator().set_params(integer=True)
    heat_map(lower, 100 * share, "Significant, %", cmap="viridis", vmin=0, vmax=100)
    lower.set_title("Every output capsule")
    lower.set_yticks(range(len(capsules)), map(short, capsules), fontsize=8)
    centres = np.arange(len(variables)) + 0.5
    lower.set_xticks(
        centres, map(short, variables), rotation=60, ha="right", fontsize=8
    )
    return figure
