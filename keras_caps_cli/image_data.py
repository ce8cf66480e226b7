"""Loads the image datasets into memory, as `{split: (images, labels)}`."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from keras_caps_cli.flags import positive_int

Splits = dict[str, tuple[Any, Any]]
_MOST_HELD_OUT = 5000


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


def _arrays(dataset: Any, keys: tuple[Any, Any] = (0, 1)) -> tuple[Any, Any]:
    import numpy as np

    batches = list(dataset.batch(2048).as_numpy_iterator())
    first, second = (np.concatenate([b[key] for b in batches]) for key in keys)
    return first, second


def load_shapes(limit: int | None = None) -> Splits:
    from tfds_builders import shapes

    builder = shapes.prepare()
    return {
        split: _arrays(builder.as_dataset(split).take(limit or -1), ("image", "groups"))
        for split in ("train", "validation", "test")
    }


def _from_tfds(name: str, size: int | None) -> Splits:
    import tensorflow as tf
    import tensorflow_datasets as tfds

    from tfds_builders import DataError

    try:
        builder = tfds.builder(name, data_dir=os.environ.get("TFDS_DATA_DIR"))
    except (tfds.core.registered.DatasetNotFoundError, ValueError):
        raise DataError(f"TFDS has no dataset named {name!r}.") from None
    features, keys = builder.info.features, builder.info.supervised_keys
    image, label = (features[key] for key in keys[:2]) if keys else (None, None)
    if not isinstance(image, tfds.features.Image) or not isinstance(
        label, tfds.features.ClassLabel
    ):
        raise DataError(f"{name} is not a dataset of images with one class each.")
    if None in image.shape and not size:
        raise DataError(f"The images of {name} differ in size. Give --image-size.")
    try:
        builder.download_and_prepare()
    except (OSError, tfds.download.DownloadError) as error:
        raise DataError(
            f"Could not download {name}; --data takes a folder of IDX files instead. "
            f"The cause: {error}"
        ) from None

    def resized(image: Any, label: Any) -> tuple[Any, Any]:
        if size:
            image = tf.round(tf.image.resize(image, (size, size), antialias=True))
        return tf.saturate_cast(image, "uint8"), label

    splits = {
        split: _arrays(builder.as_dataset(split, as_supervised=True).map(resized))
        for split in ("train", "validation", "test")
        if split in builder.info.splits
    }
    if "train" not in splits:
        raise DataError(f"{name} has no train split.")
    # Some competitions keep their test labels secret, and give -1.
    return {split: pair for split, pair in splits.items() if pair[1].min() >= 0}


def load_images(flags: argparse.Namespace) -> Splits:
    """Holds out validation and test images from `train` where the dataset has none."""
    import numpy as np

    from tfds_builders import DataError
    from tfds_builders.idx import read_idx_folder

    if flags.data and flags.image_size:
        raise DataError("--image-size is for TFDS datasets, not for IDX files.")
    if flags.data:
        splits = read_idx_folder(flags.data)
    else:
        splits = _from_tfds(flags.dataset or "fashion_mnist", flags.image_size)

    def shuffled(images: Any, labels: Any) -> tuple[Any, Any]:
        order = np.random.RandomState(0).permutation(len(labels))
        return images[order], labels[order]

    splits = {split: shuffled(*pair) for split, pair in splits.items()}
    for split in ("validation", "test"):
        if split not in splits:
            images, labels = splits["train"]
            count = min(_MOST_HELD_OUT, len(labels) // 10)
            if not count:
                raise DataError(f"{len(labels)} training images are too few to split.")
            splits[split] = images[:count], labels[:count]
            splits["train"] = images[count:], labels[count:]
    splits = {k: (x[: flags.limit], y[: flags.limit]) for k, (x, y) in splits.items()}
    sizes = ", ".join(f"{len(labels):,} {k}" for k, (_, labels) in splits.items())
    print(f"Images: {sizes}", file=sys.stderr)
    return splits
