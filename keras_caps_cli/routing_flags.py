"""The flags that the image and shapes jobs share. One not given is left out."""

import argparse
from collections.abc import Sequence
from typing import Any

from keras_caps_cli.flags import positive_float, positive_int

ROUTING_FLAGS = {
    "iterations": (positive_int, "routing iterations"),
    "temperature": (positive_float, "agglomerative routing's; dynamic's KL weight"),
    "temperature_start": (positive_float, "anneal the temperature from this value"),
    "cooling": (positive_float, "the first iteration's temperature over the last's"),
    "eta_start": (positive_float, "spectral routing's eta at the first batch"),
    "eta_end": (positive_float, "its eta at the last batch"),
}
TRAINING_FLAGS = {
    "epochs": (positive_int, "how long to train"),
    "batch_size": (positive_int, "images in a batch"),
    "learning_rate": (positive_float, "Adam's highest rate"),
    "capsule_dim": (positive_int, "the size of an output capsule"),
}


def add_setting_flags(parser: argparse.ArgumentParser, flags: dict[str, Any]) -> None:
    group = parser.add_argument_group("the network and its training")
    group.add_argument(
        "--transform",
        choices=("linear", "residual", "matrix"),
        help="how votes are made",
    )
    for name, (kind, text) in flags.items():
        metavar = "N" if kind is positive_int else "X"
        group.add_argument(
            f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=text
        )


def given(flags: argparse.Namespace, names: Sequence[str]) -> dict[str, Any]:
    values = {name: getattr(flags, name) for name in names}
    return {name: value for name, value in values.items() if value is not None}
