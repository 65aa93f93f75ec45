"""A rule's evaluation weights, with no callback asked for. The oracle trains in NumPy."""

import shutil

import keras
import numpy as np
import pytest

import keras_demon
from keras_demon.saving import read_state
from tests.keras_demon.stand_ins import Averaging
from tests.keras_demon.support import BACKEND, assert_close

pytestmark = pytest.mark.every_backend
X = np.random.default_rng(0).normal(size=(8, 2)).astype("float32")
Y, START, RATE = X[:, :1] - 2 * X[:, 1:], np.array([[0.5], [0.5]]), 0.2


def compiled(wrap=lambda optimizer: optimizer, **arguments):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, use_bias=False)])
    model.set_weights([START])
    model.compile(wrap(Averaging(RATE, **arguments)), "mse")
    return model


def fit(model, epochs, *callbacks, **arguments):
    return model.fit(X, Y, 4, epochs, 0, list(callbacks), shuffle=False, **arguments).history


def oracle(steps, w=START, first=1):
    """The training weight and the evaluation weight after so many steps."""
    slots = {}
    for step in range(first - 1, first - 1 + steps):
        x, y = X[4 * (step % 2) :][:4], Y[4 * (step % 2) :][:4]
        w = Averaging.twin(w, x.T @ (x @ w - y) / 2, slots, step + 1, RATE, 0)
    return w, slots["x"]


def loss(w):
    return np.mean((X @ w - Y) ** 2)


@pytest.mark.parametrize("wrap", [lambda x: x, keras.optimizers.LossScaleOptimizer])
def test_validation_and_the_final_model_use_them_and_a_second_fit_carries_on(wrap):
    model = compiled(wrap)
    history = fit(model, 2, validation_data=(X, Y))
    assert_close(history["val_loss"], [loss(oracle(steps)[1]) for steps in (2, 4)])
    assert_close(model.get_weights(), [oracle(4)[1]])
    assert_close([model.evaluate(X, Y, verbose=0)], [loss(oracle(4)[1])])
    fit(model, 1)
    assert_close(model.get_weights(), [oracle(6)[1]])


def test_in_the_middle_of_an_epoch_and_between_batches_of_ones_own():
    model, seen = compiled(), []

    def look(batch, logs):
        with keras_demon.evaluating(model):
            with keras_demon.evaluating(model):
                pass
            seen.append(model.get_weights()[0])
        seen.append(model.predict(np.eye(2), verbose=0))

    fit(model, 1, keras.callbacks.LambdaCallback(on_train_batch_end=look))
    assert_close(seen, [oracle(1)[1]] * 2 + [oracle(2)[1]] * 2)
    model.optimizer.use_training_weights()
    model.train_on_batch(X[:4], Y[:4])
    trained = model.get_weights()
    assert_close([model.evaluate(X, Y, verbose=0)], [loss(oracle(3)[1])])
    with pytest.raises(KeyError), keras_demon.evaluating(model):
        raise KeyError
    assert_close(model.get_weights(), trained, tolerance=0)
    assert_close(trained, [oracle(3)[0]])


def test_a_save_at_any_moment_resumes_exactly(tmp_path):
    model, moments = compiled(), ("batch", "validation", "epoch", "end")

    def save(moment):
        if not (tmp_path / f"{moment}.keras").exists():
            saver.model.save(tmp_path / f"{moment}.keras")

    saver = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: batch == 1 and save("batch"),
        on_test_batch_end=lambda batch, logs: save("validation"),
        on_epoch_end=lambda epoch, logs: save("epoch"),
        on_train_end=lambda logs: save("end"),
    )
    fit(model, 1, saver, validation_data=(X, Y))
    fit(model, 1)
    for moment in moments:
        loaded = keras.saving.load_model(tmp_path / f"{moment}.keras")
        assert_close([loaded.predict(np.eye(2), verbose=0)], [oracle(2)[1]])
        fit(loaded, 1)
        assert_close(loaded.get_weights(), model.get_weights(), tolerance=0)
    for_use = keras.saving.load_model(tmp_path / "epoch.keras", compile=False)
    assert_close(for_use.get_weights(), [oracle(2)[1]])


def test_backup_and_restore_and_a_tensorflow_checkpoint(tmp_path):
    def keep(epoch, logs):
        if epoch == 0:
            shutil.copytree(tmp_path / "live", tmp_path / "kept")

    unbroken, resumed = compiled(), compiled()
    copier = keras.callbacks.LambdaCallback(on_epoch_end=keep)
    fit(unbroken, 2, keras.callbacks.BackupAndRestore(tmp_path / "live"), copier)
    fit(resumed, 2, keras.callbacks.BackupAndRestore(tmp_path / "kept"))
    assert_close(resumed.get_weights(), unbroken.get_weights(), tolerance=0)
    if BACKEND == "tensorflow":
        import tensorflow as tf

        path, restored = tf.train.Checkpoint(model=unbroken).write(str(tmp_path / "a")), compiled()
        tf.train.Checkpoint(model=restored).read(path).expect_partial()
        fit(restored, 1)
        assert_close(restored.get_weights(), [oracle(6)[1]])


def test_early_stopping_restores_evaluation_weights_and_training_goes_on_from_them():
    model = compiled()
    stop = keras.callbacks.EarlyStopping("loss", 99, patience=1, restore_best_weights=True)
    fit(model, 5, stop)
    best = oracle(2)[1]
    assert_close([model.evaluate(X, Y, verbose=0)], [loss(best)])
    fit(model, 1)
    assert_close(model.get_weights(), [oracle(2, best, first=5)[1]])


def test_steps_that_are_taken_regardless_are_not_undone():
    model = compiled()
    fit(model, 1)
    model.train_on_batch(X[:4], Y[:4])
    trained = model.get_weights()
    model.optimizer.use_training_weights()
    assert_close(model.get_weights(), trained, tolerance=0)


def test_use_ema_takes_their_place():
    model = compiled(use_ema=True, ema_momentum=0.5)
    fit(model, 1)
    assert_close(model.get_weights(), [(oracle(1)[0] + oracle(2)[0]) / 2])


def test_other_rules_pay_nothing():
    model = compiled(lambda _: keras_demon.SGD())
    model.optimizer.build(model.trainable_variables)
    assert not any("training" in name for name in read_state(model.optimizer))
    model.compile("sgd", "mse")
    assert keras.callbacks.CallbackList(model=model).callbacks == []
