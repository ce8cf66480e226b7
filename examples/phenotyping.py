"""Trains a capsule network to diagnose from ICU time series.

python examples/phenotyping.py                           # a simulated cohort
python examples/phenotyping.py --data MIMIC_FOLDER
python examples/phenotyping.py --dataset physionet2012   # open, real stays
"""

import keras_caps_cli
from keras_caps_cli.cohorts import load_cohort
from keras_caps_cli.jobs.phenotyping import settings

with keras_caps_cli.job("phenotyping") as flags:
    # Imported here, so that --help answers before TensorFlow loads.
    from keras_caps.experiments import train_phenotyping

    # Load: raw files become hourly series and labels, built once and then reused.
    cohort = load_cohort(flags)

    # Build and fit: the best epoch on validation data is saved in --out.
    result = train_phenotyping(cohort, flags.out, **settings(flags))

    # Report: `result.model` predicts from unprocessed series.
    print(result)
