"""Train a network to diagnose from ICU time series, then score and save it.

Without --data it runs on a simulated cohort in MIMIC-III's form.
"""

import argparse
from typing import Any

from keras_caps_cli.cohorts import add_cohort_flags, load_cohort
from keras_caps_cli.flags import ROUTINGS, add_run_flags
from keras_caps_cli.phenotyping_flags import add_phenotyping_flags, phenotyping_settings


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        choices=(*ROUTINGS, "gru", "conv", "logistic"),
        default="spectral",
        help="a routing, or a baseline without capsules (default: %(default)s)",
    )
    parser.add_argument(
        "--loss",
        choices=("bce", "spread"),
        default="bce",
        help="binary cross-entropy or the spread loss (default: %(default)s)",
    )
    parser.add_argument(
        "--no-skip",
        dest="skip",
        action="store_false",
        help="no connection from the features to the output capsules' logits",
    )
    add_cohort_flags(parser)
    add_run_flags(parser, out="runs/phenotyping")
    add_phenotyping_flags(parser)


def settings(flags: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `train_phenotyping` that the flags stand for."""
    own = ("model", "loss", "skip", "overwrite")
    return phenotyping_settings(flags) | {name: getattr(flags, name) for name in own}


def run(flags: argparse.Namespace) -> None:
    from keras_caps.experiments import train_phenotyping

    print(train_phenotyping(load_cohort(flags), flags.out, **settings(flags)))
