"""The flags that choose a clinical dataset, and the cohort that they stand for."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_caps_cli.flags import positive_int

if TYPE_CHECKING:
    from keras_caps.experiments import Cohort

SIMULATED_STAYS = 3000


def add_cohort_flags(
    parser: argparse.ArgumentParser,
    datasets: Sequence[str] = ("mimic3", "physionet2012"),
) -> None:
    group = parser.add_argument_group("the data")
    group.add_argument(
        "--dataset",
        choices=datasets,
        default=datasets[0],
        help="(default: %(default)s)",
    )
    group.add_argument(
        "--data",
        type=Path,
        metavar="FOLDER",
        help="the dataset's files; without it, mimic3 is a simulated cohort and "
        "physionet2012 is downloaded",
    )
    group.add_argument(
        "--resources",
        type=Path,
        metavar="FOLDER",
        help="the MIMIC-III benchmark's resource files, if they are not beside the "
        "tables; without it they are downloaded",
    )
    group.add_argument(
        "--config",
        choices=("benchmark", "clean"),
        default="benchmark",
        help="MIMIC-III as the benchmark has it, or with its bugs mended "
        "(default: %(default)s)",
    )
    group.add_argument(
        "--stays",
        type=positive_int,
        metavar="N",
        help=f"the size of the simulated cohort (default: {SIMULATED_STAYS})",
    )


def prepare_builder(flags: argparse.Namespace) -> Any:
    """The prepared TFDS builder of the dataset that the flags choose."""
    from tfds_builders import DataError, mimic3_phenotyping, physionet2012

    is_mimic = flags.dataset == "mimic3"
    is_simulated = is_mimic and flags.data is None
    # Ignoring these would train on other data than the user meant.
    if flags.stays and not is_simulated:
        raise DataError(
            "--stays is the size of the simulated cohort, not of real data."
        )
    if (flags.resources or flags.config != "benchmark") and (
        is_simulated or not is_mimic
    ):
        raise DataError(
            "--resources and --config are for MIMIC-III's tables, given with --data."
        )
    if is_simulated:
        print("No --data was given, so the cohort is simulated.", file=sys.stderr)
        return mimic3_phenotyping.prepare_simulated(
            stays=flags.stays or SIMULATED_STAYS
        )
    if is_mimic:
        return mimic3_phenotyping.prepare(
            flags.data, resources=flags.resources, config=flags.config
        )
    return physionet2012.prepare(flags.data)


def load_cohort(flags: argparse.Namespace) -> "Cohort":
    """The chosen dataset in memory. With `flags.steps`, only each stay's last steps."""
    from keras_caps.experiments import Cohort

    builder = prepare_builder(flags)
    about = builder.info.metadata
    if flags.dataset == "physionet2012":
        name, dataset, primary = "PhysioNet 2012", builder.name, about["label_names"][0]
    else:
        name = "a simulated cohort" if about["simulated"] else "MIMIC-III"
        name += "" if flags.config == "benchmark" else f" ({flags.config})"
        dataset, primary = f"{builder.name}/{flags.config}", None
    steps = getattr(flags, "steps", None)
    cohort = Cohort(
        *(_read(builder, split, steps) for split in ("train", "validation", "test")),
        name=name,
        channel_names=about["channel_names"],
        label_names=about["label_names"],
        continuous=about["continuous"],
        mask_channels=about["mask_channels"],
        demographics=about.get("demographics"),
        primary_label=primary,
        simulated=about["simulated"],
        source={"dataset": dataset},
    )
    sizes = ", ".join(f"{n:,} {k}" for k, n in cohort.describe()["stays"].items())
    print(f"Stays of {name}: {sizes}", file=sys.stderr)
    return cohort


def _read(builder: Any, split: str, steps: int | None) -> tuple[list[Any], Any]:
    import numpy as np
    import tensorflow as tf

    def crop(stay: dict[str, Any]) -> tuple[Any, Any, Any]:
        series = stay["series"][-steps:] if steps else stay["series"]
        labels = tf.where(stay.get("known", True), stay["labels"], -1.0)
        return stay["name"], series, labels

    # Batches cost far less Python than single stays. Sorting by name makes the
    # order independent of how TFDS happened to shard and shuffle the files.
    batches = builder.as_dataset(split).map(crop).ragged_batch(256)
    stays = {}
    for names, series, labels in batches:
        rows = zip(names.numpy(), series.numpy(), labels.numpy(), strict=True)
        stays.update({name: (x, y) for name, x, y in rows})
    ordered = [stays[name] for name in sorted(stays)]
    return [x for x, _ in ordered], np.stack([y for _, y in ordered])
