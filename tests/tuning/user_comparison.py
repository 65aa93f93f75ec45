"""A user's comparison: `python user_comparison.py DIRECTORY`."""

import sys

import keras
import numpy as np

import tuning

X = np.random.default_rng(0).normal(size=(60, 4)).astype("float32")


def make_model():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.01), "mse")
    return model


def compare(directory):
    options = {"optimizers": ["demon-sgd"], "seeds": 2, "directory": directory}
    return tuning.compare(
        make_model, X, np.tanh(X[:, 0]), epochs=4, validation_split=0.2, **options
    )


if __name__ == "__main__":
    compare(sys.argv[1])
