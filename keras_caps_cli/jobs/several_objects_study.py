"""Compare the routings with plain heads on scenes of several objects.

Each run has its own folder. The same command goes on from where it stopped.
"""

import argparse

from keras_caps.settings import OBJECT_HEADS, OBJECTS
from keras_caps_cli.flags import add_run_flags, positive_int
from keras_caps_cli.image_data import add_image_flags, load_images
from keras_caps_cli.setting_flags import add_setting_flags, given

_EACH_HEADS_OWN = "head", "sharpness", "loss"
_SEEDS, _TUNING_EPOCHS = 3, 2


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--parts",
        nargs="+",
        choices=["tuning", "table", "times"],
        default=["table"],
        help="what to make; after tuning, the table takes the settings that it chose "
        "in place of the defaults (default: table)",
    )
    parser.add_argument(
        "--heads",
        nargs="+",
        choices=OBJECT_HEADS,
        default=list(OBJECT_HEADS),
        help="those to train; leads are the first's (default: all)",
    )
    parser.add_argument(
        "--seeds",
        type=positive_int,
        metavar="N",
        help=f"runs of each head in the table, from --seed on (default: {_SEEDS})",
    )
    parser.add_argument(
        "--tuning-epochs",
        type=positive_int,
        metavar="N",
        help=f"of each of a head's four trials (default: {_TUNING_EPOCHS})",
    )
    add_image_flags(parser)
    add_run_flags(parser, out="runs/several-objects-study")
    add_setting_flags(parser, OBJECTS, _EACH_HEADS_OWN)


def run(flags: argparse.Namespace) -> None:
    from keras_caps.experiments import InputError
    from keras_caps.experiments.objects.study import ObjectsStudy, best_settings

    for name, part in {
        "seeds": "table",
        "epochs": "table",
        "tuning_epochs": "tuning",
    }.items():
        if getattr(flags, name) and part not in flags.parts:
            flag = name.replace("_", "-")
            raise InputError(f"--{flag} has no use without {part} in --parts.")
    shared = given(flags, OBJECTS, _EACH_HEADS_OWN)
    study = ObjectsStudy(load_images(flags), flags.out, shared, flags.overwrite)
    heads: dict[str, dict] = {head: {} for head in flags.heads}
    if "tuning" in flags.parts:
        tuning = study.tune(list(heads), flags.tuning_epochs or _TUNING_EPOCHS)
        heads = best_settings(tuning)
        for head, chosen in heads.items():
            print(f"{head}: {', '.join(f'{k} {v}' for k, v in chosen.items())}")
    if "table" in flags.parts:
        seeds = range(flags.seed, flags.seed + (flags.seeds or _SEEDS))
        table = study.table(heads, seeds)
        for measure, rows in table.groupby("measure", sort=False):
            shown = rows.pivot_table("right", "scene", "head", sort=False)
            print(f"\n{measure}\n{shown.to_string(float_format='{:.1%}'.format)}")
        print(f"\nThe paired intervals are in {flags.out / 'table.csv'}.")
    if "times" in flags.parts:
        times = study.times(list(heads))
        print(f"\nMilliseconds a scene\n{times.round(2).to_string(index=False)}")
