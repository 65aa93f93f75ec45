"""What is loaded, and what is left alone. Resuming is in the conformance suite."""

import warnings
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest

import keras_demon
from keras_demon.update import blocks
from tests.keras_demon.support import assert_close, fit, numbers, small_model

pytestmark = pytest.mark.every_backend
STORED = Path(__file__).with_name("stored")


def trained(optimizer=None):
    model = small_model()
    model.compile(optimizer or keras_demon.DemonAdam(1e-3, total_steps=8), "mse")
    fit(model, epochs=1)
    return model


@pytest.mark.parametrize(
    ("source", "arguments", "built", "reason"),
    [
        (None, {"learning_rate": 1e-5, "total_steps": 8}, True, "learning_rate=0.001 .here 1e-05"),
        (None, {"learning_rate": 1e-3, "total_steps": 3}, True, "total_steps=8 .here 3"),
        (None, {"learning_rate": 1e-3, "total_steps": 8}, False, "not built"),
        (keras.optimizers.Adam, {"total_steps": 8}, True, "not a keras-demon optimizer"),
    ],
)
def test_pretrained_weights_leave_a_fresh_optimizer_alone(
    tmp_path, source, arguments, built, reason
):
    pretrained = trained(source and source())
    pretrained.save_weights(tmp_path / "a.weights.h5")
    model, untouched = small_model(1), keras_demon.DemonAdam(**arguments)
    model.compile(keras_demon.DemonAdam(**arguments), "mse")
    if built:
        model.optimizer.build(model.trainable_variables)
    with pytest.warns(UserWarning, match=reason):
        model.load_weights(tmp_path / "a.weights.h5")
    for optimizer in (model.optimizer, untouched):
        optimizer.build(model.trainable_variables)
    assert_close(model.get_weights(), pretrained.get_weights(), tolerance=0)
    assert_close(numbers(model.optimizer.variables), numbers(untouched.variables), tolerance=0)


def test_pretrained_weights_leave_a_fresh_optimizer_alone_inside_a_loss_scaler(tmp_path):
    scaled = keras.optimizers.LossScaleOptimizer
    trained(scaled(keras_demon.DemonAdam(total_steps=8))).save_weights(tmp_path / "a.weights.h5")
    model, inner, untouched = small_model(1), *(keras_demon.DemonAdam(1e-5) for _ in range(2))
    model.compile(scaled(inner), "mse")
    for optimizer in (model.optimizer, untouched):
        optimizer.build(model.trainable_variables)
    with pytest.warns(UserWarning, match="another run"):
        model.load_weights(tmp_path / "a.weights.h5")
    assert_close(numbers(inner.variables), numbers(untouched.variables), tolerance=0)


def test_a_changed_rate_and_a_found_horizon_are_restored(tmp_path):
    model = small_model()
    model.compile(keras_demon.DemonSGD(0.1), "mse")
    fit(model, epochs=1, callbacks=[keras_demon.FitHorizon()])
    model.save_weights(tmp_path / "earlier.weights.h5")
    model.optimizer.learning_rate, model.optimizer.delay = 0.05, 0.5
    model.save(tmp_path / "a.keras")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        loaded = keras.saving.load_model(tmp_path / "a.keras")
        optimizer = loaded.optimizer
        assert optimizer.current_values() == {"learning_rate": 0.05, "momentum": 0}
        assert (optimizer.total_steps, optimizer.clock.step, optimizer.delay) == (4, 4, 0.5)
        loaded.load_weights(tmp_path / "earlier.weights.h5")
        assert optimizer.current_values()["learning_rate"] == 0.1
    fit(loaded, epochs=2, callbacks=[keras_demon.FitHorizon()])
    assert optimizer.total_steps == 8


def test_a_model_saved_before_training_loads_without_a_warning(tmp_path):
    model = small_model()
    model.compile(keras_demon.DemonAdam(1e-3, total_steps=8), "mse")
    model.save(tmp_path / "a.keras")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        loaded = keras.saving.load_model(tmp_path / "a.keras")
    fit(loaded, epochs=1)
    assert_close(loaded.get_weights(), trained().get_weights(), 1e-7)


def test_freezing_a_layer_before_saving_keeps_the_clock_and_the_other_slots(tmp_path):
    model = trained()
    model.layers[2].trainable = False
    model.save(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    assert loaded.optimizer.clock.step == 4
    for old, new in zip(model.trainable_weights, loaded.trainable_weights, strict=True):
        assert_close(
            loaded.optimizer.slots_of(new).values(), model.optimizer.slots_of(old).values(), 0
        )


def test_the_saved_layout_does_not_depend_on_packing(tmp_path, monkeypatch):
    def saved(label):
        model = trained()
        model.save_weights(tmp_path / f"{label}.weights.h5")
        with h5py.File(tmp_path / f"{label}.weights.h5") as file:
            arrays = {key: np.array(value) for key, value in file["optimizer/vars"].items()}
        return arrays, len(model.optimizer.variables)

    packed, fewer = saved("packed")
    monkeypatch.setattr(blocks, "PACK_UP_TO", 0)
    plain, more = saved("plain")
    assert fewer < more
    assert list(packed) == list(plain)
    assert packed["weight-1-momentum"].shape == (6, 3)
    assert_close(packed.values(), plain.values(), 1e-6)


@pytest.mark.parametrize(
    "stock", [keras.optimizers.Adam, lambda: keras.optimizers.SGD(momentum=0.9)]
)
def test_no_more_slots_than_the_stock_optimizer(stock):
    weights, theirs = small_model().weights, stock()
    ours = keras_demon.from_keras(theirs)
    for optimizer in (ours, theirs):
        optimizer.build(weights)
    sizes = [
        sum(np.size(v.numpy()) for v in x) for x in (ours.state.variables, theirs.variables[2:])
    ]
    assert sizes[0] == sizes[1]


def test_state_from_a_newer_release_is_refused(tmp_path, monkeypatch):
    model = trained()
    with monkeypatch.context() as patch:
        patch.setattr("keras_demon.saving.archive.FORMAT", 99)
        model.save(tmp_path / "a.keras")
    with pytest.raises(ValueError, match="format 99"):
        keras.saving.load_model(tmp_path / "a.keras")


def test_a_file_of_format_1_resumes():
    """Written by `trained().save(...)`. Never write it again: users have files like it."""
    resumed, unbroken = keras.saving.load_model(STORED / "format-1.keras"), trained()
    for model in (resumed, unbroken):
        fit(model, epochs=1)
    assert_close(resumed.get_weights(), unbroken.get_weights())


def test_a_second_fit_with_a_moving_average_equals_one_after_loading(tmp_path):
    model = trained(keras_demon.DemonAdam(total_steps=8, use_ema=True))
    model.save(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    for each in (model, loaded):
        fit(each, epochs=1)
    assert_close(model.get_weights(), loaded.get_weights(), 1e-7)


def test_swapping_in_the_moving_average_works_as_with_stock_keras():
    def validation_losses(optimizer):
        model = small_model()
        model.compile(optimizer(0.1, 0.9, use_ema=True, ema_momentum=0.8), "mse")
        swap = keras.callbacks.SwapEMAWeights()
        return fit(model, validation_split=0.25, callbacks=[swap]).history["val_loss"]

    assert_close(validation_losses(keras_demon.SGD), validation_losses(keras.optimizers.SGD))


@pytest.mark.backend("tensorflow")
def test_a_trained_model_exports(tmp_path):
    import tensorflow as tf

    model, x = trained(), np.zeros((1, 2), "int32")
    model.export(tmp_path / "exported", verbose=False)
    exported = tf.saved_model.load(str(tmp_path / "exported"))
    assert_close([exported.serve(x)], [model(x)])
