"""The pictures of the grouping experiment."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure

# Colours that stay apart for colour-blind readers.
_COLOURS = to_rgba_array(["#e69f00", "#56b4e9", "#009e73", "#cc79a7"])[:, :3]
_OVERLAP = 0.85
FIRST_SHOWN, WORST_SHOWN = 7, 3


def plot_groups(
    images: np.ndarray,
    true_groups: np.ndarray,
    outputs: Mapping[str, np.ndarray],
    scores: np.ndarray,
    path: Path,
) -> None:
    """The first few images and the worst few, with what the network made of them."""
    first = list(range(min(FIRST_SHOWN, len(scores))))
    shown = [*first, *np.argsort(scores)[:WORST_SHOWN]]
    capsules = outputs["groups"].shape[-1]
    titles = ["input", "true groups", "found groups"]
    titles += [f"capsule {k + 1}" for k in range(capsules)]
    figure = Figure(figsize=(len(shown), len(titles) + 0.4), layout="constrained")
    grid = figure.subplots(len(titles), len(shown), squeeze=False)
    for column, index in enumerate(shown):
        lit, true = images[index].astype(float), true_groups[index].astype(int)
        panels = [
            lit * np.ones(3),
            np.where(true[..., None] > 0, _COLOURS[true - 1], lit * _OVERLAP),
            lit * _COLOURS[outputs["groups"][index].argmax(axis=-1)],
            *(
                outputs["drawings"][index][..., [k]] * _COLOURS[k]
                for k in range(capsules)
            ),
        ]
        for axes, panel in zip(grid[:, column], panels, strict=True):
            axes.imshow(np.clip(panel, 0, 1), interpolation="nearest")
            axes.set(xticks=[], yticks=[])
        kind = "AMI" if column < len(first) else "worst:"
        grid[0, column].set_title(f"{kind} {scores[index]:.2f}", fontsize=9)
    for axes, title in zip(grid[:, 0], titles, strict=True):
        axes.set_ylabel(title, fontsize=9)
    figure.savefig(path, dpi=90)


def plot_temperatures(study: pd.DataFrame, path: Path) -> None:
    """Plots a line for each routing and schedule of `ShapesStudy.temperatures`."""
    figure = Figure(figsize=(6.4, 4.2), layout="constrained")
    axes = figure.subplots()
    lines = study.groupby(["routing", "schedule"])
    for marker, (names, rows) in zip("os^D", lines, strict=False):
        label = ", ".join(names)
        axes.plot(rows.temperature, rows.validation_ami, marker=marker, label=label)
    axes.set_xscale("log")
    axes.set_xlabel("Final temperature, or dynamic routing's KL weight")
    axes.set_ylabel("Validation AMI")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", fontsize=9, frameon=False)
    figure.savefig(path, dpi=110)
