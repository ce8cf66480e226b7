"""Trains a capsule network on scikit-learn's handwritten digits, in a few seconds.

python examples/quickstart.py
"""

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_caps

# Load 1,797 images of 8x8 pixels, which come with scikit-learn.
pixels, digits = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(pixels / 16, digits, random_state=0)

# Build the model. Between capsule layers, the data is a pair: (pose, activation).
keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input((64,))])
model.add(keras.layers.Dense(128, activation="relu"))
model.add(keras_caps.PrimaryCapsule(16, 8))  # 16 capsules with poses of 8 numbers
model.add(keras_caps.SpectralCapsule(10, 16))  # one capsule for each digit
model.add(keras_caps.CapsuleActivation())  # each capsule's activation is its score

# Compile and fit, as for any Keras model.
model.compile(
    optimizer="adam",
    loss=keras_caps.losses.MarginLoss(),
    metrics=["sparse_categorical_accuracy"],
)
model.fit(x_train, y_train, epochs=15, verbose=2)

# Evaluate on the images that were held out.
_, accuracy = model.evaluate(x_test, y_test, verbose=0)
print(f"Test accuracy: {accuracy:.1%}, on the {model.layers[2].path_taken} path.")
