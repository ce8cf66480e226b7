"""Searches a capsule network's settings with KerasTuner.

python examples/tune.py                                   # a simulated cohort
python examples/tune.py --dataset physionet2012 --tuner bayesian --max-trials 30
python examples/tune.py --task shapes --tuner hyperband --workers 2
"""

from typing import Any

import keras_caps_cli
from keras_caps_cli.jobs.tune import make_hypermodel, settings

with keras_caps_cli.job("tune") as flags:
    # Imported here, so that --help answers before TensorFlow loads.
    import keras_caps
    from keras_caps.tuning.search import search

    def capsules(
        x: Any, routing: Any, primary: tuple, sizes: dict, dropout: float
    ) -> Any:
        """The capsules of a phenotyping trial. Change them here to search your own."""
        # The tuner draws the number and size of the primary capsules, the dropout, and
        # `routing`: one of the routing layers, with a transform and its own settings.
        count, dim = primary
        x = keras_caps.PrimaryCapsule(count, dim, as_published=True)(x)
        for name, parents in sizes.items():
            x = keras_caps.CapsuleDropout(dropout)(x) if dropout else x
            x = routing(parents, name=name)(x)
        return keras_caps.CapsuleActivation(logits=True)(x)

    # Load and build: a `keras_tuner.HyperModel` that holds the task's data. The other
    # tasks search the networks that shapes.py and image_classification.py write out.
    hypermodel, data = make_hypermodel(flags, head=capsules)

    # Fit each trial, test the winner once, and report.
    print(search(hypermodel, flags.out, data=data, **settings(flags)))
