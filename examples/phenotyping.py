"""Trains a capsule network to diagnose from ICU time series.

python examples/phenotyping.py                           # a simulated cohort
python examples/phenotyping.py --data MIMIC_FOLDER
python examples/phenotyping.py --dataset physionet2012   # open, real stays

It takes the flags of `keras-caps phenotyping`. For a plain Keras model with `compile`
and `fit`, see `quickstart.py`.
"""

from typing import Any

import keras_caps_cli

with keras_caps_cli.job("phenotyping") as flags:
    # These are imported here so that --help answers before TensorFlow loads.
    import keras_caps
    from keras_caps.experiments import train_phenotyping

    # Load the data. Raw files become hourly series and labels, which are built once.
    cohort = keras_caps_cli.load_cohort(flags)

    # Build the capsules. Convolutions over the hours give them each stay's features.
    def capsules(
        features: Any, routing: Any, *, primary: tuple, sizes: dict, dropout: float
    ) -> Any:
        """From the features to a logit for each label. Change it to try your own."""
        x = keras_caps.PrimaryCapsule(*primary, as_published=True)(features)
        # `sizes` names the routing layers. The last has a capsule for each label.
        for name, count in sizes.items():
            if dropout:
                x = keras_caps.CapsuleDropout(dropout)(x)
            # The keywords come from the flags: the poses' size, and a schedule for eta.
            x = keras_caps.SpectralCapsule(count, name=name, **routing.keywords)(x)
        return keras_caps.CapsuleActivation(logits=True)(x)

    settings = keras_caps_cli.settings(flags)
    if flags.model == "spectral":  # The library builds any other --model itself.
        settings["head"] = capsules

    # Compile, fit and evaluate. The best epoch on validation data is saved in --out.
    result = train_phenotyping(cohort, flags.out, **settings)
    print(result)
