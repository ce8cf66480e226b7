"""The table of Wang and Liu, with baselines, and a study of the temperature."""

import dataclasses
import gc
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from keras_caps.experiments.images.classification import ImageSplits
from keras_caps.experiments.runs.errors import InputError
from keras_caps.experiments.runs.run_folder import atomic
from keras_caps.experiments.runs.settings import complete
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

    def _run(self, name: str, *, test: bool, **settings: Any) -> dict[str, Any]:
        chosen = {**self.settings, **settings}
        name = f"{name}-seed{complete(SHAPES, chosen)['seed']}"
        print(f"Run {name}", file=sys.stderr)
        # Not `clear_session`, which forgets the precision and the devices.
        gc.collect()
        return run_grouping(
            self.splits,
            Path(self.out, name),
            chosen,
            test=test,
            reuse=True,
            overwrite=self.overwrite,
        )

    def _check_own(self, name: str, header: bytes, *beside: str) -> None:
        """The tables are in no run's record, so their header says whose they are."""
        table = Path(self.out, name)
        if table.is_file() and table.read_bytes().startswith(header):
            return
        for path in filter(Path.exists, [table, *map(table.with_name, beside)]):
            raise InputError(
                f"{path} was not written by this study, and would be lost. "
                "Move it, or choose another folder."
            )

    def _write(self, name: str, rows: list[dict[str, Any]]) -> pd.DataFrame:
        table = pd.DataFrame(rows)
        with atomic(Path(self.out, name)) as path:
            table.to_csv(path, index=False)
        return table

    def table(self, iterations: Sequence[int], routings: Sequence[str]) -> pd.DataFrame:
        """Test scores. With one iteration the couplings are uniform: the control."""
        self._check_own("table.csv", b"method,iterations,test_ami,")
        rows = []
        for routing in routings:
            iterates = routing in routings_with("iterations")
            for count in iterations if iterates else [1]:
                metrics = self._run(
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
        images, groups = self.splits["test"]
        for name, group in _BASELINES.items():
            found = np.stack([group(image[..., 0]) for image in images])
            rows.append(
                {"method": name, "test_ami": grouping_scores(groups, found).mean()}
            )
        return self._write("table.csv", rows)

    def temperatures(
        self,
        fixed: Sequence[float],
        annealed: Sequence[float],
        kl_weights: Sequence[float],
    ) -> pd.DataFrame:
        """Validation scores by final temperature, or by dynamic routing's KL weight."""
        header = b"routing,schedule,temperature,"
        self._check_own("temperatures.csv", header, "temperatures.png")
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
        rows = []
        for routing, schedule, final, settings in sorted(runs, key=lambda run: run[2]):
            name = f"{routing}-{schedule}-{final:g}"
            metrics = self._run(name, test=False, routing=routing, **settings)
            rows.append(
                {
                    "routing": routing,
                    "schedule": _SCHEDULES[schedule],
                    "temperature": final,
                    "validation_ami": metrics["validation_ami"],
                }
            )
        table = self._write("temperatures.csv", rows)
        with atomic(Path(self.out, "temperatures.png")) as path:
            plot_temperatures(table, path)
        return table
