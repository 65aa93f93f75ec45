"""One worker of a cluster: trains each case, and stores the weights."""

import os
import signal
import sys
from pathlib import Path

import keras
import numpy as np

import keras_demon
from tests.keras_demon.distribution.training import OPTIONS, by_fit, by_loop, prepare
from tests.keras_demon.support import fit

CASES = [
    (driver, name, options)
    for driver in (by_fit, by_loop)
    for name in ("demon-sgd", "demon-adam")
    for options in OPTIONS
]
QUICK = (3, 7, 11)  # Each option once, with both drivers and both rules.


def interrupted_run(strategy, *callbacks):
    model = prepare(strategy, "demon-adam", None, gradient_accumulation_steps=3)
    history = fit(model, epochs=4, callbacks=[keras_demon.FitHorizon(), *callbacks])
    return model.get_weights(), history.epoch


def scaled_run(strategy, wrapper):
    model = prepare(strategy, "demon-sgd", None, wrapper)
    fit(model, callbacks=[keras_demon.FitHorizon()])
    return model.get_weights()


def main(folder, task):
    strategy = keras_demon.distribute.MultiWorkerMirroredStrategy()
    index = strategy.cluster_resolver.task_id
    backup = keras_demon.distribute.BackupAndRestore(folder / "backup")
    if task == "resume":
        weights, epochs = interrupted_run(strategy, backup)
        np.savez(folder / f"resumed-{index}.npz", *weights)
        print(f"trained epochs {epochs}")
        return
    for number, (driver, name, options) in enumerate(CASES):
        if (number in QUICK) == (task == "train"):
            weights = driver(strategy, name, options).get_weights()
            np.savez(folder / f"{number}-{index}.npz", *weights)
    if task == "the rest":
        return
    scaled = scaled_run(strategy, keras.optimizers.LossScaleOptimizer)
    np.savez(folder / f"scaled-{index}.npz", *scaled)

    def die_in_third_epoch(batch, logs):
        if index == 1 and batch == 1 and (folder / "backup/epoch-2.weights.h5").exists():
            os.kill(os.getpid(), signal.SIGKILL)

    interrupted_run(
        strategy, backup, keras.callbacks.LambdaCallback(on_train_batch_end=die_in_third_epoch)
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
