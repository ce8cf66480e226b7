"""Builds a dataset, and prints its account and where it lies.

Training does this by itself. Run it first to check your files, and what the build
made of them.
"""

import argparse

from keras_caps_cli.cohorts import DATASETS, add_cohort_flags, prepare_builder


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_cohort_flags(parser, datasets=(*DATASETS, "shapes"))


def run(flags: argparse.Namespace) -> None:
    import tfds_builders

    if flags.dataset == "shapes":
        if any(
            [flags.data, flags.resources, flags.stays, flags.config, flags.encoding]
        ):
            raise tfds_builders.DataError(
                "shapes is generated, and takes no --data, --resources, --config, "
                "--encoding or --stays."
            )
        from tfds_builders import shapes

        builder = shapes.prepare()
        for name, split in builder.info.splits.items():
            print(f"{name}: {split.num_examples:,} images")
    else:
        builder = prepare_builder(flags)
        # A new build has just printed its account.
        if builder.was_reused:
            print(tfds_builders.format_account(builder.info.metadata["account"]) + "\n")
    print(f"The dataset is in {builder.data_dir}")
