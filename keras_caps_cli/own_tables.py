"""The flags that give a user's own events and labels."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_caps.settings import Numbers
from keras_caps_cli.flags import number_in, positive_float, positive_int

if TYPE_CHECKING:
    from keras_caps.experiments import Cohort

_OPTIONS = ("step", "window", "kinds", "subgroups", "primary_label")
_OF_MEDS = ("history", "variables")
FLAGS = ("events", "labels", "meds", *_OPTIONS, *_OF_MEDS)


def add_file_flags(parser: argparse.ArgumentParser) -> Any:
    group = parser.add_argument_group("your own data, as CSV or Parquet")
    group.add_argument(
        "--events", type=Path, metavar="FILE", help="id, time, variable and value"
    )
    group.add_argument(
        "--labels",
        type=Path,
        metavar="FILE",
        help="id and a column for each label; if you like patient, prediction_time "
        "and split",
    )
    group.add_argument(
        "--meds",
        type=Path,
        metavar="FOLDER",
        help="a folder in the MEDS format, in place of --events; if it has several "
        "tasks, --labels names one",
    )
    return group


def add_subgroups_flag(group: Any) -> None:
    group.add_argument(
        "--subgroups",
        nargs="+",
        metavar="COLUMN",
        help="columns of the labels that are no labels, for the report to score by",
    )


def add_threshold_flag(group: Any) -> None:
    group.add_argument(
        "--threshold",
        type=number_in(Numbers(below=1)),
        metavar="RISK",
        help="from which the report counts a stay as flagged (default: each label's "
        "frequency)",
    )


def add_out_flags(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--out",
        type=Path,
        default=Path(default),
        metavar="FOLDER",
        help="where results go (default: %(default)s)",
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace the results in --out"
    )


def add_table_flags(parser: argparse.ArgumentParser, *, subgroups: bool = True) -> None:
    """For a job that trains, in place of its dataset."""
    group = add_file_flags(parser)
    group.add_argument(
        "--window",
        type=positive_float,
        metavar="HOURS",
        help="read only this long from each stay's first event",
    )
    group.add_argument(
        "--step",
        type=positive_float,
        metavar="HOURS",
        help="the length of a step of the series (default: 1)",
    )
    group.add_argument(
        "--kinds",
        nargs="+",
        type=_kind,
        metavar="COLUMN=KIND",
        help="yes-no, class, number or ignore, where a label's cells leave that open",
    )
    group.add_argument(
        "--primary-label",
        metavar="NAME",
        help="the label that weighs most in the loss, and leads the report",
    )
    group.add_argument(
        "--history",
        type=positive_float,
        metavar="HOURS",
        help="of MEDS: how long before the prediction time is read (default: 48)",
    )
    group.add_argument(
        "--variables",
        type=positive_int,
        metavar="N",
        help="of MEDS: keep this many of the commonest codes (default: 100)",
    )
    if subgroups:
        add_subgroups_flag(group)


def _kind(text: str) -> tuple[str, str]:
    column, _, kind = text.rpartition("=")
    if not column:
        raise argparse.ArgumentTypeError(f"expected COLUMN=KIND: {text!r}")
    return column, kind


def are_given(flags: argparse.Namespace) -> bool:
    return any(getattr(flags, name, None) is not None for name in FLAGS)


def tables(flags: argparse.Namespace, *, need_labels: bool = True) -> tuple[Any, Any]:
    from keras_caps.experiments import InputError

    if flags.meds:
        if flags.events or not (flags.meds / "data").expanduser().is_dir():
            raise InputError(
                "--meds takes the folder that holds data/, and no --events."
            )
        return flags.meds, flags.labels
    if flags.events is None or (need_labels and flags.labels is None):
        raise InputError(
            f"Your own data needs --events FILE{' and --labels FILE' * need_labels}, "
            "or --meds FOLDER."
        )
    return flags.events, flags.labels


def load_cohort(flags: argparse.Namespace) -> "Cohort":
    from keras_caps.experiments import Cohort, InputError

    options = {n: v for n in (*_OPTIONS, *_OF_MEDS) if (v := getattr(flags, n, None))}
    options["kinds"] = dict(options.get("kinds", ()))
    if not flags.meds and (wrong := [name for name in _OF_MEDS if name in options]):
        raise InputError(f"--{wrong[0]} is for --meds.")
    read: Any = Cohort.from_meds if flags.meds else Cohort.from_table
    cohort = read(*tables(flags), seed=flags.seed, drop_unmatched=True, **options)
    sizes = ", ".join(f"{n:,} {k}" for k, n in cohort.describe()["stays"].items())
    kinds = cohort.kinds
    labels = ", ".join(f"{n} ({kinds.kinds.get(n, 'yes-no')})" for n in kinds.columns)
    if getattr(flags, "folds", None):
        sizes = f"{len(cohort.stays):,}"
    print(f"Stays of {cohort.name}: {sizes}\nLabels: {labels}", file=sys.stderr)
    return cohort
