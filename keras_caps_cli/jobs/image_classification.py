"""Train a capsule network to classify images, then score and save it."""

import argparse
from typing import Any

from keras_caps_cli.flags import ROUTINGS, add_run_flags
from keras_caps_cli.image_data import add_image_flags, load_images
from keras_caps_cli.setting_flags import add_setting_flags, given

TRAINING = {
    "epochs": 6,
    "batch_size": 64,
    "learning_rate": "0.005; capsnet: 0.001",
    "shift": 0,
}
NETWORK = {
    "capsule_types": "4; capsnet: 32; matrix: 8",
    "capsule_dim": 16,
    "capsule_dropout": 0.0,
    "transform": "linear; matrix: matrix",
    "iterations": 3,
    "kl_weight": 1.0,
    "temperature": 3.0,
    "temperature_start": None,
    "cooling": 1.0,
    "eta_start": "the layer's own",
    "eta_end": None,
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
    add_setting_flags(parser, "training", TRAINING).add_argument(
        "--mirror",
        action="store_true",
        help="swap left and right in half of the training images",
    )
    add_setting_flags(parser, "the network", NETWORK)


def settings(flags: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `train_image_classifier` that the flags stand for."""
    own = ("network", "routing", "mirror", "seed", "overwrite")
    return given(flags, [*TRAINING, *NETWORK, *own])


def run(flags: argparse.Namespace) -> None:
    from keras_caps.experiments import train_image_classifier

    metrics = train_image_classifier(load_images(flags), flags.out, **settings(flags))
    print(
        f"Test accuracy: {metrics['test_accuracy']:.2%}. The model is in {flags.out}."
    )
