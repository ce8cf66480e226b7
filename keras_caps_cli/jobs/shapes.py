"""Train a network to group overlapping shapes without labels, and score it."""

import argparse
from typing import Any

from keras_caps.settings import SHAPES
from keras_caps_cli.flags import add_run_flags, positive_int
from keras_caps_cli.image_data import load_shapes
from keras_caps_cli.setting_flags import add_setting_flags, given


def add_limit_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--limit", type=positive_int, metavar="N", help="use N images of each split"
    )


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_limit_flag(parser)
    add_run_flags(parser, out="runs/shapes")
    add_setting_flags(parser, SHAPES)


def settings(flags: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `train_grouping` that the flags stand for."""
    return given(flags, SHAPES) | {"overwrite": flags.overwrite}


def run(flags: argparse.Namespace) -> None:
    from keras_caps.experiments import train_grouping

    metrics = train_grouping(load_shapes(flags.limit), flags.out, **settings(flags))
    print(f"Test AMI: {metrics['test_ami']:.3f}. See {flags.out / 'groups.png'}.")
