"""Problems small enough to train in a moment, written as a user would write their own."""

import os
import signal
from dataclasses import replace

import numpy as np

import model_zoo
from model_zoo import scoring


def data(data_dir):
    rng = np.random.default_rng(int((data_dir / "seed").read_text()) if data_dir else 0)
    x = rng.normal(size=(170, 6)).astype("float32")
    y = np.tanh(x[:, :1] - x[:, 1:2] * x[:, 2:3])
    return model_zoo.Splits(train=(x[:130], y[:130]), test=(x[130:], y[130:]))


def network(dropout):
    def build(splits, batch_size):
        import keras

        hidden = keras.layers.Dense(8, "tanh", kernel_regularizer=keras.regularizers.L2(1e-3))
        layers = [hidden, keras.layers.Dropout(dropout), keras.layers.Dense(1)]
        return keras.Sequential([keras.Input((6,)), *layers])

    return build


evaluations = 0


def score(model, split):
    """The mean squared error. A test can have the process killed at its nth evaluation."""
    global evaluations
    evaluations += 1
    if str(evaluations) == os.environ.get("TOY_DIES_AT"):
        os.kill(os.getpid(), signal.SIGKILL)
    return np.mean((scoring.per_example(model, split) - split[1]) ** 2)


noisy = model_zoo.Problem(
    name="noisy",
    parameters=65,
    batch_size=16,
    epochs=(4,),
    metric="mse",
    data=data,
    model=network(0.2),
    loss="mse",
    score=score,
)
plain = replace(noisy, name="plain", model=network(0.0))
