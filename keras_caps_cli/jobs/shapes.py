"""Train a network to group overlapping shapes without labels, and score it."""

import argparse
from typing import Any

from keras_caps_cli.flags import add_run_flags, positive_int
from keras_caps_cli.image_data import load_shapes
from keras_caps_cli.routing_flags import (
    ROUTING_FLAGS,
    TRAINING_FLAGS,
    add_setting_flags,
    given,
)

SETTINGS = {
    **{name: flag for name, flag in ROUTING_FLAGS.items() if "eta" not in name},
    **TRAINING_FLAGS,
    "primary_dim": (positive_int, "the size of a primary capsule"),
}


def add_shapes_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--preset",
        choices=("small", "paper"),
        default="small",
        help="small trains on a CPU; paper is the full CapsNet (default: %(default)s)",
    )
    parser.add_argument(
        "--limit", type=positive_int, metavar="N", help="use N images of each split"
    )


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--routing",
        choices=("agglomerative", "dynamic"),
        default="agglomerative",
        help="(default: %(default)s)",
    )
    add_shapes_flags(parser)
    add_run_flags(parser, out="runs/shapes")
    add_setting_flags(parser, SETTINGS)


def settings(flags: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `train_grouping` that the flags stand for."""
    return given(
        flags, [*SETTINGS, "preset", "routing", "transform", "seed", "overwrite"]
    )


def run(flags: argparse.Namespace) -> None:
    from keras_caps.experiments import train_grouping

    metrics = train_grouping(load_shapes(flags.limit), flags.out, **settings(flags))
    print(f"Test AMI: {metrics['test_ami']:.3f}. See {flags.out / 'groups.png'}.")
