"""Small models and data, and plain Keras as the oracle for a search."""

import keras
import keras_tuner
import numpy as np

import keras_demon
import tuning
from tuning import results

BACKEND = keras.backend.backend()
X = np.random.default_rng(0).normal(size=(80, 4)).astype("float32")
Y = X[:, :1] - 2 * X[:, 1:2]
HELD_OUT = X[64:], Y[64:]
FIT = {"epochs": 2, "batch_size": 16, "validation_split": 0.2, "verbose": 0}
# Unseeded on torch, dropout draws from a stream that `fit` and our loop seed differently.
DROPOUT_SEED = 1 if BACKEND == "torch" else None


def network(optimizer, *middle, loss="mse", **options):
    layers = [keras.Input((4,)), keras.layers.Dense(4), *middle, keras.layers.Dense(1)]
    model = keras.Sequential(layers)
    model.compile(optimizer, loss, **{"metrics": ["mae"]} | options)
    return model


def builder(rates, **space):
    return lambda hp: network(
        tuning.demon_space(hp, "demon-sgd", learning_rate=rates, **{"momentum": 0.5} | space)
    )


def runs_of(tuner):
    return results.read(tuner.folder).runs


def best_score(tuner):
    return tuner.oracle.get_best_trials()[0].score


def by_stock_fit(build, run, *data, callbacks=(), **fit):
    """The history of the run's model under Keras's own `fit`."""
    hp = keras_tuner.HyperParameters()
    hp.values = dict(run.settings)
    keras.utils.set_random_seed(run.seed)
    model = build(hp)
    horizon = [keras_demon.FitHorizon()] * bool(keras_demon.optimizers_of(model))
    return model.fit(*data, callbacks=[*horizon, *callbacks], **fit).history


class Batches(keras.utils.PyDataset):
    def __init__(self, x=X[:64], y=Y[:64], size=16):
        super().__init__()
        self.x, self.y, self.size = x, y, size

    def __len__(self):
        return -(-len(self.x) // self.size)

    def __getitem__(self, index):
        rows = slice(index * self.size, (index + 1) * self.size)
        return self.x[rows], self.y[rows]


def dataset(x=X[:64], y=Y[:64]):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices((x, y))


def loader(x=X[:64], y=Y[:64], **options):
    import torch

    pairs = torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y))
    return torch.utils.data.DataLoader(pairs, batch_size=16, **options)


def forever(x=X[:64], y=Y[:64]):
    while True:
        yield from Batches(x, y)
