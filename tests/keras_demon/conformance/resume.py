"""Run in a new process: continue each saved run from each kind of file, and store the weights."""

import sys
from pathlib import Path

import keras
import numpy as np

import keras_demon
from tests.keras_demon.support import fit, small_model

EPOCHS, SAVED_AFTER = 3, 1


def compiled_model(name, seed):
    model = small_model(seed)
    # Four batches an epoch, so the save falls in the middle of an accumulation.
    optimizer = keras_demon.get(
        name, learning_rate=0.01, weight_decay=0.5, gradient_accumulation_steps=3, use_ema=True
    )
    optimizer.exclude_from_weight_decay([model.weights[0]], ["head"])
    if name == "demon-adam":
        optimizer.set_rate_multipliers(keras_demon.layerwise_decay(model, 0.5))
    model.compile(optimizer, "mse")
    return model


def resume(folder, name, kind):
    callbacks, first = [keras_demon.FitHorizon()], SAVED_AFTER
    model = compiled_model(name, seed=1)
    if kind == "keras":
        model = keras.saving.load_model(folder / "model.keras")
        callbacks = []  # The file holds the horizon.
    elif kind == "weights":
        model.optimizer.build(model.trainable_variables)
        model.load_weights(folder / "model.weights.h5")
    elif kind == "backup":
        callbacks, first = [*callbacks, keras.callbacks.BackupAndRestore(folder / "backup")], 0
    else:
        import tensorflow as tf

        # Before the optimizer is built, so its slots arrive at the first step.
        status = tf.train.Checkpoint(model=model).read(str(folder / "checkpoint"))
        callbacks = []
    fit(model, EPOCHS, initial_epoch=first, callbacks=callbacks)
    if kind == "checkpoint":
        status.expect_partial()
    np.savez(folder / f"{kind}-{keras.config.backend()}.npz", *model.get_weights())


if __name__ == "__main__":
    for folder in Path(sys.argv[1]).iterdir():
        for kind in sys.argv[2:]:
            resume(folder, folder.name, kind)
