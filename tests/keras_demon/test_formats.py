"""What earlier releases stored opens whole, and what this one stores is free of the packing."""

import pickle
import warnings
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest

import keras_demon
from keras_demon.saving import name_positional_state, read_state, write_state
from keras_demon.update import blocks
from tests.keras_demon import old_runs
from tests.keras_demon.support import assert_close

pytestmark = [pytest.mark.every_backend, pytest.mark.filterwarnings("ignore:Training stopped")]
STORED = Path(__file__).with_name("stored")


def quietly(load, *arguments):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return load(*arguments)


def assert_resumes(model, kind):
    unbroken = old_runs.fit(old_runs.compiled(kind))
    old_runs.fit(model, initial_epoch=1)
    assert_close(model.get_weights(), unbroken.get_weights())
    assert_close([read_state(model.optimizer)], [read_state(unbroken.optimizer)])


@pytest.mark.parametrize("kind", ["scaled", "multi"])
def test_a_wrapper_of_format_1_resumes_although_the_packing_has_changed(kind):
    assert_resumes(quietly(keras.saving.load_model, STORED / f"format-1-{kind}.keras"), kind)


@pytest.mark.backend("tensorflow")
def test_a_tensorflow_checkpoint_of_format_1_resumes():
    import tensorflow as tf

    model = old_runs.compiled("plain")
    status = tf.train.Checkpoint(model=model).read(str(STORED / "format-1-checkpoint"))
    assert_resumes(model, "plain")
    status.expect_partial()


@pytest.mark.parametrize("kind", old_runs.LISTED)
def test_a_list_of_variables_of_format_1_gets_the_names_that_its_release_gave(kind):
    with np.load(STORED / "format-1-variables.npz") as file:
        stored = {key.partition("/")[2]: file[key] for key in file if key.startswith(kind)}
    values = [stored.pop(key) for key in list(stored) if key.isdigit()]
    optimizer, _ = old_runs.built(kind)
    write_state(optimizer, name_positional_state(optimizer, values))
    state = read_state(optimizer)
    assert_close([{name: state[name] for name in stored}], [stored], tolerance=0)
    if kind == "scaled":
        assert (state["loss_scale-dynamic_scale"], state["loss_scale-step_counter"]) == (16, 2)
    with pytest.raises(ValueError, match="do not fit"):
        name_positional_state(optimizer, values[:-1])


def test_the_packing_may_change_inside_a_loss_scaler(tmp_path, monkeypatch):
    monkeypatch.setattr(old_runs.Signum, "elementwise", True)
    saved = old_runs.first_epoch("scaled")
    saved.save(tmp_path / "a.keras")
    saved.save_weights(tmp_path / "a.weights.h5")
    with h5py.File(tmp_path / "a.weights.h5") as file:
        assert not list(file["optimizer/vars"])
    monkeypatch.setattr(blocks, "PACK_UP_TO", 0)
    loaded = quietly(keras.saving.load_model, tmp_path / "a.keras")
    assert len(loaded.optimizer.variables) > len(saved.optimizer.variables)
    assert_close([read_state(loaded.optimizer)], [read_state(saved.optimizer)], tolerance=0)

    copy = quietly(pickle.loads, pickle.dumps(saved.optimizer))
    copy.build(saved.trainable_variables)
    assert_close([read_state(copy)], [read_state(saved.optimizer)], tolerance=0)

    for other in (
        keras.optimizers.Adam(),
        keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam()),
    ):
        loaded.compile(other, "mse")
        with pytest.warns(UserWarning, match="Skipping variable loading"):
            loaded.load_weights(tmp_path / "a.weights.h5")
        assert other.learning_rate.numpy() == np.float32(1e-3)


def test_a_count_from_tensorflow_that_32_bits_cannot_hold_stays_positive():
    optimizer, weight = keras_demon.SGD(), keras.Variable(1.0)
    optimizer.build([weight])
    write_state(optimizer, read_state(optimizer) | {"calls": np.array(2**31 + 5)})
    assert int(optimizer.iterations.numpy()) >= 2**31 - 1
