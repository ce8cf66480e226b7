"""The settings that a phenotyping run and a study share."""

import argparse
from typing import Any

from keras_caps_cli.setting_flags import add_setting_flags, given

# The defaults are repeated here so that --help need not load Keras; a test compares.
TRAINING = {
    "epochs": 10,
    "batch_size": 64,
    "learning_rate": 0.003,
    "weight_decay": 0.05,
    "average_epochs": 1.0,
    "primary_weight": 10.0,
}
NETWORK = {
    "steps": 50,
    "filters": 32,
    "features": 120,
    "input_dropout": 0.2,
    "dropout": 0.1,
    "primary_capsules": 8,
    "primary_dim": 8,
    "hidden_capsules": 0,
    "capsule_dim": 15,
    "capsule_dropout": 0.0,
    "transform": None,
    "eta_start": 1.0,
    "eta_end": 10.0,
    "eta_steps": 600,
    "iterations": None,
    "temperature": None,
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


def _shown(name: str, default: Any) -> Any:
    if name in PHYSIONET_DEFAULTS:
        return f"{default}; physionet2012: {PHYSIONET_DEFAULTS[name]}"
    return "the layer's own" if default is None else default


def add_phenotyping_flags(parser: argparse.ArgumentParser) -> None:
    for title, defaults in (("training", TRAINING), ("the network", NETWORK)):
        shown = {name: _shown(name, default) for name, default in defaults.items()}
        group = add_setting_flags(parser, title, shown)
    group.add_argument(
        "--no-summaries",
        dest="summaries",
        action="store_false",
        help="read only the series, as the paper does, not the hand-made features",
    )


def phenotyping_settings(flags: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments that these flags, and --seed, stand for."""
    defaults: dict[str, Any] = {**TRAINING, **NETWORK}
    if flags.dataset == "physionet2012":
        defaults |= PHYSIONET_DEFAULTS
    return defaults | given(flags, [*defaults, "summaries", "seed"])
