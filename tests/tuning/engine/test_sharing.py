"""Shared programs and prefixes save work, and change no result."""

import keras
import numpy as np
import pytest

import keras_demon
import tuning
from tests.tuning.support import (
    BACKEND,
    DROPOUT_SEED,
    FIT,
    X,
    Y,
    builder,
    by_stock_fit,
    dataset,
    network,
    runs_of,
)
from tuning.engine.prefixes import Course

pytestmark = pytest.mark.every_backend

IN_ORDER = FIT | {"shuffle": False}
PROGRAMS = 0 if BACKEND == "torch" else 1


def assert_equals_a_plain_fit(build, run, *data, **fit):
    for name, curve in by_stock_fit(build, run, *data, **fit).items():
        np.testing.assert_allclose(run.curves[name], curve, rtol=1e-4, err_msg=name)


def test_trials_share_programs_and_equal_plain_fits(make, compiled):
    def build(hp):
        dropout = keras.layers.Dropout(hp.Choice("dropout", [0.1, 0.5]), seed=DROPOUT_SEED)
        return network(tuning.demon_space(hp, learning_rate=[1e-3, 1e-2], momentum=0.9), dropout)

    tuner = make(build, objective="val_mae", executions_per_trial=2)
    tuner.search(X, Y, **IN_ORDER)
    runs = runs_of(tuner)
    # A training step for each dropout rate, and one test step.
    assert (len(runs), len(compiled)) == (8, 3 * PROGRAMS)
    assert_equals_a_plain_fit(build, runs[-1], X, Y, **IN_ORDER)
    assert runs[-1].optimizer["config"]["learning_rate"] == 1e-2
    assert runs[-1].curves["momentum"] == pytest.approx([45 / 53, 9 / 17])  # Steps 3 and 7 of 8.


def test_a_stream_a_stock_optimizer_and_a_users_callback_share_one_too(make, compiled):
    def build(hp):
        return network(keras.optimizers.Adam(hp.Choice("rate", [0.01, 1e30, 0.02])))

    def data():
        return {"x": dataset().batch(16), "validation_data": dataset().batch(32), "shuffle": False}

    tuner = make(build)
    tuner.search(**data(), epochs=2, verbose=0, callbacks=[keras.callbacks.LambdaCallback()])
    runs = runs_of(tuner)
    assert (len(compiled), runs[1].status) == (2 * PROGRAMS, "diverged")
    assert_equals_a_plain_fit(build, runs[2], **data(), epochs=2, verbose=0)


def test_a_callback_may_change_the_model_before_its_trace(make):
    def build(hp):
        dropout = keras.layers.Dropout(0.1, seed=1)
        dropout.wanted = hp.Choice("rate", [0.2, 0.8])
        return network("sgd", dropout)

    class Sets(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.model.layers[1].rate = self.model.layers[1].wanted

    tuner = make(build)
    tuner.search(X, Y, **IN_ORDER, callbacks=[Sets()])
    assert_equals_a_plain_fit(build, runs_of(tuner)[1], X, Y, **IN_ORDER, callbacks=[Sets()])


def test_a_base_made_outside_build_is_not_written_over(make):
    bases = [keras.layers.Dense(4, trainable=False, name="base") for _ in range(2)]
    for base in bases:
        base.build((None, 4))
    before = [base.get_weights()[0] for base in bases]

    def build(hp):
        return network(keras_demon.DemonSGD(), bases[hp.Choice("base", [0, 1])])

    tuner = make(build)
    tuner.search(X, Y, **IN_ORDER)
    np.testing.assert_array_equal([base.get_weights()[0] for base in bases], before)
    assert_equals_a_plain_fit(build, runs_of(tuner)[1], X, Y, **IN_ORDER)


def test_a_variable_outside_the_model_may_be_tuned(make):
    def build(hp):
        weight = keras.Variable(hp.Choice("weight", [1.0, 3.0]), trainable=False)
        return network(keras.optimizers.SGD(0.0), loss=lambda y, out: weight * (y - out) ** 2)

    tuner = make(build)
    tuner.search(X, Y, **FIT)
    low, high = (trial.score for trial in tuner.oracle.get_best_trials(2))
    assert high == pytest.approx(3 * low)


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize("source", ["keras", "step", "initializer"])
def test_random_numbers_from_outside_a_seed_generator_repeat(make, source):
    import tensorflow as tf

    def build(hp):
        draw = keras.random.normal if source == "keras" else tf.random.normal
        layer = keras.layers.Lambda(lambda x: x + draw((4,)), output_shape=(4,))
        if source == "initializer":
            layer = keras.layers.Dense(4, kernel_initializer=lambda shape, dtype: draw(shape))
        return network(keras_demon.DemonSGD(0.01 + 0 * hp.Int("copy", 0, 2)), layer)

    tuner = make(build)
    tuner.search(X, Y, **FIT)
    one, *others = runs_of(tuner)
    assert [one.curves] * 2 == [each.curves for each in others]


@pytest.mark.backend("tensorflow")
def test_programs_past_the_xla_ration_are_still_shared(make, compiled, monkeypatch):
    monkeypatch.setattr("tuning.loop.on_tensorflow.MAX_XLA_PROGRAMS", 0)
    tuner = make(builder([0.01, 0.02]))
    tuner.search(X, Y, **IN_ORDER)
    assert (len(compiled), compiled[0].optimizer.jit_compile) == (2, False)
    assert_equals_a_plain_fit(builder([0.01, 0.02]), runs_of(tuner)[1], X, Y, **IN_ORDER)


def test_a_users_trials_share_their_prefixes(make, trained):
    def build(delays):
        space = {"learning_rate": 0.01, "momentum": 0.9, "delay": delays}
        return lambda hp: network(tuning.demon_space(hp, **space), keras.layers.Dropout(0.2))

    fit = FIT | {"epochs": 5}  # 20 steps, so that the forks lie within epochs.
    together = make(build([0.75, 0.5, 0.9]))
    together.search(X, Y, **fit)
    assert [each.steps_taken for each in trained] == [20, 10, 4]
    for run in runs_of(together)[1:]:
        alone = make(build([run.settings["delay"]]), project_name=str(run.settings["delay"]))
        alone.search(X, Y, **fit)
        for name, curve in runs_of(alone)[0].curves.items():
            np.testing.assert_allclose(run.curves[name], curve, rtol=1e-5, err_msg=name)


def test_courses_share_the_steps_before_any_value_differs():
    def course(*rates, family="a"):
        return Course(family, {"learning_rate": np.array(rates), "betas": np.ones((len(rates), 2))})

    assert course(1, 1, 2, 3).shared_steps(course(1, 1, 2, 4, 5)) == 3
    assert course(1, 1).shared_steps(course(1, 1, 1)) == 2
    assert course(1, 1).shared_steps(course(1, 1, family="b")) == 0
    assert course(1, 1, 1, 1, 1, 2, 3, 4).likely_forks() == {2, 4, 5}
