"""The flags of the phenotyping network and its training, named as the library's."""

import argparse
from collections.abc import Callable
from typing import Any

from keras_caps_cli.flags import positive_float, positive_int

Flag = tuple[Callable[[str], Any], Any, str]

# The defaults are repeated here so that --help need not load Keras; a test compares.
# The library checks the ranges that the types do not.
TRAINING: dict[str, Flag] = {
    "epochs": (positive_int, 10, "the most epochs to train for"),
    "batch_size": (positive_int, 64, "stays in a batch"),
    "learning_rate": (positive_float, 0.003, "Adam's, halved on a plateau"),
    "weight_decay": (float, 0.05, "decoupled, as in AdamW"),
    "average_epochs": (float, 1.0, "the horizon of weight averaging; 0 for none"),
    "primary_weight": (positive_float, 10.0, "the loss weight of PhysioNet's death"),
}
NETWORK: dict[str, Flag] = {
    "steps": (positive_int, 50, "how many of a stay's last hours are read"),
    "filters": (positive_int, 32, "the width of the convolutions or GRU layers"),
    "features": (positive_int, 120, "the features that capsules are made from"),
    "input_dropout": (float, 0.2, "of the summaries; channels get half of it"),
    "dropout": (float, 0.1, "inside the network"),
    "primary_capsules": (positive_int, 8, "their number"),
    "primary_dim": (positive_int, 8, "their dimension"),
    "hidden_capsules": (int, 0, "the size of a further routing layer; 0 for none"),
    "capsule_dim": (positive_int, 15, "of the hidden and output capsules"),
    "capsule_dropout": (float, 0.0, "the share of child capsules dropped"),
    "eta_start": (positive_float, 1.0, "spectral routing's eta at the first batch"),
    "eta_end": (positive_float, 10.0, "its final value"),
    "eta_steps": (positive_int, 600, "the batches from one to the other"),
    "iterations": (positive_int, None, "of the other routings"),
    "temperature": (positive_float, None, "of agglomerative routing"),
}
# Chosen on its validation split. They learn too slowly for 25 equal labels.
PHYSIONET_DEFAULTS = {
    "learning_rate": 0.001,
    "input_dropout": 0.4,
    "dropout": 0.4,
    "capsule_dropout": 0.2,
    "eta_start": 10.0,
    "eta_end": 20.0,
}


def add_network_flags(parser: argparse.ArgumentParser) -> None:
    for title, table in {"training": TRAINING, "the network": NETWORK}.items():
        group = parser.add_argument_group(title)
        for name, (kind, default, meaning) in table.items():
            shown = "the layer's own" if default is None else default
            if name in PHYSIONET_DEFAULTS:
                shown = f"{default}; physionet2012: {PHYSIONET_DEFAULTS[name]}"
            group.add_argument(
                f"--{name.replace('_', '-')}",
                type=kind,
                default=None if name in PHYSIONET_DEFAULTS else default,
                metavar="N" if kind in (int, positive_int) else "X",
                help=f"{meaning} (default: {shown})",
            )
    group.add_argument(
        "--transform",
        choices=("residual", "linear", "matrix"),
        help="how votes are made (default: as in the routing's paper)",
    )
    group.add_argument(
        "--no-summaries",
        dest="summaries",
        action="store_false",
        help="read only the series, as the paper does, not the hand-made features",
    )


def network_settings(flags: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments that these flags, and --seed, stand for."""
    names = (*TRAINING, *NETWORK, "transform", "summaries", "seed")
    settings = {name: getattr(flags, name) for name in names}
    is_physionet = flags.dataset == "physionet2012"
    for name, tuned in PHYSIONET_DEFAULTS.items():
        if settings[name] is None:
            settings[name] = tuned if is_physionet else (TRAINING | NETWORK)[name][1]
    return settings
