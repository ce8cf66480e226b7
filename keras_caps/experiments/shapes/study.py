"""The table of Wang and Liu, with baselines, and a study of the temperature."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from keras_caps.experiments.images.classification import ImageSplits
from keras_caps.experiments.runs.settings import complete
from keras_caps.experiments.runs.study import Study, study_in_parts
from keras_caps.experiments.shapes.grouping import run_grouping
from keras_caps.experiments.shapes.plots import plot_temperatures
from keras_caps.experiments.shapes.score import (
    connected_components,
    grouping_scores,
    k_means,
)
from keras_caps.settings import SHAPES, routings_with

PUBLISHED = {
    "dynamic": {3: 0.647, 5: 0.830, 10: 0.862, 15: 0.879},
    "agglomerative": {3: 0.816, 5: 0.901, 10: 0.911, 15: 0.914},
}
_BASELINES = {"connected components": connected_components, "k-means": k_means}
_ANNEALED_FROM = 10  # times the final temperature
_SCHEDULES = {
    "fixed": "fixed",
    "annealed": f"falling {_ANNEALED_FROM}-fold over the training",
    "cooled": f"falling {_ANNEALED_FROM}-fold over the iterations",
}


@dataclasses.dataclass(frozen=True)
class ShapesStudy:
    """Each run has a folder under `out`, and one that has finished is not repeated."""

    splits: ImageSplits
    out: str | os.PathLike[str]
    settings: Mapping[str, Any]
    overwrite: bool = False

    def _open(self, *outputs: str) -> contextlib.AbstractContextManager[Study]:
        title = "the study of shapes"
        return study_in_parts(self.out, title, SHAPES, outputs, self.overwrite)

    def _run(
        self, study: Study, name: str, *, test: bool, **settings: Any
    ) -> dict[str, Any]:
        chosen = {**self.settings, **settings}
        job = functools.partial(
            run_grouping,
            self.splits,
            settings=chosen,
            test=test,
            study_defaults=study.folder.defaults,
        )
        return study.run(f"{name}-seed{complete(SHAPES, chosen)['seed']}", job)

    def table(self, iterations: Sequence[int], routings: Sequence[str]) -> pd.DataFrame:
        """Test scores. With one iteration the couplings are uniform: the control."""
        with self._open("table.csv") as study:
            rows = self._routing_rows(study, iterations, routings)
            images, groups = self.splits["test"]
            for name, group in _BASELINES.items():
                found = np.stack([group(image[..., 0]) for image in images])
                score = grouping_scores(groups, found).mean()
                rows.append({"method": name, "test_ami": score})
            return study.write_table("table.csv", pd.DataFrame(rows))

    def _routing_rows(
        self, study: Study, iterations: Sequence[int], routings: Sequence[str]
    ) -> list[dict[str, Any]]:
        rows = []
        for routing in routings:
            iterates = routing in routings_with("iterations")
            for count in iterations if iterates else [1]:
                metrics = self._run(
                    study,
                    f"{routing}-{count}",
                    test=True,
                    routing=routing,
                    iterations=count if iterates else None,
                )
                rows.append(
                    {
                        "method": routing,
                        "iterations": str(count),
                        "test_ami": metrics["test_ami"],
                        "published": PUBLISHED.get(routing, {}).get(count),
                        "training_cpu_seconds": round(metrics["cpu_seconds"]),
                    }
                )
        return rows

    def temperatures(
        self,
        fixed: Sequence[float],
        annealed: Sequence[float],
        kl_weights: Sequence[float],
    ) -> pd.DataFrame:
        """Validation scores by final temperature, or by dynamic routing's KL weight."""
        runs: list[tuple[str, str, float, dict[str, float]]] = [
            ("dynamic", "fixed", weight, {"kl_weight": weight}) for weight in kl_weights
        ]
        for final in fixed:
            runs.append(("agglomerative", "fixed", final, {"temperature": final}))
        for final in annealed:
            falling = {
                "temperature": final,
                "temperature_start": _ANNEALED_FROM * final,
            }
            cooled = {"temperature": final, "cooling": _ANNEALED_FROM}
            runs.append(("agglomerative", "annealed", final, falling))
            runs.append(("agglomerative", "cooled", final, cooled))
        runs.sort(key=lambda run: run[2])
        with self._open("temperatures.csv", "temperatures.png") as study:
            rows = []
            for routing, schedule, final, settings in runs:
                name = f"{routing}-{schedule}-{final:g}"
                found = self._run(study, name, test=False, routing=routing, **settings)
                rows.append(
                    (routing, _SCHEDULES[schedule], final, found["validation_ami"])
                )
            columns = ["routing", "schedule", "temperature", "validation_ami"]
            table = pd.DataFrame(rows, columns=columns)
            with study.folder.writing("temperatures.png") as path:
                plot_temperatures(table, path)
            return study.write_table("temperatures.csv", table)
