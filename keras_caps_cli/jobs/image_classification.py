"""Train a capsule network to classify images, then score and save it."""

import argparse
from typing import Any

from keras_caps_cli.flags import ROUTINGS, add_run_flags, positive_int
from keras_caps_cli.image_data import add_image_flags, load_images
from keras_caps_cli.routing_flags import (
    ROUTING_FLAGS,
    TRAINING_FLAGS,
    add_setting_flags,
    given,
)

SETTINGS = {
    **ROUTING_FLAGS,
    **TRAINING_FLAGS,
    "capsule_types": (positive_int, "primary capsules at each position"),
    "dropout": (float, "the share of primary capsules dropped in training"),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--network",
        choices=("small", "plain", "capsnet", "matrix"),
        default="small",
        help="small trains on a CPU, and plain is the same without capsules; capsnet, "
        "with its decoder, and matrix are the papers' (default: %(default)s)",
    )
    parser.add_argument(
        "--routing", choices=ROUTINGS, help="(default: em for matrix, else dynamic)"
    )
    add_image_flags(parser)
    add_run_flags(parser, out="runs/images")
    add_setting_flags(parser, SETTINGS)


def settings(flags: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `train_image_classifier` that the flags stand for."""
    return given(
        flags, [*SETTINGS, "network", "routing", "transform", "seed", "overwrite"]
    )


def run(flags: argparse.Namespace) -> None:
    from keras_caps.experiments import train_image_classifier

    metrics = train_image_classifier(load_images(flags), flags.out, **settings(flags))
    print(
        f"Test accuracy: {metrics['test_accuracy']:.2%}. The model is in {flags.out}."
    )
