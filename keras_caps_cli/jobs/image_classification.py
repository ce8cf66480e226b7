"""Train a capsule network to classify images, then score and save it."""

import argparse
from typing import Any

from keras_caps.settings import IMAGES
from keras_caps_cli.flags import add_run_flags
from keras_caps_cli.image_data import add_image_flags, load_images
from keras_caps_cli.setting_flags import add_setting_flags, given


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_image_flags(parser)
    add_run_flags(parser, out="runs/images")
    add_setting_flags(parser, IMAGES)


def settings(flags: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `train_image_classifier` that the flags stand for."""
    return given(flags, IMAGES) | {"overwrite": flags.overwrite}


def run(flags: argparse.Namespace) -> None:
    from keras_caps.experiments import train_image_classifier

    metrics = train_image_classifier(load_images(flags), flags.out, **settings(flags))
    print(
        f"Test accuracy: {metrics['test_accuracy']:.2%}. The model is in {flags.out}."
    )
