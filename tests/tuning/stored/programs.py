"""The programs that wrote format-1.zip. Their runs hold a digest of this file: never edit it."""

import os

import keras
import numpy as np

import keras_demon
import model_zoo
from model_zoo import scoring

X = (np.arange(400).reshape(100, 4) * 37 % 101 / 50 - 1).astype("float32")
Y = X[:, :1] * X[:, 1:2]
FIT = {"epochs": 2, "batch_size": 16, "validation_split": 0.2, "verbose": 0}
evaluations = 0


def score(model, split):
    global evaluations
    evaluations += 1
    if str(evaluations) == os.environ.get("STOPS_AT"):
        os._exit(9)
    return np.mean((scoring.per_example(model, split) - split[1]) ** 2)


def layers():
    """Enough small weights for the optimizer to pack them."""
    return [*(keras.layers.Dense(3, "tanh") for _ in range(4)), keras.layers.Dense(1)]


problem = model_zoo.Problem(
    name="stored",
    parameters=55,
    batch_size=16,
    epochs=(6,),
    metric="mse",
    data=lambda _: model_zoo.Splits(train=(X[:80], Y[:80]), test=(X[80:], Y[80:])),
    model=lambda *_: keras.Sequential([keras.Input((4,)), *layers()]),
    loss="mse",
    score=score,
)


def build(hp):
    model = keras.Sequential(layers())
    rate = hp.Choice("rate", [0.01, 0.1])
    model.compile(
        (keras_demon.DemonSGD if hp.Boolean("demon") else keras.optimizers.SGD)(rate), "mse"
    )
    return model
