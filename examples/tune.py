"""Searches a capsule network's settings with KerasTuner.

python examples/tune.py                                   # a simulated cohort
python examples/tune.py --dataset physionet2012 --tuner bayesian --max-trials 30
python examples/tune.py --task shapes --tuner hyperband --workers 2
"""

import keras_caps_cli
from keras_caps_cli.jobs.tune import make_hypermodel, settings

with keras_caps_cli.job("tune") as flags:
    # Imported here, so that --help answers before TensorFlow loads.
    from keras_caps.tuning.search import search

    # Load and build: a `keras_tuner.HyperModel` that holds the task's data.
    hypermodel, data = make_hypermodel(flags)

    # Fit each trial, test the winner once, and report.
    print(search(hypermodel, flags.out, data=data, **settings(flags)))
