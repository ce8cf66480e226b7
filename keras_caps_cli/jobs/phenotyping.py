"""Train a network to diagnose from ICU time series, then score and save it.

Without --data it runs on a simulated cohort in MIMIC-III's form.
"""

import argparse
from typing import Any

from keras_caps.settings import PHENOTYPING
from keras_caps_cli.cohorts import add_cohort_flags, load_cohort, preset
from keras_caps_cli.flags import add_run_flags
from keras_caps_cli.setting_flags import add_setting_flags, given


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_cohort_flags(parser)
    add_run_flags(parser, out="runs/phenotyping")
    add_setting_flags(parser, PHENOTYPING)


def settings(flags: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `train_phenotyping` that the flags stand for."""
    return given(flags, PHENOTYPING) | preset(flags) | {"overwrite": flags.overwrite}


def run(flags: argparse.Namespace) -> None:
    from keras_caps.experiments import train_phenotyping

    print(train_phenotyping(load_cohort(flags), flags.out, **settings(flags)))
