"""Train on images of one object, and recognise several at once."""

import argparse
from typing import Any

from keras_caps.settings import OBJECTS
from keras_caps_cli.flags import add_run_flags
from keras_caps_cli.image_data import add_image_flags, load_images
from keras_caps_cli.setting_flags import add_setting_flags, given


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_image_flags(parser)
    add_run_flags(parser, out="runs/several-objects")
    add_setting_flags(parser, OBJECTS)


def settings(flags: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `train_several_objects` that the flags stand for."""
    return given(flags, OBJECTS) | {"overwrite": flags.overwrite}


def run(flags: argparse.Namespace) -> None:
    from keras_caps.experiments import train_several_objects

    metrics = train_several_objects(load_images(flags), flags.out, **settings(flags))
    print("Test scenes wholly right, with the number of classes given and not given:")
    for scene, right in metrics["test"].items():
        print(f"  {scene:14}{right['given']:7.1%}{right['not_given']:7.1%}")
    print(f"The model and objects.png are in {flags.out}.")
