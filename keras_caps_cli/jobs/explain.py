"""Say which variables, at which hours, moved a saved model's prediction.

It explains one stay, or a cohort, as a table and a picture. The labels are optional,
and only say which stays to read, and up to which prediction_time.
"""

import argparse
from pathlib import Path

from keras_caps_cli import own_tables
from keras_caps_cli.flags import positive_int


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a model.keras, or its run folder")
    own_tables.add_file_flags(parser)
    parser.add_argument(
        "--label",
        metavar="NAME",
        help="what to explain (default: the primary label, or else the first)",
    )
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--stay", metavar="ID", help="one stay (default: the cohort)")
    which.add_argument(
        "--sample",
        type=positive_int,
        default=100,
        metavar="N",
        help="the stays drawn from a larger cohort (default: %(default)s)",
    )
    own_tables.add_out_flags(parser, "runs/explanation")


def run(flags: argparse.Namespace) -> None:
    from keras_caps.experiments import explain_model

    events, labels = own_tables.tables(flags, need_labels=False)
    options = {n: getattr(flags, n) for n in ("label", "stay", "sample", "overwrite")}
    options |= own_tables.table_options(flags)
    print(explain_model(flags.model, events, flags.out, labels=labels, **options))
