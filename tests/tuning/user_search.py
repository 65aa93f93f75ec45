"""A user's search script: `python user_search.py DIRECTORY`. It can have itself killed."""

import os
import signal
import sys

import keras
import numpy as np

import tuning

rng = np.random.default_rng(0)
X = rng.normal(size=(60, 4)).astype("float32")
Y = np.tanh(X[:, :1] * X[:, 1:2])


class Doubled(keras.layers.Layer):
    def call(self, x):
        return 2 * keras.ops.tanh(x)


def build(hp):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4), Doubled()])
    if hp.Boolean("dropout"):
        with hp.conditional_scope("dropout", [True]):
            model.add(keras.layers.Dropout(hp.Choice("rate", [0.1, 0.4])))
    model.add(keras.layers.Dense(1))
    optimizer = tuning.demon_space(hp, "demon-sgd", learning_rate=[0.01, 0.1], momentum=0.9)
    model.compile(optimizer, "mse")
    return model


class Mortal(tuning.Tuner):
    ended = 0

    def on_trial_end(self, trial):
        self.ended += 1
        if str(self.ended) == os.environ.get("DIES_AT"):
            os.kill(os.getpid(), signal.SIGKILL)
        super().on_trial_end(trial)


def search(directory):
    tuner = Mortal(build, directory=directory, project_name="search")
    tuner.search(X, Y, epochs=2, validation_split=0.2)
    return tuner


if __name__ == "__main__":
    search(sys.argv[1])
