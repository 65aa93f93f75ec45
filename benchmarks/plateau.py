"""DemonOnPlateau beside EarlyStopping with ReduceLROnPlateau, on Fashion-MNIST.

python -m benchmarks.plateau --data-dir DIR
"""

import dataclasses
import statistics
from pathlib import Path
from typing import Any

import keras
import typer
from keras.callbacks import EarlyStopping, ReduceLROnPlateau

import keras_demon
import model_zoo
from benchmarks.timing import print_table
from model_zoo.problem import first_examples

MONITOR, MAX_EPOCHS = "val_accuracy", 60


def methods(stock: Any) -> dict[str, tuple[Any, list[Any]]]:
    """All stop six epochs after the best one, unless a lower rate finds a better."""
    stop = EarlyStopping(MONITOR, patience=6, restore_best_weights=True)
    return {
        "EarlyStopping": (stock, [stop]),
        "EarlyStopping + ReduceLROnPlateau": (
            stock,
            [ReduceLROnPlateau(MONITOR, patience=3), stop],
        ),
        "DemonOnPlateau": (keras_demon.from_keras(stock), [keras_demon.DemonOnPlateau(MONITOR)]),
    }


def train(splits: model_zoo.Splits, optimizer: Any, callbacks: list[Any]) -> tuple[float, int]:
    """The test error in %, and the epochs that it took."""
    layers = [keras.layers.Rescaling(1 / 255), keras.layers.Flatten()]
    layers += [keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input(splits.train[0].shape[1:]), *layers])
    model.compile(
        optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"], steps_per_execution=47
    )
    history = model.fit(
        *splits.train, 128, MAX_EPOCHS, verbose=0, callbacks=callbacks,
        validation_data=splits.validation, validation_batch_size=6000,
    )  # fmt: skip
    accuracy = model.evaluate(*splits.test, batch_size=10000, verbose=0)[1]
    return 100 * (1 - accuracy), len(history.epoch)


def main(data_dir: Path | None = None, seeds: int = 3) -> None:
    capsules, rows = model_zoo.get("fmnist-capsnet"), []
    splits = dataclasses.replace(capsules, arrange=first_examples).load(data_dir, holdout=True)
    for make in (keras.optimizers.Adam, lambda: keras.optimizers.SGD(0.03, momentum=0.9)):
        for method in methods(make()):
            runs = []
            for seed in range(seeds):
                keras.utils.set_random_seed(seed)
                runs.append(train(splits, *methods(make())[method]))
            errors, epochs = zip(*runs, strict=True)
            summary = [statistics.fmean(errors), statistics.stdev(errors), statistics.fmean(epochs)]
            rows.append([type(make()).__name__, method, *summary])
    print_table("Fashion-MNIST", ["optimizer", "method", "test error %", "sd", "epochs"], rows)


if __name__ == "__main__":
    typer.run(main)
