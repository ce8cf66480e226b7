"""The `mimic3_phenotyping` dataset."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from tfds_builders.account import Account
from tfds_builders.errors import DataError
from tfds_builders.mimic3_phenotyping import (
    cohort,
    from_stay_files,
    from_tables,
    published,
    resources,
    sources,
)
from tfds_builders.mimic3_phenotyping.channels import Channels
from tfds_builders.mimic3_phenotyping.from_stay_files import BenchmarkFolder
from tfds_builders.mimic3_phenotyping.values import warn_of_unreadable
from tfds_builders.mimic3_phenotyping.variables import LABEL_NAMES, VARIABLE_NAMES
from tfds_builders.sourced import Examples, LocalInfo, PathLike, SourcedBuilder

_DESCRIPTION = """\
The phenotyping benchmark of Harutyunyan et al. (2019), built from your own copy of
MIMIC-III v1.4: each ICU stay as an hourly series of 17 variables with masks, and 25
diagnosis groups as its labels.
"""
_CITATION = """\
@article{harutyunyan2019multitask,
  title={Multitask learning and benchmarking with clinical time series data},
  author={Harutyunyan, H. and Khachatrian, H. and Kale, D. C. and Ver Steeg, G. and
          Galstyan, A.},
  journal={Scientific Data},
  volume={6},
  pages={96},
  year={2019}
}
"""


class Mimic3Phenotyping(SourcedBuilder):
    """Reads `source` or TFDS's `manual_dir`: raw tables, or the benchmark's output."""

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
    MIMIC-III needs a data-use agreement: see https://physionet.org/content/mimiciii/.
    Put its tables, or the benchmark's phenotyping folder, in the manual_dir.
    """

    def __init__(self, *, resources: PathLike | None = None, **kwargs: Any) -> None:
        self._resources = None if resources is None else Path(resources)
        super().__init__(**kwargs)
        self._original_state["resources"] = resources

    def _channels(self) -> Channels:
        return Channels(clean=self.builder_config.name == "clean")

    def _info(self) -> tfds.core.DatasetInfo:
        channels = self._channels()
        return LocalInfo(
            builder=self,
            description=_DESCRIPTION,
            features=tfds.features.FeaturesDict(
                {
                    "name": tfds.features.Text(),
                    "series": tfds.features.Tensor(
                        shape=(None, len(channels.names)),
                        dtype=np.float32,
                        encoding="zlib",
                    ),
                    "labels": tfds.features.Tensor(
                        shape=(len(LABEL_NAMES),), dtype=np.float32
                    ),
                }
            ),
            supervised_keys=("series", "labels"),
            homepage="https://github.com/YerevaNN/mimic3-benchmarks",
            citation=_CITATION,
            metadata=tfds.core.MetadataDict(channels.metadata()),
        )

    def _locate(
        self, folder: Path, downloads: Path, *, is_default: bool
    ) -> Sequence[Path]:
        if is_default and not folder.exists():
            raise DataError(
                f"{folder} does not exist. Put MIMIC-III's tables there, or give their "
                "folder as `manual_dir`."
            )
        inner = sources.find_folder(folder)
        self._found: sources.RawTables | BenchmarkFolder
        if sources.holds_raw_tables(inner):
            self._found = sources.raw_tables(inner, list(sources.COLUMNS))
            data = [path for paths in self._found.paths.values() for path in paths]
            needed = list(resources.CHECKSUMS)
        elif self._channels().clean:
            raise DataError(
                f"{inner} is the benchmark's output, which already has its bugs in the "
                "values and labels. The clean config needs the raw tables."
            )
        else:
            self._found = found = BenchmarkFolder.find(inner)
            data = [*found.lists.values(), *found.stay_files.values()]
            needed = [] if "validation" in found.lists else [resources.VALIDATION_LIST]
        self._resource_paths = resources.locate(
            needed, [inner, folder], self._resources, downloads / self.name
        )
        return [*data, *self._resource_paths.values()]

    def _read(self) -> Mapping[str, Examples]:
        found, paths, channels = self._found, self._resource_paths, self._channels()
        self._account = account = Account()
        self._simulated = False
        if isinstance(found, BenchmarkFolder):
            stays = from_stay_files.labelled_stays(found, paths, channels, account)
        else:
            stays = from_tables.labelled_stays(found, paths, channels, account)
            self._simulated = cohort.is_simulated(found)
        kind = "SIMULATED cohort (no real patients)" if self._simulated else "MIMIC-III"
        account.notes.append(
            f"{kind}, {self.builder_config.name} config, from {found.folder}"
        )
        if not self._simulated:
            resources.note_origin(paths, account)
        known = np.ones(len(LABEL_NAMES), bool)

        def examples(split: str) -> Examples:
            for name, series, labels in stays[split]:
                account.add_example(split, series[:, channels.masks], labels, known)
                yield name, {"name": name, "series": series, "labels": labels}

        return {split: examples(split) for split in stays}

    def _metadata(self) -> dict[str, Any]:
        warn_of_unreadable(self._found.folder, self._account)
        if not self._simulated:
            published.compare(self._account, clean=self._channels().clean)
        account = self._account.to_json(LABEL_NAMES, VARIABLE_NAMES)
        return {"simulated": self._simulated, "account": account}


def prepare(
    source: PathLike,
    *,
    resources: PathLike | None = None,
    config: str = "benchmark",
    data_dir: PathLike | None = None,
) -> Mimic3Phenotyping:
    """Builds the dataset, or finds it built from the same files.

    Args:
        source: The folder with the raw tables or the benchmark's output, or one above.
        resources: The folder with those of the benchmark's three resource files that
            are not beside the tables. By default they are downloaded.
        config: `"benchmark"` or `"clean"`.
        data_dir: Where prepared datasets are kept. By default, where TFDS keeps them.

    Raises:
        DataError: If a file is missing or cannot be used.
    """
    if config not in Mimic3Phenotyping.builder_configs:
        raise DataError(f"config must be benchmark or clean. Received: {config!r}")
    builder = Mimic3Phenotyping(
        source=source, resources=resources, config=config, data_dir=data_dir
    )
    builder.download_and_prepare()
    return builder
