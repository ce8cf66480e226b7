"""Train a network to group overlapping shapes without labels, and score it."""

import argparse
from typing import Any

from keras_caps_cli.flags import add_run_flags, positive_int
from keras_caps_cli.image_data import load_shapes
from keras_caps_cli.setting_flags import add_setting_flags, given

# Those that a study holds the same in all its runs.
SHARED = {
    "epochs": 5,
    "batch_size": 32,
    "learning_rate": "0.005; capsnet: 0.001",
    "primary_dim": "16; capsnet: 8",
    "capsule_dim": 16,
    "transform": "linear",
}
ROUTING = {
    "iterations": 5,
    "kl_weight": "0.5, and more above 5 iterations",
    "temperature": "falling from 0.3 to 0.03, or to more above 5 iterations",
    "temperature_start": None,
    "cooling": 1.0,
}


def add_shapes_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--network",
        choices=("small", "capsnet"),
        default="small",
        help="small trains on a CPU; capsnet is the paper's (default: %(default)s)",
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
    add_setting_flags(parser, "the network and its training", SHARED | ROUTING)


def settings(flags: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `train_grouping` that the flags stand for."""
    return given(flags, [*SHARED, *ROUTING, "network", "routing", "seed", "overwrite"])


def run(flags: argparse.Namespace) -> None:
    from keras_caps.experiments import train_grouping

    metrics = train_grouping(load_shapes(flags.limit), flags.out, **settings(flags))
    print(f"Test AMI: {metrics['test_ami']:.3f}. See {flags.out / 'groups.png'}.")
