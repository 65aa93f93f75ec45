"""Finds the optimizers that a callback works on."""

from typing import Any

import keras

from keras_demon.models import optimizers_of
from keras_demon.optimizer import Optimizer


class OptimizerCallback(keras.callbacks.Callback):
    """Works on `optimizers`, or else on every keras-demon optimizer that the model holds."""

    def __init__(self, optimizers: Any = None) -> None:
        super().__init__()
        self._given = optimizers
        self._found: list[Optimizer] = []

    def on_train_begin(self, logs: Any = None) -> None:
        self._found = optimizers_of(self.model if self._given is None else self._given)
        if not self._found:
            seen = getattr(self.model, "optimizer", None) if self._given is None else self._given
            raise ValueError(
                f"{type(self).__name__} found no keras-demon optimizer, only {seen!r}. Compile "
                "the model with one (`keras_demon.from_keras` converts a stock optimizer), or "
                "pass yours as `optimizers`."
            )

    def sync(self) -> None:
        _ = self.model  # On JAX, this brings the variables back from the training loop.

    @property
    def optimizers(self) -> list[Optimizer]:
        self.sync()
        return self._found
