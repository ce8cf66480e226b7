"""Trains a capsule network to diagnose from ICU time series.

python examples/phenotyping.py                           # a simulated cohort
python examples/phenotyping.py --data MIMIC_FOLDER
python examples/phenotyping.py --dataset physionet2012   # open, real stays
"""

from typing import Any

import keras_caps_cli
from keras_caps_cli.cohorts import load_cohort
from keras_caps_cli.jobs.phenotyping import settings

with keras_caps_cli.job("phenotyping") as flags:
    # Imported here, so that --help answers before TensorFlow loads.
    import keras_caps
    from keras_caps.experiments import train_phenotyping

    def capsules(
        features: Any, routing: Any, *, primary: tuple, sizes: dict, dropout: float
    ) -> Any:
        """The network's capsules, written out. Change them here to try your own."""
        # Convolutions over the hours have made one vector of features for each stay.
        x = keras_caps.PrimaryCapsule(*primary, as_published=True)(features)

        # `routing` is keras_caps.SpectralCapsule, or --model, with the flags' settings.
        # The last layer has a capsule for each label, whose name gives access to poses.
        for name, count in sizes.items():
            if dropout:
                x = keras_caps.CapsuleDropout(dropout)(x)
            x = routing(count, name=name)(x)
        return keras_caps.CapsuleActivation(logits=True)(x)

    chosen = settings(flags)
    if flags.model in keras_caps.layers.ROUTINGS:  # the baselines have no capsules
        chosen["head"] = capsules

    # Load: raw files become hourly series and labels, built once and then reused.
    cohort = load_cohort(flags)

    # Build and fit: the best epoch on validation data is saved in --out.
    result = train_phenotyping(cohort, flags.out, **chosen)

    # Report: `result.model` predicts from unprocessed series.
    print(result)
