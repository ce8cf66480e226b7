"""Trains a capsule network to classify images.

python examples/image_classification.py --data /usr/share/datasets/fashion-mnist
python examples/image_classification.py --dataset mnist --network capsnet
python examples/image_classification.py --network matrix --routing spectral
"""

from typing import Any

import keras_caps_cli
from keras_caps_cli.image_data import load_images
from keras_caps_cli.jobs.image_classification import settings

with keras_caps_cli.job("image_classification") as flags:
    # Imported here, so that --help answers before TensorFlow loads.
    import keras
    from keras import layers

    import keras_caps
    from keras_caps.experiments import train_image_classifier
    from keras_caps.settings import ALGORITHMS

    def build(shape: tuple, classes: int, *, network: str, **options: Any) -> Any:
        """The default network, written out. Change it here to try one of your own."""
        if network != "small":
            return keras_caps.models.image_network(
                shape, classes, network=network, **options
            )
        routing, types, dim, dropout = map(
            options.pop, ["routing", "capsule_types", "capsule_dim", "capsule_dropout"]
        )

        # Ordinary convolutions find features.
        images = keras.Input(shape, name="image")
        x = layers.Rescaling(1 / 255)(images)
        for filters, size, strides in (32, 5, 2), (48, 3, 2), (64, 3, 1):
            x = layers.Conv2D(filters, size, strides, "same", use_bias=False)(x)
            x = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))

        # One more makes capsules of them: a pair, (pose, activation).
        kind = "squash" if ALGORITHMS[routing].squashed else "sigmoid"
        x = keras_caps.PrimaryConvCapsule2D(
            types,
            16,
            3,
            strides=2,
            activation=kind,
            as_published=options["as_published"],
        )(x)
        x = keras_caps.CapsuleDropout(dropout)(keras_caps.FlattenCapsules()(x))

        # They vote for a capsule for each class, whose activation is its score.
        layer = keras_caps.layers.ROUTINGS[routing]  # such as keras_caps.DynamicRouting
        x = layer(classes, dim, name="class_capsules", **options)(x)
        scores = keras_caps.CapsuleActivation(dtype="float32")(x)
        return keras.Model(images, scores, name=network)

    keras.config.set_image_data_format("channels_last")  # as the images have them

    # Load: {"train": (images, labels), "validation": ..., "test": ...}
    splits = load_images(flags)

    # Build and fit: the best epoch on validation data is saved in --out.
    metrics = train_image_classifier(splits, flags.out, build=build, **settings(flags))

    # Report
    print(
        f"Test accuracy: {metrics['test_accuracy']:.2%}. The model is in {flags.out}."
    )
