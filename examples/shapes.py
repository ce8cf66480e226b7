"""Groups the pixels of overlapping shapes, with no labels.

python examples/shapes.py
python examples/shapes.py --routing dynamic --iterations 10
"""

from typing import Any

import keras_caps_cli
from keras_caps_cli.image_data import load_shapes
from keras_caps_cli.jobs.shapes import settings

with keras_caps_cli.job("shapes") as flags:
    # Imported here, so that --help answers before TensorFlow loads.
    import keras
    from keras import layers, ops

    import keras_caps
    from keras_caps.experiments import train_grouping
    from keras_caps.models import BandedConv2D, Occlusion, Stamp

    def build(routing: Any, *, network: str, primary_dim: int) -> Any:
        """The default network, written out. Change it here to try one of your own."""
        if network != "small":
            return keras_caps.models.grouping_network(
                routing, network=network, primary_dim=primary_dim
            )
        # Detectors as large as a shape, gathered into cells of 4x4 pixels.
        images = keras.Input((28, 28, 1), name="image")
        x = layers.ZeroPadding2D((2, 4))(images)
        x = BandedConv2D(32, (9, 13), activation="relu")(x)
        x = layers.Permute((1, 3, 2, 4))(layers.Reshape((6, 4, 6, -1))(x))
        x = layers.Reshape((6, 6, -1))(x)

        # A capsule for each cell. `routing` shares them out among four wholes: it is
        # keras_caps.AgglomerativeRouting(4, 16, as_published=True), by default.
        parts = keras_caps.PrimaryConvCapsule2D(1, primary_dim, activation="squash")(x)
        wholes = routing(keras_caps.FlattenCapsules()(parts))

        # Each whole draws one shape from its pose, as strongly as it is active.
        x = layers.Rescaling(4.0)(keras_caps.CapsulePose()(wholes))
        for _ in range(2):
            x = layers.Dense(192, activation="relu")(x)
        activation = keras_caps.CapsuleActivation()(wholes)
        strength = activation / (ops.max(activation, axis=1, keepdims=True) + 1e-4)
        logits = Stamp(28, 13, 6)(x) * (10 * ops.expand_dims(strength, -1)) - 3

        # A pixel belongs to the most active of the wholes that draw it.
        groups, drawings = Occlusion(dtype="float32")(logits, activation)
        mixture = ops.sum(groups * drawings, axis=1, keepdims=True)
        outputs = {"groups": groups, "drawings": drawings, "reconstruction": mixture}
        for name, x in outputs.items():
            x = layers.Permute((2, 1), dtype="float32")(x)
            outputs[name] = layers.Reshape((28, 28, -1), dtype="float32", name=name)(x)
        return keras.Model(images, outputs, name="grouping")

    keras.config.set_image_data_format("channels_last")  # as the images have them

    # Load: the images are generated once, and then reused.
    splits = load_shapes(flags.limit)

    # Build and fit: the network learns to redraw each image, one shape a capsule.
    metrics = train_grouping(splits, flags.out, build=build, **settings(flags))

    # Report: adjusted mutual information between the found and the true groups.
    print(f"Test AMI: {metrics['test_ami']:.3f}. See {flags.out / 'groups.png'}.")
