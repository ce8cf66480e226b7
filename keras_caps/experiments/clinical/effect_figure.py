"""Draws an explanation: each variable's effect, and its effect hour by hour."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from keras_caps.experiments.clinical.report.figures import short

_MOST_VARIABLES = 15
_RAISES, _LOWERS = "#b2182b", "#2166ac"


def draw(
    effects: pd.DataFrame, variables: pd.DataFrame, step: float, title: str
) -> Figure:
    """For a cohort it draws the effects' sizes, since their signs would cancel out."""
    is_cohort = "size" in effects
    measure = "size" if is_cohort else "effect"
    top = variables.head(_MOST_VARIABLES)
    figure = Figure((11, 2.2 + 0.3 * len(top)))
    totals, hours = figure.subplots(1, 2, sharey=True, width_ratios=(1, 2.4))
    colours = np.where(top[measure] > 0, _RAISES, _LOWERS)
    totals.barh(range(len(top)), top[measure], color="#555" if is_cohort else colours)
    totals.axvline(0, color="black", linewidth=0.8)
    totals.set_yticks(range(len(top)), map(short, top["variable"]))
    totals.set_xlabel("Mean size of the effect" if is_cohort else "Effect")
    totals.set_ylim(len(top) - 0.5, -0.5)
    hours.set_title(title, loc="right", fontsize=10)

    timed = effects[effects["variable"].isin(top["variable"])].dropna(subset="hour")
    for row in np.flatnonzero(~top["variable"].isin(timed["variable"])).tolist():
        place = {"transform": hours.get_yaxis_transform(), "va": "center"}
        hours.text(0.01, row, "the whole stay", color="#555", fontsize=8, **place)
    if timed.empty:
        hours.set_xticks([])
        return figure
    steps = (timed["hour"] / step).round().astype(int)
    cells = np.full((len(top), steps.max() - steps.min() + 1), np.nan)
    rows = pd.Index(top["variable"]).get_indexer(timed["variable"])
    cells[rows, steps - steps.min()] = timed[measure]
    limit = np.nanmax(np.abs(cells)) or 1
    mesh = hours.pcolormesh(
        np.arange(steps.min(), steps.max() + 2) * step,
        np.arange(len(top) + 1) - 0.5,
        cells,
        cmap="Reds" if is_cohort else "RdBu_r",
        vmin=0 if is_cohort else -limit,
        vmax=limit,
    )
    origin = "the end" if steps.min() < 0 else "the start"
    blank = (
        "not measured, or pooled with a nearby hour" if is_cohort else "not measured"
    )
    hours.set_xlabel(f"Hours from {origin} (blank: {blank})")
    figure.colorbar(mesh, ax=hours, label="Mean size" if is_cohort else "Effect")
    return figure
