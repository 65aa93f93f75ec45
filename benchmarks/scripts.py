"""Kinds of search script that people write, on a small Fashion-MNIST network with stock Adam."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import keras
import keras_tuner
import numpy as np

from model_zoo.data.images import FASHION_MNIST

EPOCHS, BATCH_SIZE = 3, 64
RATES = [3e-4, 1e-3, 3e-3, 1e-2]
EACH_BATCH = "callback of its own after each batch"

Options: TypeAlias = dict[str, Any]
Script: TypeAlias = tuple[Any, dict[str, Any]]  # A hypermodel, and the arguments of `search`.


class Data(NamedTuple):
    train: tuple[np.ndarray, np.ndarray]
    validation: tuple[np.ndarray, np.ndarray]


def fashion_mnist(data_dir: Path | None) -> Data:
    images, labels = (part[:24_000] for part in FASHION_MNIST(data_dir).train)
    x, y = images.reshape(-1, 784).astype("float32") / 255, labels.astype("int32")
    return Data((x[:20_000], y[:20_000]), (x[20_000:], y[20_000:]))


class Network(keras_tuner.HyperModel):
    def __init__(self, options: Options, kind: Any = keras.Sequential) -> None:
        super().__init__()
        self.options, self.kind = options, kind

    def beta_1(self, hp: keras_tuner.HyperParameters) -> float:
        return float(hp.Choice("beta_1", [0.8, 0.9, 0.95]))

    def build(self, hp: keras_tuner.HyperParameters) -> keras.Model:
        hidden = [keras.layers.Dense(64, "relu"), keras.layers.Dropout(0.1)]
        model = self.kind([keras.Input((784,)), *hidden, keras.layers.Dense(10, "softmax")])
        optimizer = keras.optimizers.Adam(hp.Choice("learning_rate", RATES), self.beta_1(hp))
        loss = "sparse_categorical_crossentropy"
        model.compile(optimizer, loss, metrics=["accuracy"], **self.options)
        return model


def _on_arrays(data: Data) -> dict[str, Any]:
    x, y = data.train
    return {"x": x, "y": y, "batch_size": BATCH_SIZE, "validation_data": data.validation}


def arrays(data: Data, options: Options, folder: Path) -> Script:
    return Network(options), _on_arrays(data)


def tf_data(data: Data, options: Options, folder: Path) -> Script:
    import tensorflow as tf

    train, validation = map(tf.data.Dataset.from_tensor_slices, data)
    return Network(options), {
        "x": train.shuffle(5000).batch(BATCH_SIZE).prefetch(tf.data.AUTOTUNE),
        "validation_data": validation.batch(BATCH_SIZE),
        "class_weight": {label: 1 + label / 10 for label in range(10)},
        "callbacks": [keras.callbacks.ModelCheckpoint(folder / "best.keras", save_best_only=True)],
    }


def batch_size(data: Data, options: Options, folder: Path) -> Script:
    class Batched(Network):
        def beta_1(self, hp: keras_tuner.HyperParameters) -> float:
            return 0.9

        def fit(self, hp: keras_tuner.HyperParameters, model: keras.Model, **fit: Any) -> Any:
            return model.fit(**fit | {"batch_size": hp.Choice("batch_size", [32, 64, 128])})

    return Batched(options), _on_arrays(data)


class Batches(keras.utils.PyDataset):
    def __init__(self, x: np.ndarray, y: np.ndarray) -> None:
        super().__init__()
        self.x, self.y = x, y

    def __len__(self) -> int:
        return math.ceil(len(self.x) / BATCH_SIZE)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        rows = slice(index * BATCH_SIZE, (index + 1) * BATCH_SIZE)
        return self.x[rows], self.y[rows]


def py_dataset(data: Data, options: Options, folder: Path) -> Script:
    stop = keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)
    train, validation = (Batches(*split) for split in data)
    return Network(options), {"x": train, "validation_data": validation, "callbacks": [stop]}


def own_step(data: Data, options: Options, folder: Path) -> Script:
    class OwnStep(keras.Sequential):
        def train_step(self, *arguments: Any) -> Any:
            return super().train_step(*arguments)

    return Network(options, OwnStep), _on_arrays(data)


def each_batch(data: Data, options: Options, folder: Path) -> Script:
    class Highest(keras.callbacks.Callback):
        loss = 0.0

        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            self.loss = max(self.loss, logs["loss"])

    return Network(options), _on_arrays(data) | {"callbacks": [Highest()]}


KINDS: dict[str, Callable[[Data, Options, Path], Script]] = {
    "arrays": arrays,
    "tf.data with `class_weight` and a checkpoint": tf_data,
    "batch size in `HyperModel.fit`": batch_size,
    "PyDataset with early stopping": py_dataset,
    "custom `train_step`": own_step,
    EACH_BATCH: each_batch,
}
