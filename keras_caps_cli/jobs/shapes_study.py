"""Make the table of routings and iterations on shapes, and study the temperature.

Each run has its own folder. The same command goes on from where it stopped.
"""

import argparse
from typing import Any

from keras_caps_cli.flags import add_run_flags, positive_float, positive_int
from keras_caps_cli.image_data import load_shapes
from keras_caps_cli.jobs.shapes import SHARED, add_shapes_flags
from keras_caps_cli.setting_flags import add_setting_flags, given


def add_flags(parser: argparse.ArgumentParser) -> None:
    def add_list(flag: str, default: list, text: str, **options: Any) -> None:
        text += f" (default: {' '.join(map(str, default))})"
        parser.add_argument(flag, nargs="+", default=default, help=text, **options)

    parts, routings = ["table", "temperature"], ["agglomerative", "dynamic"]
    add_list("--parts", parts, "what to make", choices=parts)
    add_list("--routings", routings, "those to train", choices=routings)
    add_list(
        "--iterations",
        [1, 3, 5, 10, 15],
        "the table's columns",
        type=positive_int,
        metavar="N",
    )
    number: dict[str, Any] = {"type": positive_float, "metavar": "X"}
    add_list("--fixed", [0.01, 0.03, 0.1, 0.3, 1.0], "fixed temperatures", **number)
    add_list("--annealed", [0.01, 0.03], "temperatures to fall to", **number)
    # As many runs as agglomerative routing has, so that both are tuned alike.
    kl_weights = [0.01, 0.03, 0.1, 0.3, 0.5, 1.0, 2.0, 3.0, 10.0]
    add_list("--kl-weights", kl_weights, "those of dynamic routing", **number)
    add_shapes_flags(parser)
    add_run_flags(parser, out="runs/shapes-study")
    add_setting_flags(parser, "the network and its training", SHARED)


def settings(flags: argparse.Namespace) -> dict[str, Any]:
    """The settings that all of the study's runs share."""
    return given(flags, [*SHARED, "network", "seed"])


def show(table: Any) -> None:
    print(table.round(3).astype(object).fillna("").to_string(index=False))


def run(flags: argparse.Namespace) -> None:
    from keras_caps.experiments.shapes.study import ShapesStudy

    study = ShapesStudy(
        load_shapes(flags.limit), flags.out, settings(flags), flags.overwrite
    )
    if "table" in flags.parts:
        show(study.table(flags.iterations, flags.routings))
    if "temperature" in flags.parts:
        fixed, annealed, kl_weights = flags.fixed, flags.annealed, flags.kl_weights
        if "agglomerative" not in flags.routings:
            fixed, annealed = [], []
        if "dynamic" not in flags.routings:
            kl_weights = []
        show(study.temperatures(fixed, annealed, kl_weights))
