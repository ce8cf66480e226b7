"""Trains on images of one object, and recognises several at once.

python examples/several_objects.py --data /usr/share/datasets/fashion-mnist
python examples/several_objects.py --dataset mnist --head vote --out runs/vote
"""

import math

import keras_caps_cli
from keras_caps_cli.image_data import load_images
from keras_caps_cli.jobs.several_objects import OBJECTS, given, report, settings

with keras_caps_cli.job("several_objects") as flags:
    # Imported here, so that --help answers before TensorFlow loads.
    import keras

    import keras_caps
    from keras_caps.experiments import train_several_objects
    from keras_caps.models import BlankPreservingNorm, ObjectFinder

    # Load: {"train": (images, labels), "validation": ..., "test": ...}
    splits = load_images(flags)
    *size, channels = splits["train"][0].shape[1:]
    classes = 1 + max(int(labels.max()) for _, labels in splits.values())
    chosen = OBJECTS.in_effect(given(flags, OBJECTS))

    # Build. For another head, the library builds the same network around that one.
    network = None
    if flags.head == "spectral":
        keras.utils.set_random_seed(flags.seed)
        keras.config.set_image_data_format("channels_last")
        image = keras.Input((None, None, channels), name="image")  # of any size
        x = keras.layers.Rescaling(1 / 255)(image)
        for filters, width, strides in (32, 5, 2), (48, 3, 2), (64, 3, 1):
            x = keras.layers.Conv2D(filters, width, strides, "same", use_bias=False)(x)
            x = BlankPreservingNorm(momentum=0.9)(x)

        # Four capsules at every fourth pixel. With no bias, blank ones are inactive.
        no_bias = keras.constraints.MaxNorm(0)
        parts = keras_caps.PrimaryConvCapsule2D(
            4, 16, 3, padding="same", activation="squash", bias_constraint=no_bias
        )(x)

        # A class is active if some of its votes line up, wherever they come from.
        routing = keras_caps.SpectralCapsule(
            classes,
            16,
            eta=chosen["sharpness"],
            transform="linear",
            return_couplings=True,
            as_published=True,  # unscaled, so that a nearly blank window stays faint
        )
        head = keras_caps.ClassCapsule(routing, coordinate_addition=False)

        # Outside training: find each object by the couplings, and route it alone.
        window = [math.ceil(side / 4) for side in size]
        scores = ObjectFinder(head, window, most_objects=chosen["most_objects"])(parts)
        network = keras.Model(image, scores, name="several_objects")

    # Fit on single objects, then test on rows, columns, scatter, overlap and clutter.
    metrics = train_several_objects(
        splits, flags.out, network=network, **settings(flags)
    )

    # Report
    report(metrics, flags)
