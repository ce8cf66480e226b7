"""The flags that choose images, and the images that they stand for."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from keras_caps_cli.flags import positive_int

if TYPE_CHECKING:
    from keras_caps.experiments.images.classification import ImageSplits


def add_image_flags(parser: argparse.ArgumentParser, *, source: bool = True) -> None:
    group = parser.add_argument_group("the images")
    if source:
        either = group.add_mutually_exclusive_group()
        either.add_argument(
            "--dataset",
            metavar="NAME",
            help="a TFDS image dataset, which TFDS downloads (default: fashion_mnist)",
        )
        either.add_argument(
            "--data", type=Path, metavar="FOLDER", help="a folder of IDX files"
        )
    group.add_argument(
        "--image-size",
        type=positive_int,
        metavar="N",
        help="resize a TFDS dataset's images to N by N",
    )
    group.add_argument(
        "--limit", type=positive_int, metavar="N", help="use N images of each split"
    )


def load_shapes(limit: int | None = None) -> "ImageSplits":
    from keras_caps import experiments

    return experiments.load_shapes(limit=limit)


def load_images(flags: argparse.Namespace) -> "ImageSplits":
    from keras_caps import experiments

    return experiments.load_images(
        flags.dataset, flags.data, image_size=flags.image_size, limit=flags.limit
    )
