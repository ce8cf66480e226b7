"""Test the spectral capsule paper's claims on a dataset, and write a report.

It trains every model over several seeds and sweeps the learning rate. A study
that is stopped goes on from where it was. Without --data it runs on a simulated
cohort in MIMIC-III's form.
"""

import argparse
import csv
from pathlib import Path
from typing import Any

from keras_caps.settings import (
    DEFAULT_STUDY_MODELS,
    HARD_CASES,
    PHENOTYPING,
    STUDY_MODELS,
)
from keras_caps_cli import own_tables
from keras_caps_cli.cohorts import add_cohort_flags, load_cohort, preset
from keras_caps_cli.flags import add_run_flags, positive_float, positive_int
from keras_caps_cli.setting_flags import add_setting_flags, given

_SET_BY_THE_STUDY = ("model", "loss", "skip")
_COUNTS = {
    "seeds": (5, "runs of each model, with seeds counted up from --seed"),
    "sweep_epochs": (2, "the length of each run of the sweep"),
    "sweep_seeds": (3, "the seeds of the sweep, at most --seeds"),
    "hard_seeds": (3, "the seeds of the hard cases, at most --seeds"),
    "resamples": (1000, "bootstrap samples"),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the study")
    group.add_argument(
        "--models",
        nargs="+",
        choices=STUDY_MODELS,
        default=DEFAULT_STUDY_MODELS,
        metavar="NAME",
        help="spectral and those to compare it with, of %(choices)s "
        f"(default: {' '.join(DEFAULT_STUDY_MODELS)})",
    )
    group.add_argument(
        "--sweep-rates",
        nargs="*",
        type=positive_float,
        default=(0.001, 0.01, 0.1),
        metavar="X",
        help="learning rates for spectral and EM capsules; none for no sweep "
        "(default: 0.001 0.01 0.1)",
    )
    group.add_argument(
        "--hard-cases",
        nargs="+",
        choices=HARD_CASES,
        default=(),
        help="also compare spectral capsules with the baselines on combinations of "
        "labels that training lacks, or with a tenth of the data",
    )
    for name, (default, meaning) in _COUNTS.items():
        group.add_argument(
            f"--{name.replace('_', '-')}",
            type=positive_int,
            default=default,
            metavar="N",
            help=f"{meaning} (default: %(default)s)",
        )
    own_tables.add_threshold_flag(group)
    add_cohort_flags(parser)
    own_tables.add_table_flags(parser)
    add_run_flags(parser, out="runs/phenotyping-study")
    add_setting_flags(parser, PHENOTYPING, _SET_BY_THE_STUDY)


def settings(flags: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `study_phenotyping` that the flags stand for."""
    own = ("models", "sweep_rates", "hard_cases", *_COUNTS, "threshold", "overwrite")
    shared = given(flags, PHENOTYPING, _SET_BY_THE_STUDY) | preset(flags)
    return shared | {name: getattr(flags, name) for name in own}


def print_verdicts(report: Path, *, simulated: bool) -> None:
    with report.with_name("verdicts.csv").open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            print(f"{row['claim']}: {row['verdict']}\n    {row['evidence']}")
    if simulated:
        print("\nThe stays are simulated: this says nothing about real patients.")
    print(f"\nThe report is {report}, with its tables beside it as CSV.")


def run(flags: argparse.Namespace) -> None:
    from keras_caps.experiments import study_phenotyping

    cohort = load_cohort(flags)
    report = study_phenotyping(cohort, flags.out, **settings(flags))
    print_verdicts(report, simulated=cohort.simulated)
