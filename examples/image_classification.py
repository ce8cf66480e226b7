"""Trains a capsule network to classify images.

python examples/image_classification.py --data /usr/share/datasets/fashion-mnist
python examples/image_classification.py --dataset mnist --network capsnet
python examples/image_classification.py --network matrix --routing spectral
"""

import keras_caps_cli
from keras_caps_cli.image_data import load_images
from keras_caps_cli.jobs.image_classification import settings

with keras_caps_cli.job("image_classification") as flags:
    # Imported here, so that --help answers before TensorFlow loads.
    from keras_caps.experiments import train_image_classifier

    # Load: {"train": (images, labels), "validation": ..., "test": ...}
    splits = load_images(flags)

    # Build and fit: the best epoch on validation data is saved in --out.
    metrics = train_image_classifier(splits, flags.out, **settings(flags))

    # Report
    print(
        f"Test accuracy: {metrics['test_accuracy']:.2%}. The model is in {flags.out}."
    )
