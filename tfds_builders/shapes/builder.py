"""The TFDS builder of the shapes dataset."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from tfds_builders import prepared
from tfds_builders.shapes.drawing import SIDE, draw_splits

SEED = 0
SIZES = {"test": 10_000, "validation": 10_000, "train": 60_000}


class Shapes(tfds.core.GeneratorBasedBuilder):
    """Binary 28x28 images of three squares or triangles, with each pixel's shape."""

    VERSION = tfds.core.Version("1.0.0")
    RELEASE_NOTES = {"1.0.0": "First release."}

    def _info(self) -> tfds.core.DatasetInfo:
        def picture(*shape: int) -> tfds.features.Tensor:
            return tfds.features.Tensor(shape=shape, dtype=np.uint8, encoding="bytes")

        return tfds.core.DatasetInfo(
            builder=self,
            description=(
                "Three shapes an image, of uniform kind and position, after Reichert "
                "and Serre. `groups` is 1 to 3, and 0 for background and overlap."
            ),
            features=tfds.features.FeaturesDict(
                {"image": picture(SIDE, SIDE, 1), "groups": picture(SIDE, SIDE)}
            ),
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Iterator]:
        splits = draw_splits(SEED, SIZES)
        return {name: self._generate_examples(drawn) for name, drawn in splits.items()}

    def _generate_examples(
        self, drawn: Sequence[tuple[np.ndarray, np.ndarray]]
    ) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
        for key, (image, groups) in enumerate(drawn):
            yield key, {"image": image[..., None], "groups": groups}


def prepare(*, data_dir: str | os.PathLike[str] | None = None) -> Shapes:
    """Generates the dataset, unless that has been done, and returns its builder."""
    data_dir = data_dir or os.environ.get("TFDS_DATA_DIR")
    root = data_dir or tfds.core.constants.DATA_DIR
    with prepared.reading_description(Path(root, Shapes.name, str(Shapes.VERSION))):
        builder = Shapes(data_dir=data_dir)
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    prepared.refuse_cut_files(builder.info)
    return builder
