"""Programs that build a network of each routing and wrapper, with default arguments.

Release 0.2.0 ran this file to write `stored/0.2/layers`. It replaces no file.
"""

from pathlib import Path

import keras
import numpy as np

import keras_caps as kc

FOLDER = Path(__file__).parent / "stored" / "0.2" / "layers"
_random = np.random.default_rng(0)
IMAGES = np.float32(_random.normal(size=(4, 5, 5, 2)))
TOKENS = np.int32([[7, 3, 9, 2, 0, 0], [1, 4, 4, 8, 5, 6], [2, 6, 1, 0, 0, 0]])
VOLUMES = np.float32(_random.normal(size=(2, 3, 3, 3, 1)))


def on_images(routing):
    """The routing in a convolution, over a grid, and as a dense layer."""
    image = keras.Input(IMAGES.shape[1:])
    grid = kc.ConvCapsule2D(routing(2, 4), 2)(kc.PrimaryConvCapsule2D(2, 4)(image))
    dense = kc.PrimaryCapsule(3, 4)(keras.layers.GlobalAveragePooling2D()(image))
    both = kc.ConcatenateCapsules()([kc.ClassCapsule(routing(3, 4))(grid), dense])
    return keras.Model(image, kc.CapsuleActivation()(routing(3, 4)(both))), IMAGES


def on_tokens():
    layers = [
        keras.Input((None,), dtype="int32"),
        keras.layers.Embedding(10, 4, mask_zero=True),
        kc.PrimaryConvCapsule1D(2, 4),
        kc.CapsuleDropout(0.1),
        kc.ConvCapsule1D(kc.EMRouting(2, 4), 2, padding="same"),
        kc.CapsuleNormalization(),
        kc.ClassCapsule(kc.DynamicRouting(3, 4)),
        kc.CapsuleActivation(),
    ]
    return keras.Sequential(layers), TOKENS


def on_volumes():
    layers = [
        keras.Input(VOLUMES.shape[1:]),
        kc.PrimaryConvCapsule3D(2, 4, activation="squash"),
        kc.ConvCapsule3D(kc.AgglomerativeRouting(2, 4), 2),
        kc.FlattenCapsules(),
        kc.LinearTransform(3, 4),
        kc.SpectralCapsule(3, 4),
        kc.CapsuleActivation(),
    ]
    return keras.Sequential(layers), VOLUMES


def on_histories():
    layers = [
        keras.Input((None,), dtype="int32"),
        keras.layers.Embedding(10, 4, mask_zero=True),
        kc.InterestRouting(3, 4, share_transform=True, tie_parents=True, adaptive=True),
        kc.CapsuleActivation(),
    ]
    return keras.Sequential(layers), TOKENS


def build(name):
    """The model, and the inputs that its stored outputs belong to."""
    if name in kc.layers.ROUTINGS:
        return on_images(kc.layers.ROUTINGS[name])
    return OTHERS[name]()


OTHERS = {"tokens": on_tokens, "volumes": on_volumes, "histories": on_histories}

if __name__ == "__main__":
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name in *kc.layers.ROUTINGS, *OTHERS:
        if (FOLDER / f"{name}.keras").exists():
            continue
        keras.utils.set_random_seed(0)
        model, inputs = build(name)
        model.compile(keras.optimizers.Adam(0.03), "mse", run_eagerly=True)
        for _ in range(3):
            model.train_on_batch(inputs, np.eye(3)[np.arange(len(inputs)) % 3])
        np.save(FOLDER / f"{name}.npy", keras.ops.convert_to_numpy(model(inputs)))
        model.save(FOLDER / f"{name}.keras")
        # The archive holds a weights file with the optimiser's state. This has none.
        twin, _ = build(name)
        twin.set_weights(model.get_weights())
        twin.save_weights(FOLDER / f"{name}.weights.h5")
    if not (FOLDER / "lone-pose.keras").exists():
        poses = keras.Input((2, 2))
        outputs = [kc.CapsuleActivation()(poses), kc.SelectCapsule()(poses)]
        keras.Model(poses, outputs).save(FOLDER / "lone-pose.keras")
