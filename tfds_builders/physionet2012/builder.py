"""The `physionet2012` dataset."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from tfds_builders.account import Account
from tfds_builders.physionet2012 import cohort, sources, variables
from tfds_builders.sourced import Examples, LocalInfo, PathLike, SourcedBuilder

_DESCRIPTION = """\
The first 48 hours of 11,988 ICU stays from the PhysioNet/CinC Challenge 2012, as
hourly series with masks, in the split of Horn et al. (2020) and with the four labels
of Che et al. (2018).
"""
_CITATION = """\
@article{silva2012predicting,
  title={Predicting In-Hospital Mortality of {ICU} Patients:
         The {PhysioNet}/Computing in Cardiology Challenge 2012},
  author={Silva, I. and Moody, G. and Scott, D. J. and Celi, L. A. and Mark, R. G.},
  journal={Computing in Cardiology},
  volume={39},
  pages={245--248},
  year={2012}
}
"""


class Physionet2012(SourcedBuilder):
    """Reads `source` or TFDS's `manual_dir`; with neither, downloads the files."""

    VERSION = tfds.core.Version("1.0.0")
    RELEASE_NOTES = {"1.0.0": "First release."}

    def _info(self) -> tfds.core.DatasetInfo:
        shape = (variables.STEPS, len(variables.CHANNEL_NAMES))
        labels = (len(variables.LABEL_NAMES),)
        return LocalInfo(
            builder=self,
            description=_DESCRIPTION,
            features=tfds.features.FeaturesDict(
                {
                    "name": tfds.features.Text(),
                    "series": tfds.features.Tensor(
                        shape=shape, dtype=np.float32, encoding="zlib"
                    ),
                    "labels": tfds.features.Tensor(shape=labels, dtype=np.float32),
                    "known": tfds.features.Tensor(shape=labels, dtype=np.bool_),
                }
            ),
            supervised_keys=("series", "labels"),
            homepage="https://physionet.org/content/challenge-2012/1.0.0/",
            citation=_CITATION,
            license="Open Data Commons Attribution License v1.0",
            metadata=tfds.core.MetadataDict(variables.channel_metadata()),
        )

    def _locate(
        self, folder: Path, downloads: Path, *, is_default: bool
    ) -> Sequence[Path]:
        if is_default and not sources.are_under(folder):
            folder = sources.download_all(downloads / self.name)
        self._found = sources.locate(folder)
        return [*self._found.outcomes, *self._found.records]

    def _read(self) -> Mapping[str, Examples]:
        self._account = Account()
        self._account.notes.append(f"PhysioNet 2012, from {self._found.folder}")
        return cohort.labelled_examples(self._found, self._account)

    def _metadata(self) -> dict[str, Any]:
        account = self._account.to_json(variables.LABEL_NAMES, variables.VARIABLE_NAMES)
        return {"simulated": False, "account": account}


def prepare(
    source: PathLike | None = None,
    *,
    encoding: str | None = None,
    data_dir: PathLike | None = None,
) -> Physionet2012:
    """Builds the dataset, or finds it built from the same files.

    Args:
        source: The folder with the three outcome files and the three sets, packed or
            not. By default they are downloaded (20 MB).
        encoding: That of the files' text, if it is not UTF-8.
        data_dir: Where prepared datasets are kept. By default, where TFDS keeps them.

    Raises:
        DataError: If a file is missing or cannot be used.
    """
    builder = Physionet2012(source=source, encoding=encoding, data_dir=data_dir)
    builder.download_and_prepare()
    return builder
