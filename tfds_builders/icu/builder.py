"""The builder that each MIMIC dataset is a case of."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import tensorflow_datasets as tfds

from tfds_builders.account import Account
from tfds_builders.errors import DataError
from tfds_builders.icu import (
    cohort,
    from_stay_files,
    from_tables,
    published,
    resources,
    sources,
)
from tfds_builders.icu.benchmarks import CONFIGS, Benchmark
from tfds_builders.icu.from_stay_files import BenchmarkFolder
from tfds_builders.icu.simulator import writing
from tfds_builders.icu.values import warn_of_unreadable
from tfds_builders.icu.variables import VARIABLE_NAMES
from tfds_builders.sourced import Examples, LocalInfo, PathLike, SourcedBuilder


class IcuBuilder(SourcedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Reads `source` or TFDS's `manual_dir`: raw tables, or the benchmark's output."""

    BENCHMARK: ClassVar[Benchmark]
    VERSION = tfds.core.Version("1.0.0")
    RELEASE_NOTES = {"1.0.0": "First release."}
    BUILDER_CONFIGS = [
        tfds.core.BuilderConfig(
            name="benchmark", description="Identical to the benchmark, quirks included."
        ),
        tfds.core.BuilderConfig(
            name="clean",
            description="Without the benchmark's bugs and impossible values, and with "
            "one channel for each coma-scale answer.",
        ),
    ]
    MANUAL_DOWNLOAD_INSTRUCTIONS = """\
    MIMIC needs a data-use agreement: see https://physionet.org/. Put its tables, or the
    folder that the benchmark's scripts wrote for this task, in the manual_dir.
    """

    def __init__(self, *, resources: PathLike | None = None, **kwargs: Any) -> None:
        self._resources = None if resources is None else Path(resources)
        super().__init__(**kwargs)
        self._original_state["resources"] = resources

    @functools.cached_property
    def _benchmark(self) -> Benchmark:
        clean = self.builder_config.name == "clean"
        return dataclasses.replace(self.BENCHMARK, clean=clean)

    def _info(self) -> tfds.core.DatasetInfo:
        database, task = self._benchmark.database, self._benchmark.task
        channels = self._benchmark.channels
        return LocalInfo(
            builder=self,
            description=f"The {task.name} benchmark of Harutyunyan et al. (2019), "
            f"built from your own copy of {database.name}: {task.summary}.",
            features=tfds.features.FeaturesDict(
                {
                    "name": tfds.features.Text(),
                    "series": tfds.features.Tensor(
                        shape=(None, len(channels.names)),
                        dtype=np.float32,
                        encoding="zlib",
                    ),
                    "labels": tfds.features.Tensor(
                        shape=(len(task.label_names),), dtype=np.float32
                    ),
                }
            ),
            supervised_keys=("series", "labels"),
            homepage=database.homepage,
            citation=database.citation,
            metadata=tfds.core.MetadataDict(
                channels.metadata(), label_names=list(task.label_names)
            ),
        )

    def _locate(
        self, folder: Path, downloads: Path, *, is_default: bool
    ) -> Sequence[Path]:
        benchmark, database = self._benchmark, self._benchmark.database
        if is_default and not folder.exists():
            raise DataError(
                f"{folder} does not exist. Put {database.name}'s tables there, or give "
                f"their folder as `manual_dir`. They are at {database.access}."
            )
        inner = sources.find_folder(folder, benchmark)
        self._found: sources.RawTables | BenchmarkFolder
        if sources.holds_raw_tables(inner, database):
            self._found = sources.raw_tables(inner, benchmark, labelled=True)
            data = [path for paths in self._found.paths.values() for path in paths]
            needed = resources.for_raw_tables(benchmark)
        elif benchmark.clean:
            raise DataError(
                f"{inner} is the benchmark's output, which already has its bugs in the "
                "values and labels. The clean config needs the raw tables. To use this "
                "folder as it is, name the config benchmark (--config benchmark)."
            )
        else:
            self._found = found = BenchmarkFolder.find(inner)
            data = [*found.lists.values(), *found.stay_files.values()]
            needed = [] if "validation" in found.lists else [database.validation_list]
        self._resource_paths = resources.locate(
            needed, [inner, folder], self._resources, downloads / self.name
        )
        return [*data, *self._resource_paths.values()]

    def _read(self) -> Mapping[str, Examples]:
        found, paths, benchmark = self._found, self._resource_paths, self._benchmark
        self._account = account = Account()
        self._simulated = False
        if isinstance(found, BenchmarkFolder):
            stays = from_stay_files.labelled_stays(found, paths, benchmark, account)
        else:
            stays = from_tables.labelled_stays(found, paths, benchmark, account)
            self._simulated = cohort.is_simulated(found)
        kind = benchmark.database.name
        if self._simulated:
            kind = "SIMULATED cohort (no real patients)"
        account.notes.append(
            f"{kind}, {self.builder_config.name} config, from {found.folder}"
        )
        if not self._simulated:
            resources.note_origin(paths, account)
        known = np.ones(len(benchmark.task.label_names), bool)
        masks = benchmark.channels.masks

        def examples(split: str) -> Examples:
            for name, series, labels in stays[split]:
                account.add_example(split, series[:, masks], labels, known)
                yield name, {"name": name, "series": series, "labels": labels}

        return {split: examples(split) for split in stays}

    def _metadata(self) -> dict[str, Any]:
        warn_of_unreadable(self._found.folder, self._account)
        if not self._simulated:
            published.compare(self._account, self._benchmark)
        account = self._account.to_json(
            self._benchmark.task.label_names, VARIABLE_NAMES
        )
        return {"simulated": self._simulated, "account": account}

    @classmethod
    def prepare(
        cls,
        source: PathLike,
        *,
        resources: PathLike | None = None,
        config: str | None = None,
        encoding: str | None = None,
        data_dir: PathLike | None = None,
    ) -> Self:
        """Builds the dataset, or finds it built from the same files.

        Args:
            source: The folder with the raw tables or the benchmark's output, or one
                above.
            resources: The folder with those of the benchmark's resource files that are
                not beside the tables. By default they are downloaded.
            config: `"benchmark"` or `"clean"`. By default the first for MIMIC-III, and
                the second for MIMIC-IV.
            encoding: That of the tables' text, if it is not UTF-8.
            data_dir: Where prepared datasets are kept. By default, where TFDS keeps
                them.

        Raises:
            DataError: If a file is missing or cannot be used.
        """
        if config is not None and config not in CONFIGS:
            raise DataError(f"config must be benchmark or clean. Received: {config!r}")
        builder = cls(
            source=source,
            resources=resources,
            config=config,
            encoding=encoding,
            data_dir=data_dir,
        )
        builder.download_and_prepare()
        return builder

    @classmethod
    def simulate(
        cls,
        folder: PathLike,
        *,
        stays: int = writing.DEFAULT_STAYS,
        seed: int = 0,
        full_load: bool = False,
    ) -> Path:
        """Writes raw tables and resource files of a simulated cohort into `folder`.

        Args:
            folder: Where to write; it is returned. Only an earlier simulation is
                overwritten.
            stays: The number of examples that the tables give.
            seed: The same seed gives the same files.
            full_load: Whether to chart as densely as the real database, with its 83%
                of rows that the benchmark ignores. It is for timing the builder.
        """
        return writing.simulate(cls.BENCHMARK, Path(folder), stays, seed, full_load)

    @classmethod
    def prepare_simulated(
        cls,
        *,
        stays: int = writing.DEFAULT_STAYS,
        seed: int = 0,
        config: str = "benchmark",
        data_dir: PathLike | None = None,
    ) -> Self:
        """Simulates a cohort under the data folder, and builds it like the real one."""
        root = Path(cls(data_dir=data_dir).data_dir_root, "downloads", "simulated")
        folder = writing.simulate_once(cls.BENCHMARK, root, stays, seed)
        return cls.prepare(folder, config=config, data_dir=data_dir)
