import csv
import warnings

import keras
import numpy as np
import pytest

import keras_demon
from keras_demon import DecayOnPlateau, DemonOnPlateau, FitHorizon, LogHyperparameters, schedules
from tests.keras_demon.reference import demon
from tests.keras_demon.support import assert_close, examples, fit, small_model

pytestmark = pytest.mark.every_backend


def compiled(optimizer, **arguments):
    model = small_model()
    model.compile(optimizer, "mse", **arguments)
    return model


class Probe(keras.callbacks.Callback):
    """Records the momentum that each batch is about to use."""

    def __init__(self, optimizer):
        super().__init__()
        self.optimizer, self.seen = optimizer, []

    def on_train_batch_begin(self, batch, logs=None):
        assert self.model.built  # Which also brings JAX's variables back.
        self.seen.append(self.optimizer.momentum)


def decay(steps, total):
    return [demon(0.9, 0, 0, step / total) for step in steps]


@pytest.mark.parametrize("arguments", [{}, {"steps_per_execution": 2}])
def test_fit_horizon_equals_total_steps(arguments):
    if arguments and keras.config.backend() == "torch" and keras.__version__.startswith("3.15."):
        pytest.skip("needs Keras 3.16 on torch")
    given = compiled(keras_demon.DemonSGD(total_steps=12))
    found = compiled(keras_demon.DemonSGD(), **arguments)
    fit(given, epochs=3)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Training stopped")
        fit(found, epochs=3, callbacks=[FitHorizon()])
    assert_close(found.get_weights(), given.get_weights(), 1e-6)
    assert (found.optimizer.total_steps, found.optimizer.momentum) == (12, 0)


def test_total_steps_runs_on_across_fits_and_holds_past_the_horizon():
    model = compiled(keras_demon.DemonSGD(total_steps=6))
    probe = Probe(model.optimizer)
    for _ in range(2):
        fit(model, epochs=1, callbacks=[probe])
    assert_close(probe.seen, decay(range(8), 6))


def test_the_decay_keeps_pace_with_batches_when_loss_scaling_skips_steps():
    keras.config.set_dtype_policy("mixed_float16")
    try:
        optimizer = keras_demon.DemonSGD()
        model = compiled(optimizer)
    finally:
        keras.config.set_dtype_policy("float32")
    model.optimizer.initial_scale = 2.0**19
    probe = Probe(optimizer)
    fit(model, epochs=1, batch_size=2, callbacks=[FitHorizon(), probe])
    assert 0 < int(optimizer.iterations.numpy()) < 16
    assert_close(probe.seen[:4], decay(range(4), 16))


def test_fit_horizon_finds_optimizers_in_wrappers_and_attributes():
    head, rest, extra = (keras_demon.DemonSGD(name=name) for name in ("head", "rest", "extra"))
    routes = keras.optimizers.OptimizerMap(rest, {".*head.*": head})
    model = compiled(keras.optimizers.MultiOptimizer(routes))
    model.critic_optimizer = extra
    with pytest.warns(UserWarning, match="'extra'"):  # Which the train step never applies.
        history = fit(model, callbacks=[FitHorizon(), LogHyperparameters()]).history
    assert [optimizer.total_steps for optimizer in (head, rest, extra)] == [8, 8, 8]
    assert_close(history["head_momentum"], decay([4, 8], 8))


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (keras.optimizers.Adam, "found no keras-demon optimizer"),
        (lambda: keras_demon.DemonAdam(total_steps=9), "total_steps=9, but FitHorizon makes it 8"),
    ],
)
def test_fit_horizon_refusals(optimizer, message):
    with pytest.raises(ValueError, match=message):
        fit(compiled(optimizer()), callbacks=[FitHorizon()])


def test_a_data_set_of_unknown_length_shows_the_fix():
    model = compiled(keras_demon.DemonAdam())
    with pytest.raises(ValueError, match="steps_per_epoch"):
        model.fit((examples() for _ in range(9)), verbose=0, callbacks=[FitHorizon()])
    batches = (examples() for _ in range(9))
    model.fit(batches, steps_per_epoch=3, verbose=0, shuffle=False, callbacks=[FitHorizon()])
    assert model.optimizer.total_steps == 3


def test_a_fit_without_a_horizon_fails_and_leaves_the_model_usable():
    model = compiled(keras_demon.DemonAdam(use_ema=True), metrics=["mae"])
    with pytest.raises(ValueError, match=r"FitHorizon\(\)"):
        fit(model)
    assert_close(model.get_weights(), small_model().get_weights(), tolerance=0)
    fit(model, callbacks=[FitHorizon()])
    assert model.optimizer.beta_1 == 0


def test_an_early_stop_says_how_much_of_the_decay_ran():
    stop = keras.callbacks.EarlyStopping("loss", min_delta=9)
    with pytest.warns(UserWarning, match=r"after 25% of the schedule .*\(8 of 32 steps\)"):
        fit(compiled(keras_demon.DemonSGD()), epochs=8, callbacks=[FitHorizon(), stop])


def test_a_callback_can_set_a_constant_but_not_a_scheduled_value():
    class DropMomentum(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.optimizer.momentum = 0.3

    changed = compiled(keras_demon.SGD(0.1, 0.9))
    planned = compiled(keras_demon.SGD(0.1, schedules.Join([0.9, 0.3], [0.5]), total_steps=8))
    fit(changed, callbacks=[DropMomentum()])
    fit(planned)
    assert_close(changed.get_weights(), planned.get_weights(), 1e-6)
    with pytest.raises(TypeError, match="`momentum` follows the schedule Demon"):
        fit(compiled(keras_demon.DemonSGD(total_steps=8)), callbacks=[DropMomentum()])
    with pytest.raises(ValueError, match=r"built with momentum=0\.0"):
        fit(compiled(keras_demon.SGD(0.1)), callbacks=[DropMomentum()])


@pytest.mark.parametrize(
    "callback",
    [
        lambda: keras.callbacks.LearningRateScheduler(lambda epoch: [0.1, 0.1, 0.05][epoch]),
        lambda: keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=9),
    ],
)
def test_kerass_rate_callbacks_work_beside_the_decay(callback):
    driven = compiled(keras_demon.DemonSGD(0.1))
    planned = compiled(keras_demon.DemonSGD(schedules.Join([0.1, 0.05], [2 / 3]), total_steps=12))
    fit(driven, epochs=3, callbacks=[FitHorizon(), callback()])
    fit(planned, epochs=3)
    assert_close(driven.get_weights(), planned.get_weights(), 1e-6)


def test_values_reach_history_csv_and_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    loggers = [
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.TensorBoard(tmp_path, write_graph=False),
    ]
    model = compiled(keras_demon.DemonAdam(2e-4))
    history = fit(model, callbacks=[FitHorizon(), LogHyperparameters(), *loggers]).history
    events = EventAccumulator(str(tmp_path / "train")).Reload().Tensors("epoch_beta_1")
    rows = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
    assert history["learning_rate"] == pytest.approx([2e-4, 2e-4])
    for logged in (
        history["beta_1"],
        [float(row["beta_1"]) for row in rows],
        [make_ndarray(event.tensor_proto) for event in events],
    ):
        assert_close(logged, decay([4, 8], 8))


class Scripted(keras.callbacks.Callback):
    """Logs a prepared score, and can break off the run."""

    def __init__(self, scores, break_at=None):
        super().__init__()
        self.scores, self.break_at = scores, break_at

    def on_epoch_begin(self, epoch, logs=None):
        if epoch == self.break_at:
            raise KeyboardInterrupt

    def on_epoch_end(self, epoch, logs=None):
        logs["score"] = self.scores[epoch]


def scripted_run(optimizer, callback, scores, *more, break_at=None):
    callbacks = [Scripted(scores, break_at), callback, LogHyperparameters(), *more]
    return fit(compiled(optimizer), len(scores), callbacks=callbacks).history


@pytest.mark.parametrize(
    ("arguments", "rates"),
    [
        ({"patience": 1, "mode": "min"}, [8, 8, 4, 2, 2, 1, 0.5]),  # Wilson's dev decay.
        ({"patience": 2, "mode": "min"}, [8, 8, 8, 4, 4, 4, 2]),
        ({"patience": 2, "mode": "max"}, [8, 8, 4, 4, 2, 2, 1]),
    ],
)
def test_decay_on_plateau(arguments, rates):
    scores, callback = [5, 4, 4, 4.5, 3, np.nan, 3], DecayOnPlateau("score", 0.5, **arguments)
    history = scripted_run(keras_demon.SGD(0.08), callback, scores)
    assert_close(history["learning_rate"], np.array(rates) / 100, 1e-7)


@pytest.mark.parametrize(
    ("scores", "steps"),
    [([3, 2, 2, 2, 1, 0, 0, 0], [0, 0, 0, 0, 4, 8]), ([5, 4, 3, 2], [0, 0, 4, 8]), ([1], [8])],
    ids=["stalls", "never stalls", "shorter than the decay"],
)
def test_demon_on_plateau_holds_decays_and_stops(scores, steps):
    callback = DemonOnPlateau("score", patience=2, decay_epochs=2, mode="min")
    history = scripted_run(keras_demon.DemonSGD(), callback, scores)
    assert_close(history["momentum"], decay(steps, 8))


@pytest.mark.parametrize("break_at", [3, 5])
@pytest.mark.parametrize("kind", [DecayOnPlateau, DemonOnPlateau])
@pytest.mark.slow_on("jax")
@pytest.mark.long("tensorflow")
def test_plateau_state_survives_a_resume(tmp_path, kind, break_at):
    def attempt(folder, break_at=None):
        callback = kind("score", patience=2, mode="min")
        backup = keras.callbacks.BackupAndRestore(tmp_path / folder)
        scores = [3, 2, 2, 2, 2, 2, 2, 2, 2]
        optimizer = keras_demon.DemonSGD(total_steps=12)
        return scripted_run(optimizer, callback, scores, backup, break_at=break_at)

    unbroken = attempt("unbroken")
    with pytest.raises(KeyboardInterrupt):
        attempt("broken", break_at)
    for key, values in attempt("broken").items():
        assert_close(values, unbroken[key][break_at:], 1e-6)


def test_a_backup_holds_the_verdict_on_validation_whatever_the_order(tmp_path):
    def attempt(break_at=None):
        backup = keras.callbacks.BackupAndRestore(tmp_path)
        decay = DecayOnPlateau(factor=0.5, patience=1, min_delta=9)
        model, callbacks = (
            compiled(keras_demon.SGD(0.08)),
            [Scripted([0] * 4, break_at), backup, decay],
        )
        fit(model, 4, validation_data=examples(8), callbacks=callbacks)
        return model.optimizer.current_values()["learning_rate"]

    with pytest.raises(KeyboardInterrupt):
        attempt(break_at=2)
    assert attempt() == 0.01


def test_a_misspelt_monitor_is_an_error():
    with pytest.raises(ValueError, match="Did you mean 'val_loss'"):
        fit(
            compiled(keras_demon.SGD()),
            validation_split=0.25,
            callbacks=[DecayOnPlateau("val_los")],
        )
