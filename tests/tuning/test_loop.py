import keras
import numpy as np
import pytest

import keras_demon
from tuning.loop import Loop, Snapshot

pytestmark = pytest.mark.every_backend

rng = np.random.default_rng(0)
X = rng.normal(size=(50, 4))
Y = rng.normal(size=(50, 1))


def network(optimizer, **compile_arguments):
    keras.utils.set_random_seed(1)
    layers = [
        keras.layers.Dense(5),
        keras.layers.BatchNormalization(),
        keras.layers.Dropout(0.3, seed=2),
    ]
    model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(1)])
    model.compile(optimizer, "mse", metrics=["mae"], **compile_arguments)
    return model


def test_it_trains_and_evaluates_as_fit_does():
    weights = rng.uniform(size=50)
    stock = network(keras.optimizers.SGD(0.05, momentum=0.9))
    fit = stock.fit(X, Y, sample_weight=weights, batch_size=16, epochs=3, shuffle=False, verbose=0)
    ours = network(keras_demon.SGD(0.05, momentum=0.9))
    *_, history = Loop(ours, (X, Y, weights), 16, shuffle=False).train(3, seed=0)
    assert history.step == 12
    for name in ("loss", "mae"):
        np.testing.assert_allclose(history.curves[name], fit.history[name], rtol=1e-4)
    for mine, theirs in zip(ours.get_weights(), stock.get_weights(), strict=True):
        np.testing.assert_allclose(mine, theirs, atol=1e-5)
    expected = stock.evaluate(X, Y, batch_size=16, verbose=0, return_dict=True)
    assert Loop(ours, (X, Y), 16, training=False).evaluate() == pytest.approx(expected, rel=1e-4)


def test_shuffling_visits_each_example_once_in_an_order_that_the_seed_fixes():
    model = keras.Sequential([keras.Input((50,)), keras.layers.Dense(1, use_bias=False)])
    model.compile(keras.optimizers.SGD(1.0, momentum=0.5), lambda y, out: out)
    loop = Loop(model, (np.eye(50), Y), 10)

    def moves(seed):
        for variable in (*model.variables, *model.optimizer.momentums):
            variable.assign(np.zeros(variable.shape))
        list(loop.train(1, seed))
        return -model.get_weights()[0].ravel() * 10

    # An example's weight moves by 1 + 1/2 + ..., a term for each batch from its own on.
    assert sorted(moves(0)) == pytest.approx(np.repeat([1, 1.5, 1.75, 1.875, 1.9375], 10))
    assert list(moves(0)) == list(moves(0)) != list(moves(1))


def test_a_run_goes_on_from_a_saved_pause_within_an_epoch(tmp_path):
    model = network(keras_demon.DemonAdam(1e-2, total_steps=8))
    loop = Loop(model, (X, Y), 16)
    state = [*model.variables, *model.metrics_variables, *model.optimizer.variables]
    for unbroken in loop.train(2, seed=3, pauses=[6]):
        if unbroken.step == 6:
            Snapshot.take(state, unbroken).save(tmp_path / "pause.npz")
    *_, resumed = loop.train(
        2, seed=3, history=Snapshot.load(tmp_path / "pause.npz").restore(state)
    )
    assert resumed.curves == unbroken.curves


def test_divergence_stops_it():
    *_, history = Loop(network(keras_demon.SGD(1e12)), (X, Y), 16).train(1000, seed=0)
    assert history.diverged
    assert history.step <= 8
