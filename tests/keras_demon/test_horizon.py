"""The horizon, in the ways that people call `fit`."""

import copy
import warnings

import keras
import numpy as np
import pytest

import keras_demon
from keras_demon import DemonOnPlateau, FitHorizon, schedules
from tests.keras_demon.reference import demon
from tests.keras_demon.support import BACKEND, assert_close

pytestmark = [
    pytest.mark.every_backend,
    pytest.mark.filterwarnings("error:.*(decay|horizon|stopped)"),
]
X = np.linspace(-1, 1, 16, dtype="float32")[:, None]


def compiled(optimizer=None):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    # The update's compiler has no part in any of this, and takes longer than the run.
    model.compile(optimizer or keras_demon.DemonSGD(jit_compile=False), "mse")
    return model


class Probe(keras.callbacks.Callback):
    """Records what each batch used."""

    def __init__(self, name="momentum"):
        super().__init__()
        self.name, self.seen = name, []

    def on_train_batch_begin(self, batch, logs=None):
        self.next = self.model.optimizer.current_values()[self.name]

    def on_train_batch_end(self, batch, logs=None):
        self.seen.append(self.next)


def fit(model, *callbacks, data=None, name="momentum", **arguments):
    """Four batches an epoch."""
    inputs, probe = {"x": X, "y": X, "batch_size": 4} if data is None else {"x": data}, Probe(name)
    model.fit(**inputs, verbose=0, shuffle=False, callbacks=[*callbacks, probe], **arguments)
    return probe.seen


def decay(total, steps=None):
    return [demon(0.9, 0, 0, step / total) for step in steps or range(total)]


class Break(keras.callbacks.Callback):
    def __init__(self, epoch):
        super().__init__()
        self.epoch = epoch

    def on_epoch_begin(self, epoch, logs=None):
        if epoch == self.epoch:
            raise KeyboardInterrupt


def test_a_fresh_optimizer_decays_over_its_call_and_a_restored_one_carries_on(tmp_path):
    stage = {"initial_epoch": 10, "epochs": 13}
    assert_close(fit(compiled(), FitHorizon(), **stage), decay(12))
    with pytest.raises(KeyboardInterrupt):
        fit(
            compiled(), keras.callbacks.BackupAndRestore(tmp_path), FitHorizon(), Break(11), **stage
        )
    resumed = fit(compiled(), keras.callbacks.BackupAndRestore(tmp_path), FitHorizon(), **stage)
    assert_close(resumed, decay(12)[4:])


def test_a_stopped_run_carries_on_from_initial_epoch_and_epoch_0_starts_a_new_decay():
    model = compiled()
    with pytest.raises(KeyboardInterrupt):
        fit(model, FitHorizon(), Break(2), epochs=3)
    assert_close(fit(model, FitHorizon(), initial_epoch=2, epochs=3), decay(12)[8:])
    assert_close(fit(model, FitHorizon(), epochs=2), decay(8))


def test_a_given_horizon_of_all_the_epochs_puts_a_fresh_optimizer_at_initial_epoch():
    model = compiled(keras_demon.DemonSGD(total_steps=12))
    assert_close(fit(model, FitHorizon(), initial_epoch=2, epochs=3), decay(12)[8:])


CALLS = {
    "numbered": [{"initial_epoch": i, "epochs": i + 1} for i in range(4)],
    "all from 0": [{"epochs": 1}, {"epochs": 2}, {"epochs": 1}],
    "from 7": [{"initial_epoch": 7, "epochs": 9}, {"initial_epoch": 9, "epochs": 11}],
}


@pytest.mark.parametrize("calls", CALLS.values(), ids=CALLS)
def test_one_decay_over_many_calls_and_a_save(calls, tmp_path):
    model = compiled()
    seen = fit(model, FitHorizon(epochs=4), **calls[0])
    model.save(tmp_path / "a.keras")
    model, horizon = keras.saving.load_model(tmp_path / "a.keras"), FitHorizon(epochs=4)
    for call in calls[1:]:
        seen += fit(model, horizon, **call)
    assert_close(seen, decay(16))
    with pytest.warns(UserWarning, match="has used up its horizon of 16 steps"):
        fit(model, horizon)
    assert_close(fit(model, FitHorizon(epochs=2)), decay(8)[:4])


@pytest.mark.backend("torch")
@pytest.mark.parametrize("seed", range(8))
def test_any_way_of_cutting_a_run_into_calls_gives_the_same_decay(seed):
    generator, model, seen = np.random.default_rng(seed), compiled(), []
    lengths, epoch = generator.integers(1, 4, 3).tolist(), int(generator.integers(5))
    data = unknown_length() if seed % 2 else None
    for length in lengths:
        epoch *= int(generator.integers(2))  # Either the numbers run on, or they start again.
        horizon = FitHorizon(epochs=sum(lengths))
        seen += fit(model, horizon, data=data, initial_epoch=epoch, epochs=epoch + length)
        epoch += length
    first = 4 * (seed % 2)  # After the counted epoch.
    assert_close(seen[first:], decay(4 * sum(lengths))[first:])


def test_each_slip_gets_its_message_and_reset_forgets_them():
    fix, model = r".*FitHorizon\(epochs=\.\.\.\)", compiled()
    fit(model, FitHorizon())
    with pytest.warns(UserWarning, match="from start to end in each call" + fix):
        fit(model, FitHorizon())
    with pytest.warns(UserWarning, match="winds it back to epoch 1 of 2" + fix):
        assert_close(fit(model, FitHorizon(), initial_epoch=1, epochs=2), decay(8)[4:])
    with pytest.warns(UserWarning, match="runs with `momentum` at its last value" + fix):
        fit(model)
    model.optimizer.reset()
    with pytest.raises(ValueError, match="needs the length of the run"):
        fit(model)
    assert_close(fit(model, FitHorizon(), initial_epoch=5, epochs=6), decay(4))
    model.optimizer.reset()
    with pytest.warns(UserWarning, match="ends after 1 epochs, but .* takes the run to 2"):
        fit(model, FitHorizon(epochs=1), epochs=2)


def test_a_finished_warm_up_is_no_slip():
    model = compiled(keras_demon.SGD(schedules.warmup(0.1), total_steps=4, jit_compile=False))
    for _ in range(2):
        rates = fit(model, name="learning_rate")
    assert rates == [0.1] * 4


def unknown_length():
    batches = [(part, part) for part in np.split(X, 4)]
    if BACKEND == "torch":
        import torch

        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(batches)

        return torch.utils.data.DataLoader(Stream(), batch_size=None)
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices((X, X)).batch(4).filter(lambda *_: True)


def test_the_first_epoch_of_unknown_length_is_counted(tmp_path):
    data, expected = unknown_length(), [0.9] * 4 + decay(12)[4:]
    assert_close(fit(compiled(), FitHorizon(), data=data, epochs=3), expected)
    model = compiled()
    assert_close([fit(model, FitHorizon(epochs=3), data=data) for _ in range(3)], expected)

    backup = keras.callbacks.BackupAndRestore(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        fit(compiled(), backup, Break(1), FitHorizon(), data=data, epochs=3)
    assert_close(fit(compiled(), backup, FitHorizon(), data=data, epochs=3), expected[4:])


def test_a_warm_up_rises_while_the_epoch_is_counted():
    rate = schedules.warmup(0.1, 0.1)
    model = compiled(keras_demon.SGD(rate, jit_compile=False))
    seen = fit(model, FitHorizon(), data=unknown_length(), name="learning_rate", epochs=2)
    assert (np.diff(seen[:5]) > 0).all()
    assert_close(seen[4:], rate.values(8)[4:])


def test_demon_on_plateau_counts_too_and_refuses_to_hold_a_rate_of_0():
    finish = DemonOnPlateau("loss", patience=1, decay_epochs=2, min_delta=9)
    assert_close(fit(compiled(), finish, data=unknown_length(), epochs=9), [0.9] * 8 + decay(8))
    with pytest.raises(ValueError, match="start of its warm-up"):
        fit(compiled(keras_demon.DemonSGD(schedules.warmup(0.1))), finish, epochs=9)


def test_epoch_hooks_alone_are_enough():
    model, seen = compiled(), []
    callbacks = keras.callbacks.CallbackList([FitHorizon()], model=model, epochs=2, steps=3)
    callbacks.on_train_begin()
    for epoch in range(2):
        callbacks.on_epoch_begin(epoch)
        for _ in range(3):
            seen.append(model.optimizer.momentum)
            model.train_on_batch(X, X)
        callbacks.on_epoch_end(epoch)
    callbacks.on_train_end()
    assert_close(seen, decay(6))


def test_accumulating_batches_equals_one_large_batch():
    def train(batch_size, **arguments):
        rate = schedules.warmup(0.1, 0.5)
        dense = keras.layers.Dense(1, None, True, "ones", kernel_constraint=lambda w: 0.9 * w)
        model = keras.Sequential([keras.Input((1,)), dense])
        options = {"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 3}
        model.compile(keras_demon.DemonSGD(rate, weight_decay=1, **options, **arguments), "mse")
        model.fit(X, X * X, batch_size, 2, 0, [FitHorizon()], shuffle=False)
        return model.get_weights()

    assert_close(train(2, gradient_accumulation_steps=4), train(8), 1e-6)


# Other libraries' ways of copying a model.


@pytest.mark.slow_on("jax", "tensorflow")
def test_each_rung_of_a_stock_hyperband_is_a_whole_decay(tmp_path):
    import keras_tuner

    runs = []

    class Recorded(keras_tuner.HyperModel):
        def build(self, hp):
            return compiled(keras_demon.DemonSGD(hp.Float("rate", 0.01, 0.1), jit_compile=False))

        def fit(self, hp, model, callbacks, **arguments):
            runs.append((arguments["initial_epoch"], fit(model, *callbacks, **arguments)))
            return model.history

    tuner = keras_tuner.Hyperband(Recorded(), "loss", 2, factor=2, directory=tmp_path, seed=1)
    with warnings.catch_warnings(action="ignore"):  # The next rung loads weights alone.
        tuner.search(callbacks=[FitHorizon()])
    assert any(first for first, _ in runs)
    for _, seen in runs:
        assert_close(seen, decay(len(seen)))


def test_scikit_learns_clone_starts_afresh():
    from sklearn.base import clone

    regressor = keras.wrappers.SKLearnRegressor(
        compiled(), fit_kwargs={"callbacks": [FitHorizon()]}
    )
    with pytest.raises(ValueError, match="needs the length of the run"):  # It drops `fit_kwargs`.
        clone(regressor).fit(X, X[:, 0], verbose=0)
    callbacks = [FitHorizon(), probe := Probe()]
    for _ in range(2):
        regressor = clone(regressor).fit(X, X[:, 0], batch_size=4, verbose=0, callbacks=callbacks)
    assert_close(probe.seen, decay(4) * 2)
    assert copy.deepcopy(regressor.model_.optimizer).momentum == 0
