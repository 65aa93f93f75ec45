"""The loop gives what Keras's `fit` gives."""

import keras
import numpy as np
import pandas as pd
import pytest

import keras_demon
from tests.tuning.support import (
    BACKEND,
    HELD_OUT,
    Batches,
    X,
    Y,
    by_stock_fit,
    dataset,
    forever,
    loader,
    network,
    runs_of,
)
from tuning.loop.epochs import Loop
from tuning.loop.feeds import Arrays

pytestmark = pytest.mark.every_backend

CLASSES = (Y[:, 0] > 0).astype("int64")
WEIGHTS = np.linspace(0.5, 2, 80)

SCRIPTS = {
    "arrays with a short last batch": lambda: {
        "x": X.astype("float64"),
        "y": Y,
        "sample_weight": WEIGHTS,
        "batch_size": 28,
        "validation_split": 0.2,
    },
    "data frames and class weights": lambda: {
        "x": pd.DataFrame(X[:64]),
        "y": CLASSES[:64],
        "class_weight": {0: 1.0, 1: 3.0},
        "validation_data": (pd.DataFrame(X[64:]), pd.Series(CLASSES[64:])),
    },
    "arrays in part of a pass": lambda: {"x": X, "y": Y, "batch_size": 20, "steps_per_epoch": 2},
    "tf.data of unknown length": lambda: {
        "x": dataset().filter(lambda x, y: y[0] < 99).batch(16),
        "validation_data": dataset(*HELD_OUT).batch(16),
    },
    "tf.data that repeats, with class weights": lambda: {
        "x": dataset(X, CLASSES).batch(16).repeat(),
        "class_weight": {0: 1.0, 1: 3.0},
        "steps_per_epoch": 3,
        "validation_data": dataset(X, CLASSES).batch(16).repeat(),
        "validation_steps": 2,
        "validation_freq": 3,
    },
    "PyDataset": lambda: {"x": Batches(), "validation_data": Batches(*HELD_OUT)},
    "generator": lambda: {"x": forever(), "steps_per_epoch": 3, "initial_epoch": 1},
}
if BACKEND == "torch":
    SCRIPTS["DataLoader"] = lambda: {"x": loader(), "validation_data": loader(*HELD_OUT)}


@pytest.mark.filterwarnings("ignore:Your input ran out")
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_trial_equals_a_plain_fit(make, trained, script):
    def build(hp):
        middle = keras.layers.BatchNormalization(), keras.layers.Dropout(0.3, seed=2)
        return network(keras.optimizers.SGD(0.05, momentum=0.5), *middle)

    common = {"epochs": 3, "shuffle": False, "verbose": 0}
    tuner = make(build, objective="loss")
    tuner.search(**SCRIPTS[script](), **common)
    (run,) = runs_of(tuner)
    assert isinstance(trained[0].loop, Loop)
    for name, curve in by_stock_fit(build, run, **SCRIPTS[script](), **common).items():
        np.testing.assert_allclose(run.curves[name], curve, rtol=1e-4, err_msg=name)
    assert run.steps == trained[0].steps_taken == int(trained[0].model.optimizer.iterations)


def test_callbacks_get_the_hooks_that_fit_gives(make):
    heard = []

    def listener():
        names = [name for name in dir(keras.callbacks.Callback) if name.startswith("on_t")]
        names += ["on_epoch_begin", "on_epoch_end"]

        def hook(name):
            return lambda self, *given, logs=None: heard.append(
                (name, *[sorted(x) if isinstance(x, dict) else x for x in (*given, logs or {})])
            )

        return type("Listener", (keras.callbacks.Callback,), {x: hook(x) for x in names})()

    fit = {"epochs": 2, "batch_size": 32, "validation_split": 0.2, "verbose": 0}
    make(lambda hp: network("sgd")).search(X, Y, **fit, callbacks=[listener()])
    ours = heard.copy()
    heard.clear()
    network("sgd").fit(X, Y, **fit, callbacks=[listener()])
    assert ours == heard


def test_shuffling_visits_each_example_once_in_an_order_that_the_seed_fixes():
    model = keras.Sequential([keras.Input((50,)), keras.layers.Dense(1, use_bias=False)])
    model.compile(keras.optimizers.SGD(1.0, momentum=0.5), lambda y, out: out)
    loop = Loop(model, Arrays((np.eye(50), Y[:50]), 10, shuffle=True))
    loop.steps(training=True)

    def moves(seed):
        for variable in (*model.variables, *model.optimizer.momentums):
            variable.assign(np.zeros(variable.shape))
        loop.fit(1, seed=seed)
        return -model.get_weights()[0].ravel() * 10

    # An example's weight moves by 1 + 1/2 + ..., a term for each batch from its own on.
    assert sorted(moves(0)) == pytest.approx(np.repeat([1, 1.5, 1.75, 1.875, 1.9375], 10))
    assert list(moves(0)) == list(moves(0)) != list(moves(1))


def test_a_models_own_metrics_are_logged(make):
    class Own(keras.Model):
        def compute_metrics(self, x, y, y_pred, sample_weight=None):
            return super().compute_metrics(x, y, y_pred) | {"mean": keras.ops.mean(y_pred)}

    def build(hp):
        inputs = keras.Input((4,))
        model = Own(inputs, keras.layers.Dense(1)(inputs))
        model.compile(keras_demon.DemonSGD(0.05), "mse")
        return model

    fit = {"epochs": 2, "shuffle": False, "validation_split": 0.2, "verbose": 0}
    tuner = make(build)
    tuner.search(X, Y, **fit)
    (run,) = runs_of(tuner)
    expected = by_stock_fit(build, run, X, Y, **fit)
    assert run.curves["val_mean"] == pytest.approx(expected["val_mean"], rel=1e-4)


@pytest.mark.backend("tensorflow")
def test_a_step_with_two_optimizers_shares_a_program_and_keeps_both_horizons(make, compiled):
    import tensorflow as tf

    class Pair(keras.Model):
        def __init__(self, rate):
            super().__init__()
            self.parts = [keras.layers.Dense(1), keras.layers.Dense(1)]
            self.first, self.second = keras_demon.DemonSGD(rate), keras_demon.DemonAdam(0.01)

        def train_step(self, data):
            for part, optimizer in ((0, self.first), (0, self.first), (1, self.second)):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean((self.parts[part](data[0]) - data[1]) ** 2)
                weights = self.parts[part].trainable_weights
                optimizer.apply(tape.gradient(loss, weights), weights)
            return {"loss": loss, "first": tf.reduce_mean(self.parts[0].kernel)}

    def build(hp):
        model = Pair(hp.Choice("rate", [0.01, 0.03]))
        model.compile()
        return model

    fit = {"epochs": 2, "batch_size": 8, "shuffle": False, "verbose": 0}
    tuner = make(build, objective="loss")
    tuner.search(X, Y, **fit)
    run = runs_of(tuner)[1]
    assert len(compiled) == 1
    for name, curve in by_stock_fit(build, run, X, Y, **fit).items():
        np.testing.assert_allclose(run.curves[name], curve, rtol=1e-4)


@pytest.mark.backend("tensorflow", "jax")
def test_what_the_loop_cannot_run_goes_to_keras_with_one_line(make, trained, capsys):
    def build(hp):
        optimizer = keras_demon.DemonSGD(hp.Choice("rate", [0.01, 0.02]))
        return network(optimizer, jit_compile=False, run_eagerly=True, steps_per_execution=3)

    fit = {"epochs": 2, "batch_size": 16, "shuffle": False, "validation_split": 0.2}
    tuner = make(build)
    tuner.search(X, Y, **fit)
    run = runs_of(tuner)[1]
    assert capsys.readouterr().out.count("Keras's own loop trains") == 1
    assert (run.steps, run.unchecked) == (8, ["the model's code"])
    expected = by_stock_fit(build, run, X, Y, **fit, verbose=0)["val_loss"]
    assert run.curves["val_loss"] == pytest.approx(expected, rel=1e-4)
