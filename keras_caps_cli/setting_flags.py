"""The flags that set a network and its training. A name means the same in every job.

Each is named as the library's keyword. The library checks the ranges that the types
do not.
"""

import argparse
from collections.abc import Iterable, Mapping
from typing import Any

from keras_caps_cli.flags import positive_float, positive_int

# A setting's type, or its choices, and its meaning.
_SETTINGS: dict[str, tuple[Any, str]] = {
    "epochs": (positive_int, "the most epochs to train for"),
    "batch_size": (positive_int, "examples in a batch"),
    "learning_rate": (positive_float, "Adam's highest rate"),
    "weight_decay": (float, "decoupled, as in AdamW"),
    "average_epochs": (float, "the horizon of weight averaging; 0 for none"),
    "primary_weight": (positive_float, "the loss weight of PhysioNet's death"),
    "shift": (int, "move each training image by up to this many pixels"),
    "steps": (positive_int, "how many of a stay's last hours are read"),
    "filters": (positive_int, "the width of the convolutions or GRU layers"),
    "features": (positive_int, "the features that capsules are made from"),
    "input_dropout": (float, "of the summaries; channels get half of it"),
    "dropout": (float, "the share of features dropped in training"),
    "primary_capsules": (positive_int, "the number of primary capsules"),
    "capsule_types": (positive_int, "primary capsules at each position"),
    "primary_dim": (positive_int, "the size of a primary capsule"),
    "hidden_capsules": (int, "the size of a further routing layer; 0 for none"),
    "capsule_dim": (positive_int, "the size of a hidden or output capsule"),
    "capsule_dropout": (float, "the share of child capsules dropped in training"),
    "transform": (("residual", "linear", "matrix"), "how votes are made"),
    "iterations": (positive_int, "of EM, dynamic and agglomerative routing"),
    "kl_weight": (positive_float, "of dynamic routing"),
    "temperature": (positive_float, "of agglomerative routing"),
    "temperature_start": (positive_float, "anneal the temperature from this value"),
    "cooling": (positive_float, "the first iteration's temperature over the last's"),
    "eta_start": (positive_float, "spectral routing's eta at the first batch"),
    "eta_end": (positive_float, "its final value"),
    "eta_steps": (positive_int, "the batches from one to the other"),
}


def add_setting_flags(
    parser: argparse.ArgumentParser, title: str, defaults: Mapping[str, Any]
) -> "argparse._ArgumentGroup":
    """`defaults` is what --help shows for each setting. A flag not given is None."""
    group = parser.add_argument_group(title)
    for name, default in defaults.items():
        kind, meaning = _SETTINGS[name]
        metavar = "N" if kind in (int, positive_int) else "X"
        checks: dict[str, Any] = (
            {"type": kind, "metavar": metavar} if callable(kind) else {"choices": kind}
        )
        shown = "" if default is None else f" (default: {default})"
        group.add_argument(
            f"--{name.replace('_', '-')}", help=meaning + shown, **checks
        )
    return group


def given(flags: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    values = {name: getattr(flags, name) for name in names}
    return {name: value for name, value in values.items() if value is not None}
