"""Score a saved model on another cohort, into metrics.json and a report.

The report shows discrimination, calibration, and which variables have shifted since
the model's training.
"""

import argparse
from pathlib import Path

from keras_caps_cli import own_tables


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a model.keras, or its run folder")
    own_tables.add_subgroups_flag(own_tables.add_file_flags(parser))
    own_tables.add_threshold_flag(parser)
    parser.add_argument(
        "--recalibrate",
        action="store_true",
        help="also write model.keras, a copy whose risks fit these stays",
    )
    own_tables.add_out_flags(parser, "runs/evaluation")


def run(flags: argparse.Namespace) -> None:
    from keras_caps.experiments import evaluate_model

    found = evaluate_model(
        flags.model,
        *own_tables.tables(flags),
        flags.out,
        recalibrate=flags.recalibrate,
        threshold=flags.threshold,
        subgroups=flags.subgroups or (),
        existing_scores=flags.existing_scores or (),
        overwrite=flags.overwrite,
        **own_tables.table_options(flags),
    )
    print(found)
