"""The report's figures, drawn from its tables alone."""

import io
from collections.abc import Callable, Collection, Iterator
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from keras_caps.experiments.clinical.report.assessment import EVERYONE

# Okabe and Ito's colours, with a line each for those who print in grey.
_LOOKS = (
    ("#0072B2", "o", "-"),
    ("#D55E00", "s", "--"),
    ("#009E73", "^", "-."),
    ("#CC79A7", "D", (0, (5, 1, 1, 1, 1, 1))),
)
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A label may hold dollar signs.
    "text.usetex": False,
    "font.size": 10,
    "lines.markersize": 4,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}


def as_png(draw: Callable[[], Figure], data: str, simulated: bool) -> bytes:
    with matplotlib.rc_context(_STYLE):
        figure, image = draw(), io.BytesIO()
        # A figure may be passed on without its report.
        is_unsaid = simulated and "simulated" not in data
        note = f"Data: {short(data)}{' (simulated)' if is_unsaid else ''}"
        figure.suptitle(note, x=0.005, ha="left", fontsize=9, color="#555")
        figure.savefig(image, format="png", dpi=130)
    return image.getvalue()


def short(name: Any) -> str:
    text = " ".join(str(name).split())
    return text if len(text) <= 44 else f"{text[:43]}…"


def _panels(table: pd.DataFrame) -> tuple[Figure, Iterator[tuple[Any, pd.DataFrame]]]:
    labels = table.groupby("label", sort=False)
    across = 2 if len(labels) == 4 else min(len(labels), 3)
    down = -(-len(labels) // across)
    figure = Figure((max(3.8 * across, 5), 3.5 * down + 0.6))
    panels = []
    for number, (label, rows) in enumerate(labels, start=1):
        panels.append((figure.add_subplot(down, across, number), rows))
        panels[-1][0].set_title(short(label), fontsize=10)
        panels[-1][0].grid(True, alpha=0.25)
    return figure, iter(panels)


def _lines(axes: Any, rows: pd.DataFrame, x: str, y: str, *, markers: bool) -> None:
    models = rows.groupby("model", sort=False)
    for number, (model, part) in enumerate(models):
        look = ("#777", "", ":") if model == EVERYONE else _LOOKS[number]
        style = {"color": look[0], "marker": look[1] * markers, "linestyle": look[2]}
        axes.plot(part[x], part[y], label=model, zorder=9 - number, **style)


def _with_legend(figure: Figure) -> Figure:
    entries = figure.axes[0].get_legend_handles_labels()
    across = 2 if len(figure.axes) == 1 else 3
    figure.legend(*entries, loc="outside lower center", ncols=across)
    return figure


def calibration(table: pd.DataFrame, numbers: Collection[str]) -> Figure:
    figure, panels = _panels(table)
    for axes, rows in panels:
        values = rows[["predicted", "observed"]].to_numpy()
        is_number = rows["label"].iloc[0] in numbers
        ends = [values.min() if is_number else 0, values.max()]
        axes.plot(ends, ends, color="#777", linestyle=":")
        _lines(axes, rows, "predicted", "observed", markers=True)
        axes.set_xlabel("Median prediction" if is_number else "Predicted risk")
        axes.set_ylabel("Observed median" if is_number else "Observed share")
    return _with_legend(figure)


def decision_curve(table: pd.DataFrame) -> Figure:
    figure, panels = _panels(table)
    for axes, rows in panels:
        _lines(axes, rows, "threshold", "net_benefit", markers=False)
        axes.axhline(0, color="black", linewidth=0.8, label="treat no one")
        top = max(rows["net_benefit"].max(), 0.01)
        useful = rows.loc[rows["net_benefit"] > 0.02 * top, "threshold"]
        axes.set(xlim=(0, min(1, max(useful, default=0) + 0.1)), xlabel="Threshold")
        axes.set(ylim=(-0.2 * top, 1.1 * top), ylabel="Net benefit")
    return _with_legend(figure)
