"""What the manual's `py` blocks expect a reader to have, with a function for each page.

Each makes files in the current folder, and may return variables.
"""

from pathlib import Path

import keras
import numpy as np
import pytest

from keras_caps.compat.kaggle import Capsule
from keras_caps.experiments import train_image_classifier
from tests.images import bar_splits, write_idx
from tfds_builders import mimic3_phenotyping


def concepts(shared):
    images = bar_splits(side=28, train=20)["train"][0]
    splits = dict.fromkeys(
        ["train", "validation", "test"], (images, np.arange(20) % 10)
    )
    settings = {"network": "capsnet", "capsule_types": 1, "epochs": 1}
    train_image_classifier(splits, "runs/capsnet", **settings)
    return {"images": images}


def layers(shared):
    for package in "keras_hub", "ai_edge_litert", "tf2onnx":
        pytest.importorskip(package)


def migrating(shared):
    keras.Sequential([keras.Input((50, 128)), Capsule(10, 16, 3)]).save("trained.h5")


def datasets(shared):
    mimic3_phenotyping.simulate("mimic-iii", stays=20)
    Path("physionet-2012").symlink_to(shared("physionet-2012"))


def mimic(shared):
    mimic3_phenotyping.simulate("mimic-iii", stays=20)
    Path("mimic-iv").mkdir()
    for source in "mimic-iv-demo", "mimic4-benchmark-resources":
        for path in shared(source).iterdir():
            if path.suffix != ".md" and not Path("mimic-iv", path.name).exists():
                Path("mimic-iv", path.name).symlink_to(path)


def tables(shared):
    folder = shared("mimic-iv-demo-meds")
    return {"folder": folder, "task": min((folder / "labels").iterdir())}


def images(shared):
    write_idx(Path("fashion-mnist"))
    return {"scenes": np.random.default_rng(0).integers(255, size=(4, 24, 12, 1))}


def your_own_data(shared):
    Path("physionet-2012").symlink_to(shared("physionet-2012"))
