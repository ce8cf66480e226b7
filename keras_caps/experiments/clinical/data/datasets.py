"""The clinical datasets of `tfds_builders`, as cohorts."""

import copy
import functools
import os
import re
import sys
from typing import Any

import numpy as np
import pandas as pd

from keras_caps.experiments.clinical.data.cohort import SPLITS, Cohort
from keras_caps.experiments.clinical.data.rules import READING
from keras_caps.experiments.runs.prepared import read_batches

_Folder = str | os.PathLike[str] | None
_EPISODE = re.compile(r"(?<=\d)_episode\d.*")


class _DatasetCohort(Cohort):
    def fingerprint(self) -> str:
        """Leaves the patients out, as version 0.1 did, so that its runs resume."""
        bare = copy.copy(self)
        bare.stays = self.stays[["split"]]
        return Cohort.fingerprint(bare)


def prepare_builder(
    dataset: str,
    data: _Folder,
    resources: _Folder,
    config: str | None,
    stays: int | None,
    encoding: str | None = None,
) -> Any:
    """The dataset's TFDS builder, prepared."""
    import tfds_builders
    from tfds_builders import DataError
    from tfds_builders.icu.benchmarks import BENCHMARKS

    name = "mimic3_phenotyping" if dataset == "mimic3" else dataset
    is_mimic = name in BENCHMARKS
    if not is_mimic and name != "physionet2012":
        raise DataError(
            f"The dataset must be mimic3, {', '.join(BENCHMARKS)} or physionet2012, "
            f"not {dataset!r}."
        )
    package = getattr(tfds_builders, name)
    is_simulated = is_mimic and data is None
    # Ignoring these would train on other data than the user meant.
    if stays and not is_simulated:
        raise DataError(
            "--stays is the size of the simulated cohort, not of real data."
        )
    if (resources and is_simulated) or (
        not is_mimic and (resources or config not in (None, "benchmark"))
    ):
        raise DataError(
            "--resources and --config are for MIMIC's tables, given with --data."
        )
    if encoding and data is None:
        raise DataError("--encoding is for your own files, given with --data.")
    if is_simulated:
        print("No --data was given, so the cohort is simulated.", file=sys.stderr)
        size: dict[str, Any] = {"stays": stays} if stays else {}
        return package.prepare_simulated(**size, config=config or "benchmark")
    if is_mimic:
        return package.prepare(
            data, resources=resources, config=config, encoding=encoding
        )
    return package.prepare(data, encoding=encoding)


def load_cohort(
    dataset: str = "mimic3",
    data: _Folder = None,
    *,
    resources: _Folder = None,
    config: str | None = None,
    stays: int | None = None,
    steps: int | None = None,
    encoding: str | None = None,
) -> Cohort:
    """Prepares a dataset unless that has been done, and reads it into memory.

    Args:
        dataset: `"mimic3_phenotyping"` (or `"mimic3"`), `"mimic4_phenotyping"`,
            `"mimic3_mortality"`, `"mimic4_mortality"` or `"physionet2012"`.
        data: The folder of its files. Without it, a MIMIC dataset is a simulated
            cohort and `"physionet2012"` is downloaded.
        resources: The MIMIC benchmark's resource files, if they are not beside the
            tables.
        config: MIMIC as the `"benchmark"` has it, or `"clean"` of its bugs. By
            default the first for MIMIC-III, and the second for MIMIC-IV's tables.
        stays: The size of the simulated cohort.
        steps: Keep only this many of each stay's last steps, after one row with each
            variable's latest earlier value.
        encoding: That of the files' text, if it is not UTF-8.
    """
    source = dataset, data, resources, config, stays, encoding
    cohort = _load(*source, steps, READING)
    cohort.read_again = functools.partial(_load, *source, steps)
    sizes = ", ".join(f"{n:,} {k}" for k, n in cohort.describe()["stays"].items())
    print(f"Stays of {cohort.name}: {sizes}", file=sys.stderr)
    return cohort


def _load(
    dataset: str,
    data: _Folder,
    resources: _Folder,
    config: str | None,
    stays: int | None,
    encoding: str | None,
    steps: int | None,
    reading: int,
) -> Cohort:
    # Earlier releases built the benchmark by default, and carried no value in.
    config = config or (None if reading == READING else "benchmark")
    builder = prepare_builder(dataset, data, resources, config, stays, encoding)
    about = builder.info.metadata
    carried = list(about["continuous"].values()) if reading == READING else []
    if dataset == "physionet2012":
        name, dataset, primary = "PhysioNet 2012", builder.name, about["label_names"][0]
    else:
        config = builder.builder_config.name
        database, task = builder.BENCHMARK.database, builder.BENCHMARK.task
        name = "a simulated cohort" if about["simulated"] else database.name
        name += "" if task.name == "phenotyping" else f" for {task.name}"
        name += "" if config == "benchmark" else f" ({config})"
        dataset, primary = f"{builder.name}/{config}", None
    splits = [_read(builder, split, steps, carried) for split in SPLITS]
    cohort = _DatasetCohort(
        *((series, labels) for _, series, labels in splits),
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
    cohort.stays.index = pd.Index(
        [n for names, _, _ in splits for n in names], name="id"
    )
    if dataset != "physionet2012":
        _add_patients(cohort, list(cohort.stays.index))
    cohort.reading = reading
    return cohort


def _add_patients(cohort: Cohort, names: list[str]) -> None:
    """A MIMIC stay's name starts with its patient, unless list files say otherwise."""
    stays = cohort.stays.assign(patient=[_EPISODE.sub("", name) for name in names])
    are_apart = stays.groupby("patient")["split"].nunique().max() == 1
    if are_apart and all(map(_EPISODE.search, names)):
        cohort.stays = stays


def _read(
    builder: Any, split: str, steps: int | None, carried: list[Any]
) -> tuple[list[str], list[Any], Any]:
    import tensorflow as tf

    from tfds_builders.hourly import last_steps

    def unpack(stay: dict[str, Any]) -> tuple[Any, Any, Any]:
        labels = tf.where(stay.get("known", True), stay["labels"], -1.0)
        return stay["name"], stay["series"], labels

    # Batches cost far less Python than single stays. Sorting by name makes the
    # order independent of how TFDS happened to shard and shuffle the files.
    batches = builder.as_dataset(split).map(unpack).ragged_batch(256)
    stays = {}
    for names, series, labels in read_batches(builder, batches):
        rows = zip(names.numpy(), series.numpy(), labels.numpy(), strict=True)
        stays.update({name: (last_steps(x, steps, carried), y) for name, x, y in rows})
    names = sorted(stays)
    series, labels = zip(*map(stays.__getitem__, names), strict=True)
    return [name.decode() for name in names], list(series), np.stack(labels)
