"""Score new stays with a saved phenotyping model, into a CSV file.

The stays must be in the form of the data that the model was trained on.
"""

import argparse
import sys
from pathlib import Path
from typing import Any


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a model.keras, or its run folder")
    parser.add_argument(
        "stays",
        type=Path,
        help="MIMIC-III: a folder of raw tables, or the benchmark's stay files; "
        "PhysioNet 2012: records; your own data: a CSV or Parquet table of id, time, "
        "variable, value",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("predictions.csv"),
        metavar="FILE",
        help="a row for each stay and a column for each label (default: %(default)s)",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace --out")


def run(flags: argparse.Namespace) -> None:
    from keras_caps.experiments import InputError, predict_labels
    from keras_caps.experiments.clinical import prediction
    from keras_caps.experiments.runs.csv_files import write_csv
    from keras_caps.experiments.runs.run_folder import atomic
    from keras_caps.models.phenotyping import NAMES
    from tfds_builders import read_stays

    out = flags.out
    if out.is_dir():
        raise InputError(f"{out} is a folder. Give --out the name of a file.")
    if out.exists():
        if any(
            path.exists() and out.samefile(path) for path in (flags.model, flags.stays)
        ):
            raise InputError(f"{out} is an input. Choose another file (--out).")
        if not flags.overwrite:
            raise InputError(
                f"{out} exists. Choose another (--out), or replace it (--overwrite)."
            )

    model = prediction.load(flags.model)
    about = model.get_layer(NAMES).about
    source = about.get("source", {})
    if "dataset" in source:
        stays: Any = dict(read_stays(flags.stays, source["dataset"]))
    elif "variables" in source:
        stays = _read_events(flags.stays, source["variables"])
    else:
        raise InputError(
            f"{flags.model} was trained on arrays, so there is no file form for its "
            "stays. Score them with keras_caps.experiments.predict_labels."
        )
    scores = predict_labels(model, stays)

    out.parent.mkdir(parents=True, exist_ok=True)
    with atomic(out) as partial:
        write_csv(scores.reset_index(allow_duplicates=True), partial)
    if about.get("simulated"):
        print(
            "warning: the model was trained on simulated stays, so its scores say "
            "nothing about real patients.",
            file=sys.stderr,
        )
    print(f"Wrote the scores of {len(scores):,} stay(s) to {out}.")


def _read_events(path: Path, variables: list[str]) -> Any:
    """Reads a table with the builders' reader, which knows how files get saved."""
    import numpy as np
    import pandas as pd

    from tfds_builders.reading.files import File, existing
    from tfds_builders.reading.table import Table

    rows = Table(File(existing(path)), ["id", "time", "variable", "value"]).read()
    value = rows.numbers("value", optional=True)
    rows, value = rows.where(~np.isnan(value)), value[~np.isnan(value)]
    ids, names = (
        rows.trimmed(column).to_numpy(zero_copy_only=False)
        for column in ("id", "variable")
    )
    rows.refuse(ids == "", "id", "the cell is empty")
    rows.refuse(
        ~pd.Index(names).isin(variables),
        "variable",
        f"the model knows only {', '.join(variables)}",
    )
    in_hours = not np.isnan(rows.numbers_or_nan("time")[:1]).any()
    time = rows.numbers("time") if in_hours else rows.times("time")
    if in_hours:
        # Spreadsheets count days from 1900; these are the years 1968 to 2228.
        like_dates = (time > 25_000) & (time < 120_000)
        rows.refuse(
            like_dates & like_dates.all(),
            "time",
            "the times look like a spreadsheet's day numbers, not like hours. Save "
            "them as dates, or as hours from the start of the stay",
        )
    return pd.DataFrame({"id": ids, "time": time, "variable": names, "value": value})
