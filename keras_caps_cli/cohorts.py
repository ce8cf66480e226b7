"""The flags that choose a clinical dataset, and the cohort that they stand for."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_caps.settings import PHENOTYPING
from keras_caps_cli import own_tables
from keras_caps_cli.flags import positive_int

if TYPE_CHECKING:
    from keras_caps.experiments import Cohort

SIMULATED_STAYS = 3000
DATASETS = (
    *("mimic3", "mimic3_phenotyping", "mimic3_mortality"),
    *("mimic4_phenotyping", "mimic4_mortality", "physionet2012"),
)


def add_cohort_flags(
    parser: argparse.ArgumentParser,
    datasets: Sequence[str] = DATASETS,
) -> None:
    group = parser.add_argument_group("the data")
    group.add_argument(
        "--dataset",
        choices=datasets,
        default=datasets[0],
        help="mimic3 is short for mimic3_phenotyping (default: %(default)s)",
    )
    group.add_argument(
        "--data",
        type=Path,
        metavar="FOLDER",
        help="the dataset's files; without it, a MIMIC dataset is a simulated cohort "
        "and physionet2012 is downloaded",
    )
    group.add_argument(
        "--resources",
        type=Path,
        metavar="FOLDER",
        help="the MIMIC benchmark's resource files, if they are not beside the "
        "tables; without it they are downloaded",
    )
    group.add_argument(
        "--config",
        choices=("benchmark", "clean"),
        help="MIMIC as the benchmark has it, or with its bugs fixed (default: "
        "clean for MIMIC-IV's tables, and else benchmark)",
    )
    own_tables.add_encoding_flag(group)
    group.add_argument(
        "--stays",
        type=positive_int,
        metavar="N",
        help=f"the size of the simulated cohort (default: {SIMULATED_STAYS})",
    )


def _source(flags: argparse.Namespace) -> dict[str, Any]:
    names = "dataset", "data", "resources", "config", "stays", "encoding"
    return {name: getattr(flags, name) for name in names}


def prepare_builder(flags: argparse.Namespace) -> Any:
    from keras_caps.experiments.clinical.data import datasets

    return datasets.prepare_builder(**_source(flags))


def load_cohort(flags: argparse.Namespace) -> "Cohort":
    """The dataset, or the user's own tables, that a clinical job's flags name."""
    from keras_caps import experiments

    if own_tables.are_given(flags):
        for name, value in _source(flags).items():
            if name != "encoding" and value not in (None, "mimic3"):
                raise experiments.InputError(
                    f"--{name} is for a dataset, and does not go with the flags of "
                    "your own data."
                )
        return own_tables.load_cohort(flags)
    return experiments.load_cohort(
        **_source(flags), steps=getattr(flags, "steps", None)
    )


def preset(flags: argparse.Namespace) -> dict[str, str]:
    """The setting that gives the chosen dataset its own defaults, if it has any."""
    return {"preset": flags.dataset} if flags.dataset in PHENOTYPING.presets else {}
