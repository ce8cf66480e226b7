"""Search a capsule network's settings with KerasTuner.

Trials are scored on validation data. Only the winner sees the test split.
"""

import argparse
from typing import Any

from keras_caps.settings import ALGORITHMS, SEARCHED
from keras_caps_cli import own_tables
from keras_caps_cli.cohorts import DATASETS, add_cohort_flags, load_cohort, preset
from keras_caps_cli.flags import add_run_flags, positive_int
from keras_caps_cli.image_data import add_image_flags, load_images, load_shapes

EPOCHS = {"phenotyping": 10, "shapes": 2, "images": 2}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.conflict_handler = "resolve"  # for --dataset, which images widen
    default = "(default: %(default)s)"
    parser.add_argument("--task", choices=EPOCHS, default="phenotyping", help=default)
    parser.add_argument(
        "--tuner",
        choices=("random", "hyperband", "bayesian"),
        default="random",
        help=default,
    )
    for flag, value, text in (
        ("--max-trials", 10, default),
        ("--workers", 1, f"trials at a time, one for each GPU {default}"),
        (
            "--epochs",
            None,
            "the most for a trial (default: 10 for phenotyping, else 2)",
        ),
    ):
        parser.add_argument(
            flag, type=positive_int, default=value, metavar="N", help=text
        )
    parser.add_argument(
        "--routings",
        nargs="+",
        choices=ALGORITHMS,
        help=f"those to choose from (default: {' '.join(SEARCHED)}; for shapes, "
        "those that group)",
    )
    add_cohort_flags(parser)
    own_tables.add_table_flags(parser, subgroups=False)

    parser.add_argument_group("the data's name").add_argument(
        "--dataset",
        metavar="NAME",
        help=f"{', '.join(DATASETS)} (default: mimic3); for images, a TFDS dataset",
    )
    add_image_flags(parser, source=False)
    add_run_flags(parser, out="runs/tune", devices=False)


def make_hypermodel(flags: argparse.Namespace) -> tuple[Any, str]:
    """The task's hypermodel, and the name of its data."""
    from keras_caps import tuning
    from keras_caps.experiments import InputError
    from keras_caps.experiments.images.classification import fingerprint
    from keras_caps.experiments.runs.run_record import resumed_settings

    used = {
        "phenotyping": {
            "dataset",
            "data",
            "resources",
            "stays",
            "config",
            "encoding",
            *own_tables.FLAGS,
        },
        "images": {"dataset", "data", "image_size", "limit"},
        "shapes": {"limit"},
    }
    for name in sorted((used["phenotyping"] | used["images"]) - used[flags.task]):
        if getattr(flags, name, None) is not None:
            raise InputError(
                f"--{name.replace('_', '-')} is not for --task {flags.task}."
            )

    fixed: dict[str, Any] = {"epochs": flags.epochs or EPOCHS[flags.task]}
    fixed["seed"] = flags.seed
    fixed["routings"] = getattr(flags, "routings", None)
    if flags.task == "phenotyping":
        flags.dataset = flags.dataset or "mimic3"
        fixed |= preset(flags)
        cohort = load_cohort(flags)
        # The data's name holds its digest, which depends on how the search read it.
        resumed = resumed_settings(flags.out, overwrite=flags.overwrite)
        cohort = cohort.with_reading(resumed.get("reading", cohort.reading))
        name = f"{cohort.name} ({cohort.fingerprint()})"
        return tuning.PhenotypingHyperModel(cohort, **fixed), name
    if flags.task == "shapes":
        splits, kind = load_shapes(flags.limit), tuning.GroupingHyperModel
    else:
        splits, kind = load_images(flags), tuning.ImageHyperModel
    return kind(splits, **fixed), f"{flags.task} ({fingerprint(splits)})"


def settings(flags: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `search` that the flags stand for."""
    names = "tuner", "max_trials", "workers", "seed", "overwrite"
    return {name: getattr(flags, name) for name in names}


def run(flags: argparse.Namespace) -> None:
    from keras_caps.tuning.search import search

    hypermodel, data = make_hypermodel(flags)
    print(search(hypermodel, flags.out, data=data, **settings(flags)))
