"""Searches the settings of your own capsule model, with a stock KerasTuner tuner.

python examples/tune.py
python examples/tune.py --max-trials 20 --out runs/longer-search

To search the library's own networks, use `keras-caps tune`.
"""

import argparse

import keras
import keras_tuner
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_caps
from keras_caps.tuning import searchable_routing

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--max-trials", type=int, default=6)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--out", default="runs/tune-digits", help="a search there resumes")
flags = parser.parse_args()

# Load scikit-learn's digits. Trials are scored on the validation images.
pixels, digits = load_digits(return_X_y=True)
x_rest, x_test, y_rest, y_test = train_test_split(pixels / 16, digits, random_state=0)
x_train, x_val, y_train, y_val = train_test_split(x_rest, y_rest, random_state=0)


# Build and compile one trial's model from its hyperparameters.
def build(hp: keras_tuner.HyperParameters) -> keras.Model:
    model = keras.Sequential([keras.Input((64,))])
    model.add(keras_caps.PrimaryCapsule(hp.Choice("capsules", [8, 16, 32]), 8))
    # The tuner chooses the routing algorithm, and the settings of that algorithm.
    model.add(searchable_routing(hp, 10, 16))
    model.add(keras_caps.CapsuleActivation())
    model.compile(
        keras.optimizers.Adam(hp.Float("learning_rate", 1e-3, 2e-2, sampling="log")),
        keras_caps.losses.MarginLoss(),
        metrics=[keras.metrics.SparseCategoricalAccuracy("accuracy")],
    )
    return model


# Fit each trial.
tuner = keras_tuner.RandomSearch(
    build,
    "val_accuracy",
    flags.max_trials,
    seed=0,
    directory=flags.out,
    project_name="digits",
)
tuner.search(
    x_train, y_train, epochs=flags.epochs, validation_data=(x_val, y_val), verbose=0
)

# Evaluate only the winner on the test images.
_, accuracy = tuner.get_best_models()[0].evaluate(x_test, y_test, verbose=0)
print(
    f"Test accuracy: {accuracy:.1%}, with {tuner.get_best_hyperparameters()[0].values}"
)
