"""Gives each hypermodel's tuner a `MirroredStrategy`: `FOLDER`, in a fresh process."""

from tests import virtual_devices  # noqa: F401  (before Keras starts)

# isort: split
import sys

import keras
import keras_tuner
import tensorflow as tf

from tests.tuning.test_hypermodels import TASKS, make_tuner

strategy, replicas = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), []


class Counter(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        replicas.append(self.model.distribute_strategy.num_replicas_in_sync)


for name, make in TASKS.items():
    tuner = make_tuner(
        keras_tuner.RandomSearch,
        make(),
        sys.argv[1],
        max_trials=1,
        executions_per_trial=2,
        project_name=name,
        distribution_strategy=strategy,
    )
    tuner.search(callbacks=[Counter()], verbose=0)
    (trial,) = tuner.oracle.trials.values()
    assert trial.status == "COMPLETED", trial.message
    assert tuner.get_best_models()
assert replicas == [2] * 6
