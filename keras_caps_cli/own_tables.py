"""The flags that give a user's own events and labels."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_caps.settings import Numbers
from keras_caps_cli.flags import number_in, positive_float

if TYPE_CHECKING:
    from keras_caps.experiments import Cohort

_TABLE_OPTIONS = ("columns", "time_unit")
_OPTIONS = (
    *("step", "window", "variables", "outcomes", "covariates", "kinds", "subgroups"),
    *("existing_scores", "primary_label", *_TABLE_OPTIONS),
)
FLAGS = ("events", "labels", "meds", "history", *_OPTIONS)


def add_file_flags(parser: argparse.ArgumentParser, *, trains: bool = False) -> Any:
    group = parser.add_argument_group("your own data, as CSV or Parquet")
    group.add_argument(
        "--events",
        type=Path,
        nargs="+",
        metavar="FILE",
        help="id, time, variable and value; or id, time and a column for each variable",
    )
    group.add_argument(
        "--labels",
        type=Path,
        metavar="FILE",
        help="id and a column for each outcome; if you like patient, prediction_time, "
        "end_time and split",
    )
    group.add_argument(
        "--meds",
        type=Path,
        metavar="FOLDER",
        help="a folder in the MEDS format, in place of --events; if it has several "
        "tasks, --labels names one",
    )
    add_reading_flags(group, trains=trains)
    return group


def add_reading_flags(group: Any, *, trains: bool = False) -> None:
    """The flags that `table_options` reads."""
    group.add_argument(
        "--columns",
        nargs="+",
        type=_pair("ROLE=NAME", str.partition),
        metavar="ROLE=NAME",
        help="your own name for the column id, time, date, variable, value, unit, "
        "label_id, patient, prediction_time, end_time or split; ROLE= for none",
    )
    group.add_argument(
        "--time-unit",
        choices=("seconds", "minutes", "hours", "days"),
        help="of times that are plain numbers (default: "
        f"{'hours' if trains else 'as in training'})",
    )
    # A job that trains has --encoding among the flags of its dataset.
    if not trains:
        add_encoding_flag(group)
        group.add_argument(
            "--already-cut",
            action="store_true",
            help="each stay's events end at its prediction time, so none is needed",
        )


def add_encoding_flag(group: Any) -> None:
    group.add_argument(
        "--encoding",
        metavar="NAME",
        help="of your text files, such as cp1252 or utf-16 (default: UTF-8)",
    )


def add_subgroups_flag(group: Any) -> None:
    group.add_argument(
        "--subgroups",
        nargs="+",
        metavar="COLUMN",
        help="columns of the labels for the report to score by",
    )
    group.add_argument(
        "--existing-scores",
        nargs="+",
        metavar="COLUMN",
        help="columns of the labels with a score, such as SAPS, to compare with",
    )


def add_threshold_flag(group: Any) -> None:
    group.add_argument(
        "--threshold",
        type=number_in(Numbers(below=1)),
        metavar="RISK",
        help="from which the report counts a stay as flagged (default: the model's, "
        "which is each label's frequency where it was trained)",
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
    group = add_file_flags(parser, trains=True)
    group.add_argument(
        "--window",
        type=positive_float,
        metavar="HOURS",
        help="predict this long after each stay's first event",
    )
    group.add_argument(
        "--step",
        type=positive_float,
        metavar="HOURS",
        help="the length of a step of the series (default: 1, or more if the stays "
        "would take over 200 steps)",
    )
    group.add_argument(
        "--outcomes",
        nargs="+",
        metavar="COLUMN",
        help="columns of the labels to predict (default: all that have no other role)",
    )
    group.add_argument(
        "--covariates",
        nargs="*",
        metavar="COLUMN",
        help="columns of the labels for the model to read (default: age and sex)",
    )
    group.add_argument(
        "--kinds",
        nargs="+",
        type=_pair("COLUMN=KIND", str.rpartition),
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
        nargs="+",
        metavar="NAME",
        help="the variables to read (default: all); of MEDS, also how many to choose "
        "(default: 200)",
    )
    if subgroups:
        add_subgroups_flag(group)


def _pair(form: str, split: Callable[..., tuple[str, str, str]]) -> Any:
    """A flag's type. `split` divides at the `=` that is not in a column's name."""

    def pair(text: str) -> tuple[str, str]:
        first, sign, second = split(text, "=")
        if not (first and sign):
            raise argparse.ArgumentTypeError(f"expected {form}: {text!r}")
        return first, second

    return pair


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


def _given(flags: argparse.Namespace, *names: str) -> dict[str, Any]:
    given = {n: v for n in names if (v := getattr(flags, n, None)) is not None}
    return given | {n: dict(given[n]) for n in ("columns", "kinds") if n in given}


def table_options(flags: argparse.Namespace) -> dict[str, Any]:
    """The keywords with which a saved model reads the tables."""
    is_cut = {"already_cut": True} if flags.already_cut else {}
    return _given(flags, *_TABLE_OPTIONS, "encoding") | is_cut


def load_cohort(flags: argparse.Namespace) -> "Cohort":
    from keras_caps.experiments import Cohort, InputError

    options = _given(flags, *_OPTIONS, "history", "encoding")
    for name in _TABLE_OPTIONS if flags.meds else ["history"]:
        if name in options:
            use = "--events" if flags.meds else "--meds"
            raise InputError(f"--{name.replace('_', '-')} is for {use}.")
    variables = options.get("variables", ())
    if flags.meds and len(variables) == 1 and variables[0].isdecimal():
        options["variables"] = int(variables[0])
    read: Any = Cohort.from_meds if flags.meds else Cohort.from_table
    cohort = read(*tables(flags), seed=flags.seed, drop_unmatched=True, **options)
    sizes = ", ".join(f"{n:,} {k}" for k, n in cohort.describe()["stays"].items())
    if getattr(flags, "folds", None):
        sizes = f"{len(cohort.stays):,}"
    print(f"Stays of {cohort.name}: {sizes}", file=sys.stderr)
    return cohort
