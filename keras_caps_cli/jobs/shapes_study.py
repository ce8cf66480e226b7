"""Make the table of routings and iterations on shapes, and study the temperature.

Each run has its own folder. The same command goes on from where it stopped.
"""

import argparse
from typing import Any

from keras_caps.settings import ALGORITHMS, SHAPES, routings_with
from keras_caps_cli.flags import add_run_flags, positive_float, positive_int
from keras_caps_cli.image_data import load_shapes
from keras_caps_cli.jobs.shapes import add_limit_flag
from keras_caps_cli.setting_flags import add_setting_flags, given

_SET_BY_THE_STUDY = {"routing", *filter(routings_with, SHAPES.settings)} - {"transform"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    def add_list(flag: str, default: list, text: str, **options: Any) -> None:
        text += f" (default: {' '.join(map(str, default))})"
        parser.add_argument(flag, nargs="+", default=default, help=text, **options)

    parts, routings = ["table", "temperature"], ["agglomerative", "dynamic"]
    add_list("--parts", parts, "what to make", choices=parts)
    add_list("--routings", routings, "those to train", choices=ALGORITHMS)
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
    add_limit_flag(parser)
    add_run_flags(parser, out="runs/shapes-study")
    add_setting_flags(parser, SHAPES, _SET_BY_THE_STUDY)


def settings(flags: argparse.Namespace) -> dict[str, Any]:
    """The settings that all of the study's runs share."""
    return given(flags, SHAPES, _SET_BY_THE_STUDY)


def show(table: Any) -> None:
    print(table.round(3).astype(object).fillna("").to_string(index=False))


def _refuse_unused(flags: argparse.Namespace) -> None:
    from keras_caps.experiments import InputError

    needs = {
        "iterations": {"table"},
        "fixed": {"temperature", "agglomerative"},
        "annealed": {"temperature", "agglomerative"},
        "kl_weights": {"temperature", "dynamic"},
    }
    parser = argparse.ArgumentParser()
    add_flags(parser)
    for name, needed in needs.items():
        missing = sorted(needed - {*flags.parts, *flags.routings})
        if missing and getattr(flags, name) != parser.get_default(name):
            raise InputError(
                f"--{name.replace('_', '-')} has no use without {missing[0]}, which "
                "--parts or --routings leaves out."
            )
    if "temperature" in flags.parts and not {"agglomerative", "dynamic"} & {
        *flags.routings
    }:
        raise InputError(
            "The temperature study is of agglomerative and dynamic routing. For the "
            "others, give --parts table."
        )


def run(flags: argparse.Namespace) -> None:
    from keras_caps.experiments.shapes.study import ShapesStudy

    _refuse_unused(flags)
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
