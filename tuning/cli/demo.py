"""`keras-demon demo`: one call of `compare`, on an autoencoder of digits."""

from pathlib import Path

import keras
import numpy as np
from sklearn.datasets import load_digits

import tuning
from tuning import display


def make_model() -> keras.Model:
    widths = [(64, "relu"), (8, None), (64, "relu"), (64, "sigmoid")]
    layers = [keras.layers.Dense(*each) for each in widths]
    model = keras.Sequential([keras.Input((64,)), keras.layers.Rescaling(1 / 16), *layers])
    model.add(keras.layers.Rescaling(16))  # The error is in grey levels, from 0 to 16.
    model.compile(keras.optimizers.Adam(), "mse")
    return model


def run(out: Path) -> None:
    display.say("Which optimizer for an autoencoder of scikit-learn's digits? Yours is Adam.")
    images = np.random.default_rng(0).permutation(load_digits().data.astype("float32"))
    train, validation, test = np.split(images, [1152, 1472])
    tuning.compare(
        make_model,
        train,
        train,
        epochs=30,
        batch_size=32,
        validation_data=(validation, validation),
        test_data=(test, test),
        seeds=5,
        directory=out,
    )
