"""Loads the image datasets into memory, as `{split: (images, labels)}`."""

import os
import sys
from typing import Any

import numpy as np

from keras_caps.experiments.runs.prepared import read_batches

Splits = dict[str, tuple[np.ndarray, np.ndarray]]
_MOST_HELD_OUT = 5000


def _arrays(
    builder: Any, dataset: Any, keys: tuple[Any, Any] = (0, 1)
) -> tuple[Any, Any]:
    batches = list(read_batches(builder, dataset.batch(2048).as_numpy_iterator()))
    first, second = (np.concatenate([b[key] for b in batches]) for key in keys)
    return first, second


def load_shapes(*, limit: int | None = None) -> Splits:
    """The splits for `train_grouping`, or the first `limit` images of each."""
    from tfds_builders import shapes

    builder = shapes.prepare()
    return {
        split: _arrays(
            builder, builder.as_dataset(split).take(limit or -1), ("image", "groups")
        )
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
        split: _arrays(
            builder, builder.as_dataset(split, as_supervised=True).map(resized)
        )
        for split in ("train", "validation", "test")
        if split in builder.info.splits
    }
    if "train" not in splits:
        raise DataError(f"{name} has no train split.")
    # Some competitions keep their test labels secret, and give -1.
    return {split: pair for split, pair in splits.items() if pair[1].min() >= 0}


def load_images(
    dataset: str | None = None,
    data: str | os.PathLike[str] | None = None,
    *,
    image_size: int | None = None,
    limit: int | None = None,
) -> Splits:
    """The splits for `train_image_classifier`.

    Validation and test images are held out from `train` where the dataset has none.

    Args:
        dataset: A TFDS image dataset, which TFDS downloads; by default Fashion-MNIST.
        data: A folder of IDX files, in its place.
        image_size: Resize a TFDS dataset's images to squares of this side.
        limit: Keep this many images of each split.
    """
    from tfds_builders import DataError
    from tfds_builders.idx import read_idx_folder

    if data and dataset:
        raise DataError("Give a TFDS dataset or a folder of IDX files, not both.")
    if data and image_size:
        raise DataError("--image-size is for TFDS datasets, not for IDX files.")
    if data:
        splits = read_idx_folder(data)
    else:
        splits = _from_tfds(dataset or "fashion_mnist", image_size)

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
    splits = {k: (x[:limit], y[:limit]) for k, (x, y) in splits.items()}
    sizes = ", ".join(f"{len(labels):,} {k}" for k, (_, labels) in splits.items())
    print(f"Images: {sizes}", file=sys.stderr)
    return splits
