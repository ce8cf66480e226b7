"""Train a network to diagnose from ICU time series, then score and save it.

It trains on a dataset, or on your own --events and --labels. With neither --data nor
those, it runs on a simulated cohort in MIMIC-III's form.
"""

import argparse
from typing import Any

from keras_caps.settings import HAND_OVER, PHENOTYPING
from keras_caps_cli import own_tables
from keras_caps_cli.cohorts import add_cohort_flags, load_cohort, preset
from keras_caps_cli.flags import add_run_flags, positive_int
from keras_caps_cli.setting_flags import add_setting_flags, given


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_cohort_flags(parser)
    own_tables.add_table_flags(parser)
    group = parser.add_argument_group("the report")
    group.add_argument(
        "--report",
        action="store_true",
        help="write report.html for a dataset too, as for your own data",
    )
    group.add_argument(
        "--folds",
        type=positive_int,
        metavar="N",
        help="cross-validate by patient, in place of one test split",
    )
    own_tables.add_threshold_flag(group)
    group.add_argument(
        "--hand-over",
        choices=HAND_OVER,
        help="what model.keras is: the network, or the average of it, logistic "
        "regression and trees (default: the average for your own data)",
    )
    add_run_flags(parser, out="runs/phenotyping")
    add_setting_flags(parser, PHENOTYPING)


def settings(flags: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `train_phenotyping` that the flags stand for."""
    report = flags.report or own_tables.are_given(flags)
    own = {name: getattr(flags, name) for name in ("folds", "threshold", "hand_over")}
    own["report"] = report
    own = {name: value for name, value in own.items() if value}
    own["overwrite"] = flags.overwrite
    return given(flags, PHENOTYPING) | preset(flags) | own


def run(flags: argparse.Namespace) -> None:
    from keras_caps.experiments import train_phenotyping

    print(train_phenotyping(load_cohort(flags), flags.out, **settings(flags)))
