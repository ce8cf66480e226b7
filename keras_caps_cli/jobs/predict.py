"""Score new stays with a saved phenotyping model, into a CSV or Parquet file.

The stays must be in the form of the data that the model was trained on. A stay
that cannot be scored gets no number, and its reason in a column not_scored.
"""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from keras_caps_cli import own_tables

_PARQUET = (".parquet", ".pq")
_OTHER_FORMATS = (".tsv", ".xls", ".xlsx", ".json", ".feather", ".gz", ".zip", ".npy")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a model.keras, or its run folder")
    parser.add_argument(
        "stays",
        type=Path,
        nargs="+",
        help="MIMIC: a folder of raw tables, or the benchmark's stay files; "
        "PhysioNet 2012: records; your own data: one or more tables of events, or a "
        "MEDS folder",
    )
    parser.add_argument(
        "--labels",
        type=Path,
        metavar="FILE",
        help="for your own data: a table whose id says which stays to score, with "
        "their prediction_time and the model's covariates",
    )
    own_tables.add_reading_flags(parser)
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("predictions.csv"),
        metavar="FILE",
        help="a row for each stay and a column for each label; Parquet if it ends in "
        ".parquet, and else CSV (default: %(default)s)",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace --out")


def run(flags: argparse.Namespace) -> None:
    from keras_caps.experiments import InputError, predict_labels
    from keras_caps.experiments.clinical import prediction
    from keras_caps.experiments.runs.csv_files import write_csv
    from keras_caps.experiments.runs.run_folder import atomic
    from keras_caps.models.phenotyping import NAMES, WINDOW
    from tfds_builders import read_stays

    out = flags.out
    _refuse_to_replace(out, flags)
    model = prediction.load(flags.model)
    about = model.get_layer(NAMES).about
    source = about.get("source", {})
    options = own_tables.table_options(flags)
    stays: Any = flags.stays if flags.stays[1:] else flags.stays[0]
    if "dataset" in source:
        if flags.stays[1:]:
            raise InputError("A dataset's stays come as one file or one folder.")
        window, encoding = model.get_layer(WINDOW), options.pop("encoding", None)
        crop = {"steps": window.steps, "carried": window.carried}
        stays = dict(read_stays(stays, source["dataset"], encoding=encoding, **crop))
    elif "variables" not in source:
        raise InputError(
            f"{flags.model} was trained on arrays, so there is no file form for its "
            "stays. Score them with keras_caps.experiments.predict_labels."
        )
    scores = predict_labels(model, stays, labels=flags.labels, **options)

    table = scores.reset_index(allow_duplicates=True)
    out.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with atomic(out) as partial:
        # The rows are patients', so only their owner may read them.
        partial.touch(mode=0o600)
        if out.suffix.lower() not in _PARQUET:
            write_csv(table, partial)
        elif table.columns.is_unique:
            table.to_parquet(partial, index=False)
        else:
            raise InputError("A label is named like another column. Write a CSV file.")
    if about.get("simulated"):
        print(
            "warning: the model was trained on simulated stays, so its scores say "
            "nothing about real patients.",
            file=sys.stderr,
        )
    unscored = int(scores.iloc[:, 0].isna().sum())
    print(
        f"Wrote the scores of {len(scores) - unscored:,} stay(s) to {out}."
        + f" Another {unscored:,} have none, and the reason." * bool(unscored)
    )


def _refuse_to_replace(out: Path, flags: argparse.Namespace) -> None:
    from keras_caps.experiments import InputError
    from keras_caps.experiments.runs.run_record import run_that_owns

    advice = "Choose another file (--out)."
    if out.is_dir():
        raise InputError(f"{out} is a folder. Give --out the name of a file.")
    stays = [path.expanduser() for path in (*flags.stays, flags.labels) if path]
    if out.exists() and any(_is_input(out, flags.model, path) for path in stays):
        raise InputError(f"{out} is an input. {advice}")
    if owner := run_that_owns(out):
        raise InputError(f"{out} belongs to the run in {owner}. {advice}")
    if out.suffix.lower() in (".keras", ".h5"):
        raise InputError(f"{out} is the name of a model. {advice}")
    if out.suffix.lower() in _OTHER_FORMATS:
        raise InputError(f"{out}: the scores are written as .csv or .parquet. {advice}")
    if out.exists() and not flags.overwrite:
        raise InputError(
            f"{out} exists. Choose another (--out), or replace it (--overwrite)."
        )


def _is_input(out: Path, model: Path, stays: Path) -> bool:
    """In a folder of stays, every file but earlier scores counts as one."""
    from tfds_builders.reading import files

    def is_among(paths: Iterable[Path]) -> bool:
        return any(path.exists() and out.samefile(path) for path in paths)

    # The benchmark's list files are read from beside and above its stay files.
    if (
        is_among([model, model / "model.keras", stays])
        or "listfile." in out.name.lower()
    ):
        return True
    if not stays.is_dir():
        return False
    with out.open("rb") as file:
        if file.read(7).replace(b'"', b"").startswith(b"stay,"):
            return False
    folders = (folder for level in files.levels(stays) for folder in level)
    return is_among(path for folder in folders for path in folder.glob("*"))
